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


class _Symbol:
    """An expression in the indices `b`, `q` and `k`. In its text `#` is an integer, kept in `numbers`; `t` a tensor."""

    device = None

    def __init__(self, text: str, numbers: tuple[int, ...] = ()) -> None:
        self.text, self.numbers = text, numbers

    def _join(self, operator: str, other: Any, brackets: bool = True) -> "_Symbol":
        if not isinstance(other, _Symbol):
            other = _Symbol("#", (other,)) if isinstance(other, int) else _Symbol("?")
        text = self.text + operator + other.text
        return _Symbol("(" + text + ")" if brackets else text, self.numbers + other.numbers)

    def __le__(self, other: Any) -> "_Symbol":
        return self._join("<=", other)

    def __ge__(self, other: Any) -> "_Symbol":
        return self._join(">=", other)

    def __gt__(self, other: Any) -> "_Symbol":
        return self._join(">", other)

    def __eq__(self, other: Any) -> "_Symbol":  # type: ignore[override]
        return self._join("==", other)

    def __sub__(self, other: Any) -> "_Symbol":
        return self._join("-", other)

    def __floordiv__(self, other: Any) -> "_Symbol":
        return self._join("//", other)

    def __or__(self, other: Any) -> "_Symbol":
        return self._join("|", other)

    def __and__(self, other: Any) -> "_Symbol":
        return self._join("&", other, brackets=False)

    def __abs__(self) -> "_Symbol":
        return _Symbol("abs" + self.text, self.numbers)

    def __ne__(self, other: Any) -> "_Symbol":  # type: ignore[override]
        return self._join("!=", other)

    def __bool__(self) -> bool:
        raise TypeError("a mask function that branches on an index has no fixed pattern")

    def new_ones(self, shape: Any, dtype: Any) -> "_Symbol":
        return _Symbol("true")

    def new_zeros(self, shape: Any, dtype: Any) -> "_Symbol":
        return _Symbol("false")

    def to(self, device: Any) -> "_Symbol":
        return self if device is None else _Symbol("?")


class _Lookups(TorchFunctionMode):
    """Makes a symbol of whatever is done to a tensor. A mode, since tracing overlooks symbols within an index."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> _Symbol:
        if function is not torch.Tensor.__getitem__:
            return _Symbol("?")
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        return _Symbol("t[" + ",".join([x.text if isinstance(x, _Symbol) else "?" for x in indices]) + "]")


_SAME_DOCUMENT = "(t[b,q]==t[b,k])"


def recognise(mask_function: Any) -> Pattern | None:
    """The pattern of a function that transformers' mask builders made, or None if any part of it is unknown."""
    if mask_function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if not _TRACEABLE and torch.compiler.is_compiling():
        return None
    try:
        with _Lookups():
            result = mask_function(_Symbol("b"), _Symbol("?"), _Symbol("q"), _Symbol("k"))
    except (TypeError, AttributeError, IndexError, RuntimeError):
        return None
    if not isinstance(result, _Symbol):
        return None
    clauses, numbers = result.text.split("&"), list(result.numbers)
    causal, documents, chunk = False, clauses[-1] == _SAME_DOCUMENT, None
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
