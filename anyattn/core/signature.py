"""The key of a plan: all that it may depend on, of the arguments that it is run with."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.tensors import is_wrapper, is_zeros

CONSTANTS = frozenset((type(None), bool, int, float, str, torch.dtype))


class UnsignedError(TypeError):
    """An argument whose meaning would not all be in a signature, such as a DTensor."""


def signature(values: Iterable[Any]) -> tuple[Any, ...]:
    """Each tensor's layout and alignment, and any other value itself. A tensor without memory has alignment 0."""
    try:
        return tuple(
            [
                (x.shape, x.stride(), x.dtype, x.device, at % 16 + 16 if (at := x.data_ptr()) else _no_address(x))
                if (type(x) is Tensor and not x.is_neg()) or (type(x) not in CONSTANTS and _has_memory(x))
                else x
                for x in values
            ]
        )
    except RuntimeError as error:  # it is nested, sparse, or a transform's wrapper
        raise UnsignedError(error) from None


def kind(signed: tuple[Any, ...]) -> tuple[Any, ...]:
    """A signature without its sizes, strides and ints."""
    return tuple([(len(x[0]), x[2:]) if type(x) is tuple else int if type(x) is int else x for x in signed])


def _no_address(x: Tensor) -> int:
    if is_zeros(x):
        raise UnsignedError("autograd's tensor of zeros has no memory")
    return 0


def _has_memory(x: Any) -> bool:
    if not isinstance(x, Tensor) or is_wrapper(x) or x.is_neg():
        raise UnsignedError(f"a kernel takes only numbers, and tensors that hold their values, got {type(x).__name__}")
    return True
