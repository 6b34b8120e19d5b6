"""Padding's kernels: a gather of rows that writes each output element once, and the index maps of a mask."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.offsets import MASK_RULE
from anyattn.kernels.launch import Direct, allocator, cdiv

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_VECTOR_BYTES = 16
_TILE_BYTES = 8192
_SCAN = 2048
_INT32, _INT64 = torch.int32, torch.int64


@triton.jit
def _gather(
    out: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    count: tl.int64,
    inner: tl.int64,
    width: tl.int64,
    outer_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The width and the row strides count vectors, which tells the compiler their alignment.

    Rows with two axes have `inner` of them for each `outer_stride`; otherwise `inner` is 0.
    """
    width *= VECTOR
    strips = tl.cdiv(width, COLUMNS).to(tl.int32)
    rows = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % strips).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(index + rows, rows < count, -1)
    start = source * row_stride
    if inner > 0:
        start = source // inner * outer_stride + source % inner * row_stride
    offsets = (start * VECTOR)[:, None] + (columns * column_stride if VECTOR == 1 else columns)[None, :]
    inside = (columns < width)[None, :]
    values = tl.load(x + offsets, (source >= 0)[:, None] & inside, 0)
    tl.store(out + rows[:, None] * width + columns[None, :], values, (rows < count)[:, None] & inside)


def gather_rows(x: Tensor, axes: int, index: Tensor) -> Tensor:
    """`[*rows, ...]` -> `[*index.shape, ...]`. `rows` and the index have one or two axes, and -1 gives zeros."""
    shape, dtype = x.shape, x.dtype
    if dtype is torch.complex128:  # no word is that wide; and a view could not be edited in place
        return torch.view_as_complex(gather_rows(torch.view_as_real(x), axes, index)).detach()
    if x.is_contiguous():
        return _mover(x.device, dtype, tuple(shape)[axes:], None)(x, index, 0)
    x = x.reshape(*shape[:axes], -1)  # copies only if the trailing axes have no common stride
    strides = x.stride(0), *x.stride()[-2:]
    return _mover(x.device, dtype, tuple(shape)[axes:], strides)(x, index, shape[1] if axes == 2 else 0)


@functools.lru_cache(256)
def _mover(
    device: torch.device, dtype: torch.dtype, trailing: tuple[int, ...], strides: tuple[int, ...] | None
) -> Callable[[Tensor, Tensor, int], Tensor]:
    """All that does not depend on the number of rows. `strides` are of the outer axis, the rows and the columns."""
    width, size = math.prod(trailing), dtype.itemsize
    outer_stride, row_stride, column_stride = strides or (0, width, 1)
    vector = _VECTOR_BYTES // size
    if column_stride != 1 or (width | outer_stride | row_stride) % vector:
        vector = 1
    columns = 1 if width == 1 else 8 if width <= 8 else 64 if width <= 96 else 256 if width < 4096 else 1024
    rows, strips, empty = min(_TILE_BYTES // size // columns, 512), cdiv(width, columns), allocator(device)
    dtypes = _WORDS[size], _WORDS[size], _INT64
    run = Direct(_gather, device, dtypes, VECTOR=vector, ROWS=rows, COLUMNS=columns)
    numbers = width // vector, outer_stride // vector, row_stride // vector, column_stride
    row = tuple(math.prod(trailing[axis:]) for axis in range(len(trailing) + 1))

    def move(x: Tensor, index: Tensor, inner: int) -> Tensor:
        places, count = index.shape, index.numel()
        out = empty((*places, *trailing), row if len(places) == 1 else (places[1] * width, *row), dtype)
        run(-(-count // rows) * strips, (out, x, index), count, inner, *numbers)
        return out

    return move


@triton.jit
def _count(lengths: tl.tensor, mask: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    found, negative = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        flags = tl.load(mask + row * length + at, at < length, 0).to(tl.int64)
        found, negative = found + (flags != 0).to(tl.int32), negative | (flags < 0).to(tl.int32)
    tl.store(lengths + row, tl.where(tl.max(negative) > 0, -1, tl.sum(found)))


@triton.jit
def _number(
    indices: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    lengths: tl.tensor,
    mask: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    earlier = tl.arange(0, BLOCK)
    token = tl.sum(tl.load(lengths + earlier, earlier < row, 0))
    tl.store(offsets + row, token)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        place = row * length + at
        kept = (tl.load(mask + place, at < length, 0) != 0).to(tl.int32)
        tokens = token + tl.cumsum(kept, 0) - 1
        tl.store(slots + place, tl.where(kept != 0, tokens, -1), at < length)
        tl.store(indices + tokens, place, kept != 0)
        token += tl.sum(kept)
    tl.store(offsets + row + 1, token, row == tl.num_programs(0) - 1)


def suits(mask: Tensor) -> bool:
    """Whether `mask_maps` takes this mask. It gives each row one program, which reads the lengths before it at once."""
    batch, length = mask.shape
    return 0 < batch <= _SCAN and 0 < length <= 2**17 and mask.dtype in (_INT64, torch.bool, _INT32)


def mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor, list[int], Tensor]:
    """mask: `[B, S]` -> the two `Packing.padded_maps`, offsets, and lengths as a list and a tensor. It syncs once."""
    (batch, length), mask = mask.shape, mask.contiguous()
    empty, count, number = _scanners(mask.device, mask.dtype)
    lengths = empty((batch,), (1,), _INT32)
    count(batch, (lengths, mask), length)
    slots, offsets = empty((batch, length), (length, 1), _INT64), empty((batch + 1,), (1,), _INT32)
    if min(on_host := lengths.tolist()) < 0:
        raise ValueError(MASK_RULE)
    indices = empty((sum(on_host),), (1,), _INT64)
    number(batch, (indices, slots, offsets, lengths, mask), length)
    return indices, slots, offsets, on_host, lengths


@functools.cache
def _scanners(device: torch.device, dtype: torch.dtype) -> tuple[Callable[..., Any], ...]:
    kernels = (_count, (_INT32, dtype)), (_number, (_INT64, _INT64, _INT32, _INT32, dtype))
    return allocator(device), *(Direct(kernel, device, dtypes, BLOCK=_SCAN, num_warps=8) for kernel, dtypes in kernels)
