"""Padding's kernels: a gather of rows that writes each output element once, and the index maps of a mask."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv, launch, prepare

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_VECTOR_BYTES = 16
_TILE_BYTES = 8192
_SCAN = 2048
_INT32, _INT64 = torch.int32, torch.int64

_prepared: dict[tuple[Any, ...], Callable[..., None]] = {}


def _launch(
    kernel: Any,
    programs: int,
    tensors: tuple[Tensor, ...],
    dtypes: tuple[torch.dtype, ...],
    *numbers: int,
    **constants: int,
) -> None:
    """`launch`, with the tensors read as `dtypes`. Small batches are all host time, so it prefers bare addresses."""
    device, addresses = tensors[0].device, [x.data_ptr() for x in tensors]
    usual = tensors[0].is_cuda and math.gcd(_VECTOR_BYTES, *addresses) == _VECTOR_BYTES
    key = id(kernel), device, dtypes, *constants.values()
    if not usual or (run := _prepared.get(key)) is None:
        arguments = *(x.view(dtype) for x, dtype in zip(tensors, dtypes)), *numbers
        if not usual:
            return launch(kernel, device, (programs,), *arguments, **constants)
        run = _prepared[key] = prepare(kernel, device, *arguments, **constants)
    run(programs, *addresses, *numbers)


@triton.jit
def _gather(
    out: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    inner: tl.int64,
    outer_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    NESTED: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The width and the row strides count vectors, which tells the compiler their alignment."""
    width *= VECTOR
    strips = tl.cdiv(width, COLUMNS).to(tl.int32)
    rows = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % strips).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    source = tl.load(index + rows, rows < count, -1)
    start = source // inner * outer_stride + source % inner * row_stride if NESTED else source * row_stride
    offsets = (start * VECTOR)[:, None] + (columns * column_stride if VECTOR == 1 else columns)[None, :]
    inside = (columns < width)[None, :]
    values = tl.load(x + offsets, (source >= 0)[:, None] & inside, 0)
    tl.store(out + rows[:, None] * width + columns[None, :], values, (rows < count)[:, None] & inside)


def gather_rows(x: Tensor, axes: int, index: Tensor) -> Tensor:
    """`[*rows, ...]` -> `[*index.shape, ...]`, where `rows` is one or two axes and index -1 gives zeros."""
    shape, size = x.shape, x.element_size()
    out = x.new_empty((*index.shape, *shape[axes:]))
    target = out
    if size not in _WORDS:
        x, target, size = torch.view_as_real(x), torch.view_as_real(out), size // 2
    width = math.prod(x.shape[axes:])
    if x.is_contiguous():
        outer_stride, row_stride, column_stride, nested = 0, width, 1, False
    else:
        x = x.reshape(*shape[:axes], width)  # copies only if the trailing axes have no common stride
        outer_stride, (row_stride, column_stride), nested = x.stride(0), x.stride()[-2:], axes == 2
    vector = _VECTOR_BYTES // size
    if column_stride != 1 or (width | outer_stride | row_stride) % vector:
        vector = 1
    columns = 1 if width == 1 else 8 if width <= 8 else 64 if width <= 96 else 256 if width < 4096 else 1024
    rows, count, word = min(_TILE_BYTES // size // columns, 512), index.numel(), _WORDS[size]
    _launch(
        _gather, cdiv(count, rows) * cdiv(width, columns), (target, x, index), (word, word, _INT64),
        count, width // vector, shape[axes - 1], outer_stride // vector, row_stride // vector, column_stride,
        NESTED=nested, VECTOR=vector, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out


@triton.jit
def _count(lengths: tl.tensor, mask: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0)
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        found += (tl.load(mask + row * length + at, at < length, 0) != 0).to(tl.int32)
    tl.store(lengths + row, tl.sum(found))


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
    return (
        0 < mask.shape[0] <= _SCAN
        and 0 < mask.shape[1] <= 2**17
        and mask.dtype in (torch.int64, torch.bool, torch.int32)
    )


def mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """mask: `[B, S]` -> the two `Packing.padded_maps`, offsets, the longest length and lengths. It syncs once."""
    (batch, length), mask = mask.shape, mask.contiguous()
    lengths = mask.new_empty(batch, dtype=_INT32)
    _launch(_count, batch, (lengths, mask), (_INT32, mask.dtype), length, BLOCK=_SCAN, num_warps=8)
    slots, offsets = mask.new_empty((batch, length), dtype=_INT64), lengths.new_empty(batch + 1)
    on_host = lengths.tolist()
    indices = slots.new_empty(sum(on_host))
    tensors, dtypes = (indices, slots, offsets, lengths, mask), (_INT64, _INT64, _INT32, _INT32, mask.dtype)
    _launch(_number, batch, tensors, dtypes, length, BLOCK=_SCAN, num_warps=8)
    return indices, slots, offsets, max(on_host), lengths
