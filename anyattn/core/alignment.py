"""Rows that a GPU can load in vectors of 16 bytes."""

from torch import Tensor


def _is_aligned(x: Tensor) -> bool:
    """Whether the last axis is contiguous, starts on 16 bytes, and the others step by multiples of 8 elements."""
    strides = x.stride()
    return strides[-1] == 1 and not any([stride % 8 for stride in strides[:-1]]) and x.data_ptr() % 16 == 0


def with_aligned_rows(x: Tensor, broadcasts: bool = True) -> Tensor:
    """`x`, or a contiguous copy. Unless it `broadcasts`, no two of its rows may be the same memory."""
    if _is_aligned(x) and (broadcasts or 0 not in x.stride()):
        return x
    return x.new_empty(x.shape).copy_(x)
