"""Blocks of tokens, moved by TMA. It reads zeros and drops writes past a sequence's or a head's end."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from anyattn.compat.triton_launcher import new_descriptor
from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import RUN, TILE, MaskBlocks, Strided
from anyattn.kernels.hopper.pipeline import LANES, PLAIN, Pipeline, opaque_zero, reclaim, stage
from anyattn.kernels.hopper.primitives import add_out, copy_in, copy_out, sync_warps, view
from anyattn.kernels.portable import descriptors, memory

FAR = memory.FAR
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
FLOATS = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=1))


class Coords(NamedTuple):
    """Where a block starts, in a descriptor's terms."""

    outer: Any  # the batch row or, if packed, the token at which the sequence ends
    token: Any  # from the sequence's start or, if packed, from `FAR` before its end
    head: Any


@functools.cache
def _layout(swizzle: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, bits, rank=rank)


def _descriptor(x: Tensor, shape: Any, strides: Any, box: list[int], layout: Any) -> TensorDescriptor:
    return new_descriptor(TensorDescriptor, base=x, shape=shape, strides=strides, block_shape=box, layout=layout)


def blocks_of(x: Tensor, tokens: int, columns: int, heads: int = 1) -> TensorDescriptor:
    """x: `[B, S, H, D]` or `[T, H, D]`, with aligned rows. A block of one head has its head axis before its tokens."""
    shape, strides = descriptors.axes(x, heads_first=heads == 1)
    box = [1, tokens, columns] if heads == 1 else [tokens, heads, columns]
    return _descriptor(x, shape, strides, [1] * (len(shape) - 3) + box, _layout(128, 16, len(shape)))


