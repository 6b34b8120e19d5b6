"""Reads one of transformers' mask functions by running it on symbols, which torch.compile can trace too."""

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

_TRACEABLE = torch.__version__ >= "2.11"  # older compilers cannot follow the reading of a function


class Pattern(NamedTuple):
    """A mask function's whole meaning: a band around the diagonal, cut into chunks or documents."""

    causal: bool = False
    reach: int | None = None  # how far from the diagonal a key may be
    chunk: int | None = None
    documents: bool = False


class Symbol:
    """An expression in the indices `b`, `q` and `k`.

    In its text `#` is an integer, kept in `numbers`, and `t` a tensor, kept in `tensors`. `parts` are an operator and
    its two operands.
    """

    device = None

    def __init__(self, text: str, numbers: tuple[int, ...] = (), tensors: Any = (), parts: Any = None) -> None:
        self.text, self.numbers, self.tensors, self.parts = text, numbers, tensors, parts

    def _join(self, operator: str, other: Any, brackets: bool = True) -> "Symbol":
        if not isinstance(other, Symbol):
            other = Symbol("#", (other,)) if isinstance(other, int) else Symbol("?")
        text = self.text + operator + other.text
        text = "(" + text + ")" if brackets else text
        return Symbol(text, self.numbers + other.numbers, self.tensors + other.tensors, (operator, self, other))

    def __le__(self, other: Any) -> "Symbol":
        return self._join("<=", other)

    def __ge__(self, other: Any) -> "Symbol":
        return self._join(">=", other)

    def __gt__(self, other: Any) -> "Symbol":
        return self._join(">", other)

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return self._join("==", other)

    def __sub__(self, other: Any) -> "Symbol":
        return self._join("-", other)

    def __floordiv__(self, other: Any) -> "Symbol":
        return self._join("//", other)

    def __or__(self, other: Any) -> "Symbol":
        return self._join("|", other)

    def __and__(self, other: Any) -> "Symbol":
        return self._join("&", other, brackets=False)

    def __abs__(self) -> "Symbol":
        return Symbol("abs" + self.text, self.numbers, self.tensors)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return self._join("!=", other)

    def __bool__(self) -> bool:
        raise TypeError("a mask function that branches on an index has no fixed pattern")

    def new_ones(self, shape: Any, dtype: Any) -> "Symbol":
        return Symbol("true")

    def new_zeros(self, shape: Any, dtype: Any) -> "Symbol":
        return Symbol("false")

    def to(self, device: Any) -> "Symbol":
        return self if device is None else Symbol("?")


class _Lookups(TorchFunctionMode):
    """Makes a symbol of whatever is done to a tensor. A mode, since tracing overlooks symbols within an index."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Symbol:
        if function is not torch.Tensor.__getitem__:
            return Symbol("?")
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        text = "t[" + ",".join([x.text if isinstance(x, Symbol) else "?" for x in indices]) + "]"
        return Symbol(text, (), (args[0],))


SAME_DOCUMENT = "(t[b,q]==t[b,k])"


def as_symbol(mask_function: Any) -> Symbol | None:
    if not _TRACEABLE and torch.compiler.is_compiling():
        return None
    try:
        with _Lookups():
            result = mask_function(Symbol("b"), Symbol("?"), Symbol("q"), Symbol("k"))
    except (TypeError, AttributeError, IndexError, RuntimeError):
        return None
    return result if isinstance(result, Symbol) else None


def recognise(mask_function: Any) -> Pattern | None:
    """The pattern of a function that transformers' mask builders made, or None if any part of it is unknown."""
    if mask_function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if (result := as_symbol(mask_function)) is None:
        return None
    clauses, numbers = result.text.split("&"), list(result.numbers)
    causal, documents, chunk = False, clauses[-1] == SAME_DOCUMENT, None
    behind, around = [], []
    for clause in clauses[:-1] if documents else clauses:
        if documents:  # indices may have become position ids, which are as far apart within a document
            clause = clause.replace("t[b,q]", "q").replace("t[b,k]", "k")
        if clause == "(k<=q)":
            causal = True
        elif clause == "(k>(q-#))":
            behind.append(numbers.pop(0) - 1)
        elif clause == "(abs(q-k)<=#)":
            around.append(numbers.pop(0))
        elif clause == "(((k-t[b])//#)==((q-t[b])//#))" and chunk is None and numbers[0] == numbers[1]:
            chunk, numbers = numbers[0], numbers[2:]
        elif clause != "true" and not (clause == "(q>=#)" and numbers.pop(0) == 0):
            return None
    reach = min(behind + around) if behind or around else None
    if (behind and not causal) or (reach is not None and reach < 0):
        return None
    return Pattern(causal, reach, chunk, documents)
