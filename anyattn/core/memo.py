"""What is kept between calls: decisions, and values derived from a tensor."""

import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

_Value = TypeVar("_Value")

# Every cached decision that depends on the backend filters. It is emptied when they change.
decisions: dict[Any, Any] = {}


def epoch() -> object:
    """Part of the key of a decision that is kept elsewhere. It is new whenever `decisions` has been emptied."""
    return decisions.get(epoch) or decisions.setdefault(epoch, object())


class TensorMemo(Generic[_Value]):
    """A value must not refer to its tensor, or neither is ever freed.

    Nothing is kept where an edit could go unseen: for inference tensors, and in traced or captured graphs.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[tuple[int, int], _Value, Any]] = {}  # WeakIdKeyDictionary takes microseconds

    def get(self, tensor: Tensor) -> _Value | None:
        if torch.compiler.is_compiling() or (entry := self._entries.get(id(tensor))) is None:
            return None
        return entry[1] if entry[0] == _state(tensor) else None

    def put(self, tensor: Tensor, value: _Value) -> None:
        if not torch.compiler.is_compiling() and (state := _state(tensor)) is not None:
            key, entries = id(tensor), self._entries
            entries[key] = state, value, weakref.ref(tensor, lambda _: entries.pop(key, None))


def _state(tensor: Tensor) -> tuple[int, int] | None:
    if type(tensor) is not Tensor or tensor.is_inference() or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return tensor._version, tensor.data_ptr()
