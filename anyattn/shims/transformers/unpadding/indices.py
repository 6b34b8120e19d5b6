"""Makes an index that is out of range an exception. On a GPU it is an assertion, which ends all work on the device."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyattn.compat.modules import map_nested
from anyattn.shims.transformers.watch import function_name, leaves

_INDEXING = (
    *("__getitem__", "__setitem__", "index", "scatter", "masked_scatter", "gather", "take", "put"),
    *("embedding", "one_hot", "nll_loss", "cross_entropy"),
)
_INDEX_TYPES = torch.int64, torch.int32, torch.bool


class CheckedIndices(TorchFunctionMode):
    """Tries each indexing operation on the host first. Made-up inputs may be ones that a model was not written for."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function_name(function).startswith(_INDEXING):
            indices = [x for x in leaves((*args, *kwargs.values())) if x.dtype in _INDEX_TYPES]
            if indices and all([type(x) is Tensor and not x.is_meta for x in indices]):
                host_args, host_kwargs = map_nested(Tensor, _on_host, (args, kwargs))
                with suppress(NotImplementedError):  # for a type that only the device has
                    function(*host_args, **host_kwargs)
        return function(*args, **kwargs)


def _on_host(x: Tensor) -> Tensor:
    """Only indices need their values. Memory that is never written costs nothing, however large the table."""
    return x.to("cpu", copy=True) if x.dtype in _INDEX_TYPES else torch.empty(x.shape, dtype=x.dtype, device="cpu")
