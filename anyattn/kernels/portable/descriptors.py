"""Tensors as TMA sees them. It reads zeros and drops writes past a sequence's end."""

from typing import Any

from torch import Tensor

from anyattn.compat.triton_launcher import new_descriptor
from anyattn.kernels.portable.arguments import Rows
from anyattn.kernels.portable.memory import FAR

_ENDLESS = 0x7FFF0000


def axes(x: Tensor, heads_first: bool = False) -> tuple[list[int], list[int]]:
    """The shape and strides for `[B, S, H, D]` or `[T, H, D]`; with `heads_first`, S or T comes after H.

    A packed tensor's token axis ends where the sequence does, by the trick of `triton.tools.ragged_tma`: one more axis
    moves on to the sequence's end, and another back by `FAR` tokens, as its addresses wrap around.
    """
    shape, strides = list(x.shape), list(x.stride())
    if len(shape) == 3:
        shape, strides = [_ENDLESS, _ENDLESS, FAR.value, *shape[1:]], [2**34 - strides[0], strides[0], *strides]
    for listed in (shape, strides) if heads_first else ():
        listed[-3], listed[-2] = listed[-2], listed[-3]
    return shape, strides


def blocks_of(x: Rows, tokens: int) -> Any:
    """A descriptor of one head's blocks of an `operand`, or None if it can have none."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    if x.REST or x.MAIN > 256 or 0 in x.data.stride():
        return None
    shape, strides = axes(x.data)
    box = [*[1] * (len(shape) - 3), tokens, 1, x.MAIN]
    return new_descriptor(TensorDescriptor, base=x.data, shape=shape, strides=strides, block_shape=box)
