"""Watches a layer for the ways of mixing tokens that a few of them would not show in its results."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyattn.shims.transformers.watch import function_name, leaves

_COUNTS = {"arange", "linspace"}
_SLICES = {"__getitem__", "narrow"}
_REDUCTIONS = {"mean", "sum", "nansum", "var", "std", "amax", "amin", "max", "min", "logsumexp", "norm", "vector_norm"}
_ALONG_AN_AXIS = {"cumsum": 0, "cumprod": 0, "cummax": 0, "topk": 1}  # where `dim` is among the other arguments
_INDEXING = "__getitem__", "__setitem__", "index", "scatter", "gather", "take"


class Mixing(TorchFunctionMode):
    """Runs on one row of `total` tokens, a prime number, by which the token axis is known.

    Attributes:
        found: the first such thing that the layer did, in words.
    """

    def __init__(self, total: int) -> None:
        super().__init__()
        self.total = total
        self.found: str | None = None
        self._positional: dict[int, Tensor] = {}  # what depends on a token's place in the row

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name, inputs, outputs = function_name(function), [*leaves((*args, *kwargs.values()))], [*leaves([result])]
        if outputs and self.found is None:
            self.found = self._judge(name.removeprefix("linalg_"), inputs, outputs, args, kwargs)
        return result

    def _judge(self, name: str, inputs: list[Tensor], outputs: list[Tensor], args: Any, kwargs: Any) -> str | None:
        of_tokens = bool(inputs) and self._spans_tokens(inputs[0])
        if name in _REDUCTIONS and of_tokens and inputs[0].is_floating_point() and not self._spans_tokens(outputs[0]):
            return f"it takes a {name} over the tokens"
        if (place := _ALONG_AN_AXIS.get(name.rstrip("_"))) is not None and of_tokens:
            dim = args[place + 1] if len(args) > place + 1 else kwargs.get("dim", kwargs.get("axis", -1))
            if inputs[0].shape[dim] % self.total == 0:
                return f"it takes a {name} along the tokens"
        counts = name in _COUNTS or (name in _SLICES and not any(map(self._spans_tokens, inputs)))
        # Row numbers that only pick tokens, as experts' do, leave no trace in what they pick.
        picks = name.startswith(_INDEXING) and of_tokens and id(inputs[0]) not in self._positional
        if (counts and self.total in outputs[0].shape) or (
            not picks and any(id(x) in self._positional for x in inputs)
        ):
            if any(x.is_floating_point() for x in outputs):
                return "it uses each token's place in the row"
            self._positional |= {id(x): x for x in outputs}
        return None

    def _spans_tokens(self, x: Tensor) -> bool:
        return any(size > 0 and size % self.total == 0 for size in x.shape)
