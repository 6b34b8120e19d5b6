"""What a launcher has in place of tensors and packings: layouts, whose addresses arrive when the plan runs."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anyattn.kernels.formulas import Length

if TYPE_CHECKING:
    from anyattn.kernels.plan import Plan


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size or 1
    return tuple(strides[::-1])


class Shape(tuple[Any, ...]):
    """A `torch.Size` that can hold a `Length`."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> int:
        return math.prod(self)


class Sequences:
    """What a plan knows of a packing."""

    def __init__(self, plan: "Plan", layout: str, count: int, lengths: Any, pages_per_row: int) -> None:
        self.layout, self.count, self._lengths, self.starts, self.block_table = layout, count, lengths, None, None
        if layout in ("cache", "paged"):
            self.starts = plan.shared(lambda _, keys: keys.parts[2], (count,), torch.int32, aligned=False)
        if layout == "paged":
            shape = count, pages_per_row
            self.block_table = plan.shared(lambda _, keys: keys.parts[3], shape, torch.int32, aligned=False)

    def sorted_lengths(self) -> Any:
        """Of self attention, if the host knows them. Only a `formula` can look inside."""
        return self._lengths


class Buffer:
    """It starts `offset` bytes into the tensor that is its plan's `slot`.

    It has no values. Its methods are those of a tensor that read or change a layout, with torch's meanings.
    """

    __slots__ = ("dtype", "offset", "plan", "shape", "slot", "strides")

    def __init__(
        self,
        plan: "Plan",
        slot: int,
        shape: Sequence[int],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        offset: int = 0,
    ) -> None:
        self.plan, self.slot, self.offset = plan, slot, offset
        self.shape, self.strides, self.dtype = Shape(shape), strides, dtype

    @property
    def device(self) -> torch.device:
        return self.plan.device

    def data_ptr(self) -> int:
        """Only as far as alignment goes."""
        return self.plan.slots[self.slot].alignment + self.offset

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def element_size(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        """It must be a plain int, so a plan that asks fits no other size: `shape[0]` does not."""
        return self.shape[0]

    def is_contiguous(self) -> bool:
        expected = contiguous_strides(self.shape)
        return all([size == 1 or a == b for size, a, b in zip(self.shape, self.strides, expected)])

    def new_empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        shape = (shape,) if isinstance(shape, (int, Length)) else shape
        return self.plan.empty(shape, contiguous_strides(shape), dtype or self.dtype)

    def new_empty_strided(
        self, shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> "Buffer":
        return self.plan.empty(shape, strides, dtype or self.dtype)

    def new_zeros(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> "Buffer":
        zeros = self.new_empty(shape, dtype)
        self.plan.apply(torch.Tensor.zero_, zeros)
        return zeros

    def copy_(self, source: "Buffer") -> "Buffer":
        self.plan.apply(torch.Tensor.copy_, self, source)
        return self

    def contiguous(self) -> "Buffer":
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skipped: int = 0) -> "Buffer":
        """`skipped` counts elements from this buffer's start."""
        offset = self.offset + skipped * self.dtype.itemsize
        return Buffer(self.plan, self.slot, shape, tuple(strides), self.dtype, offset)

    def transpose(self, one: int, other: int) -> "Buffer":
        shape, strides = list(self.shape), list(self.strides)
        for listed in (shape, strides):
            listed[one], listed[other] = listed[other], listed[one]
        return self.as_strided(shape, strides)

    @property
    def mT(self) -> "Buffer":
        return self.transpose(-2, -1)

    def narrow(self, axis: int, start: int, length: int) -> "Buffer":
        shape = list(self.shape)
        shape[axis] = length
        return self.as_strided(shape, self.strides, start * self.strides[axis])

    def split(self, lengths: Sequence[int]) -> list["Buffer"]:
        return [self.narrow(0, sum(lengths[:at]), length) for at, length in enumerate(lengths)]

    def __getitem__(self, index: int | slice) -> "Buffer":
        """On the first axis. A slice has no step."""
        size = self.shape[0]
        if not isinstance(index, slice):
            return self.as_strided(self.shape[1:], self.strides[1:], index % size * self.strides[0])
        start, stop = index.start or 0, size if index.stop is None else index.stop
        start, stop = [max(end + size, 0) if end < 0 else min(end, size) for end in (start, stop)]
        return self.narrow(0, start, stop - start)

    def view(self, shape: Sequence[int] | torch.dtype) -> "Buffer":
        """Another shape, or another dtype of the same size."""
        if isinstance(shape, torch.dtype):
            assert shape.itemsize == self.dtype.itemsize
            return Buffer(self.plan, self.slot, self.shape, self.strides, shape, self.offset)
        assert self.is_contiguous() and math.prod(shape) == self.numel()
        return self.as_strided(shape, contiguous_strides(shape))
