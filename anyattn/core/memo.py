"""Values derived from a tensor, kept for as long as it is not edited."""

import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing
from anyattn.compat.tensors import has_storage, version

_Value = TypeVar("_Value")


class TensorMemo(Generic[_Value]):
    """A value must not refer to its tensor, or neither is ever freed.

    Nothing is kept where an edit could go unseen: for inference tensors, and in traced or captured graphs. On the
    host the values are compared too, since torch does not count every edit.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, _Value, Any, Any]] = {}  # WeakIdKeyDictionary takes microseconds

    def get(self, tensor: Tensor) -> _Value | None:
        if torch.compiler.is_compiling() or (entry := self._entries.get(id(tensor))) is None:
            return None
        state, value, seen, _ = entry
        if state != (version(tensor), tensor.data_ptr()):
            return None
        return value if (not is_capturing(tensor.device) if seen is None else torch.equal(seen, tensor)) else None

    def put(self, tensor: Tensor, value: _Value) -> None:
        if not torch.compiler.is_compiling() and (state := _state(tensor)) is not None:
            key, entries, seen = id(tensor), self._entries, tensor.clone() if tensor.is_cpu else None
            entries[key] = state, value, seen, weakref.ref(tensor, lambda _: entries.pop(key, None))


def _state(tensor: Tensor) -> tuple[int, int] | None:
    if type(tensor) is not Tensor or not has_storage(tensor) or is_capturing(tensor.device):
        return None
    return None if (count := version(tensor)) is None else (count, tensor.data_ptr())