def statistics_of(x: Tensor, queries: int) -> TensorDescriptor:
    """x: `[runs, planes, RUN]`. A block is so many queries' LSEs, and then each other plane of theirs."""
    shape, strides = descriptors.axes(x, heads_first=True)
    return _descriptor(x, shape, strides, [1, 1, x.shape[1], queries // RUN.value, RUN.value], _layout(0, 32, 5))


def strided(x: Tensor) -> Strided:
    return Strided._make((x, *(0, *x.stride())[-4:-1], x.shape[-1]))


def floats_of(x: Tensor, box: list[int]) -> TensorDescriptor:
    return _descriptor(x, x.shape, x.stride(), box, _layout(0, 32, len(box)))


@gluon.jit
def coords(
    blocks: tma.tensor_descriptor,
    sequence: gl.tensor,
    start: gl.tensor,
    length: gl.tensor,
    token: gl.tensor,
    head: gl.tensor,
) -> Coords:
    if len(blocks.block_shape) == 4:
        at = Coords(sequence, token, head)
    else:
        at = Coords(start + length, FAR - length + token, head)
    return at


@gluon.jit
def _coordinates(blocks: tma.tensor_descriptor, at: Coords, column: gl.tensor) -> gl.tuple:
    if blocks.block_shape[len(blocks.block_shape) - 3] == 1:
        inner = (at.outer, at.head, at.token, gl.to_tensor(column))
    else:
        inner = (at.outer, at.token, at.head, gl.to_tensor(column))
    if len(blocks.block_shape) == 5:
        inner = (gl.to_tensor(FAR),) + inner  # type: ignore[assignment]  # noqa: RUF005
    return inner


@gluon.jit
def load(
    blocks: tma.tensor_descriptor,
    at: Coords,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    column: gl.tensor = 0,
) -> None:
    """The barrier must expect the bytes."""
    copy_in(
        blocks, _coordinates(blocks, at, column), barrier, view(buffer, blocks.dtype, blocks.block_shape, blocks.layout)
    )


@gluon.jit
def fetch(
    blocks: tma.tensor_descriptor,
    at: Coords,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
    column: gl.tensor = 0,
) -> None:
    """Arrives once on the barrier."""
    mbarrier.expect(barrier, blocks.block_type.nbytes)
    load(blocks, at, barrier, buffer, column)


@gluon.jit
def load_statistics(
    blocks: tma.tensor_descriptor,
    first_run: gl.tensor,
    length: gl.tensor,
    token: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Past the sequence's last run they are zeros, like the queries and the output's gradient, and so add nothing."""
    runs, zero = gl.cdiv(length, RUN), gl.to_tensor(0)
    at = gl.to_tensor(FAR), first_run + runs, zero, FAR - runs + token // RUN, zero
    copy_in(blocks, at, barrier, view(buffer, blocks.dtype, blocks.block_shape, blocks.layout))


@gluon.jit
def store(blocks: tma.tensor_descriptor, at: Coords, column: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    copy_out(blocks, _coordinates(blocks, at, column), view(buffer, blocks.dtype, blocks.block_shape, blocks.layout))


@gluon.jit
def add(blocks: tma.tensor_descriptor, at: Coords, buffer: gl.shared_memory_descriptor) -> None:
    add_out(blocks, _coordinates(blocks, at, 0), view(buffer, blocks.dtype, blocks.block_shape, blocks.layout))


@gluon.jit
def _start(x: Strided, at: Coords) -> gl.tensor:
    return x.data + (at.outer * x.batch_stride + at.token * x.token_stride + at.head * x.head_stride) // 8 * 8


@gluon.jit
def store_now(
    x: Strided, at: Coords, rows: gl.tensor, COLUMN: gl.constexpr, piece: gl.tensor, spare: gl.shared_memory_descriptor
) -> None:
    """A warpgroup stores the first `rows` of a piece itself, at a batch row and a token of the tensor.

    TMA holds a buffer for a microsecond; this only passes through one, to write whole lines.
    """
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    sync_warps()
    spare.store(piece.to(spare.dtype))
    sync_warps()
    zero = opaque_zero(at.token, 0) * 8
    row = zero + gl.arange(0, piece.shape[0], gl.SliceLayout(1, LINES))[:, None]
    column = zero + COLUMN + gl.arange(0, piece.shape[1], gl.SliceLayout(0, LINES))[None, :]
    offset = row * (x.token_stride.to(gl.int32) // 8 * 8) + column
    gl.store(_start(x, at) + offset, spare.load(LINES), (row < rows) & (column < x.size.to(gl.int32) // 8 * 8))


@gluon.jit
def clear(x: Strided, at: Coords, rows: gl.tensor) -> None:
    """A single warp zeroes so many rows, of up to 128 elements."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [1, 1], [1, 0])
    row, column = (
        gl.arange(0, 8, gl.SliceLayout(1, LINES))[:, None],
        gl.arange(0, 128, gl.SliceLayout(0, LINES))[None, :],
    )
    for first in range(0, rows, 8):
        lines = _start(x, Coords(at.outer, at.token + first, at.head)) + row * (x.token_stride.to(gl.int32) // 8 * 8)
        gl.store(lines + column, 0.0, (row < rows - first) & (column < x.size.to(gl.int32) // 8 * 8))


@gluon.jit
def store_floats(x: Strided, at: Coords, rows: gl.tensor, piece: gl.tensor) -> None:
    """`store_now` for float32, which fills whole sectors straight from the registers."""
    row, column = wgmma.row_index(piece.shape[1])[:, None], wgmma.column_index(piece.shape[1])[None, :]
    # With a lane's own offset in the rows' addresses, the columns' are constants.
    own, constant = column % 8, column // 8 * 8
    lines = _start(x, at) + (row * (x.token_stride.to(gl.int32) // 8 * 8) + own)
    gl.store(lines + constant, piece, (row < rows) & (constant < x.size.to(gl.int32) // 8 * 8))


@gluon.jit
def feed_keys(
    blocks: tma.tensor_descriptor,
    at: Coords,
    pipe: Pipeline,
    n: gl.tensor,
    mask_blocks: MaskBlocks,
    line: gl.tensor,
    spare: gl.shared_memory_descriptor,
) -> None:
    """Fills use `n` of a pipeline with keys or values. Unless their `line` is negative, spoiled ones become zeros."""
    if spare is not None:
        spoiled, flagged = mask_blocks.spoiled + line.to(gl.int64) * TILE, gl.to_tensor(False)
        if line >= 0:
            flagged = gl.max(gl.load(spoiled.to(gl.pointer_type(gl.int32)) + gl.arange(0, TILE // 4, LANES)), 0) != 0
    reclaim(pipe, n)
    full, buffer = stage(pipe.full, n), stage(pipe.buffers, n)
    if spare is None or not flagged:
        fetch(blocks, at, full, buffer)
    else:
        fetch(blocks, at, spare.index(0), buffer)
        mbarrier.wait(spare.index(0), 0)
        sync_warps()
        mbarrier.arrive(spare.index(0))  # back to an even phase
        # The buffer is panels of 64 columns, and swizzling stays within a panel's row.
        LINES: gl.constexpr = buffer.shape[1] // 64 * TILE
        lines = view(buffer, gl.int32, [LINES, 32], PLAIN)
        for row in range(LINES):
            if gl.load(spoiled + row % TILE) != 0:
                lines.index(row).store(gl.zeros([32], gl.int32, LANES))
        fence_async_shared()
        sync_warps()
        mbarrier.arrive(full)
