"""The choice of top-k blocks, as `ops.topk` defines it: the blocks' means, their scores, and each row's best."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, memory
from anyattn.kernels.portable.arguments import Rows

# A merit is an int32 that orders as its score does. No score has one of these two.
_DROPPED, _KEPT = tl.constexpr(-(2**31) + 1), tl.constexpr(-(2**31) + 2)
_TILE, _ROWS, _RUN = tl.constexpr(32), tl.constexpr(4), tl.constexpr(256)


class _Flags(NamedTuple):
    data: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    key_stride: int


def grid(
    q: Tensor,
    k: Tensor,
    pinned: Tensor | None,
    dropped: Tensor | None,
    rows: int,
    keys: int,
    share_heads: bool,
    parts: int,
    whole: int,
) -> tuple[Tensor]:
    """bool `[B, H or 1, query blocks, key blocks]`, for a budget of `parts / whole`. The flags have rank 4."""
    (batch, q_len, heads, size), (_, k_len, kv_heads, _), plan = q.shape, k.shape, plan_of(q)
    q_blocks, k_blocks = cdiv(q_len, rows), cdiv(k_len, keys)
    q_means = q.new_empty((batch, heads, q_blocks, size), dtype=torch.float32)
    k_means = q.new_empty((batch, kv_heads, k_blocks, size), dtype=torch.float32)
    q_programs = batch * heads * q_blocks
    sizes = dict(q_len=q_len, k_len=k_len, rows=rows, keys=keys, heads=heads, kv_heads=kv_heads)
    plan.launch(
        _block_means, (q_programs + batch * kv_heads * k_blocks,),
        q=arguments.rows(q), k=arguments.rows(k), q_means=q_means, k_means=k_means, **sizes, q_programs=q_programs,
        WIDTH=min(128, 1 << (size - 1).bit_length()),
    )  # fmt: skip
    planes = 1 if share_heads else heads
    merits = q.new_empty((batch, planes, q_blocks, k_blocks), dtype=torch.int32)
    flags = [None if x is None else _Flags(x, *arguments.scores(x)[1:5]) for x in (pinned, dropped)]
    plan.launch(
        _block_merits, (batch * planes * cdiv(q_blocks, _TILE.value) * cdiv(k_blocks, _TILE.value),),
        merits=merits, q_means=q_means, k_means=k_means, pinned=flags[0], dropped=flags[1], **sizes, planes=planes,
        SIZE=size,
    )  # fmt: skip
    chosen, lines = q.new_empty(merits.shape, dtype=torch.bool), batch * planes * q_blocks
    plan.launch(
        _best_blocks, (cdiv(lines, _ROWS.value),), chosen=chosen, merits=merits, lines=lines, length=k_blocks,
        parts=parts, whole=whole,
    )  # fmt: skip
    return (chosen,)


@triton.jit
def _mean(
    x: Rows, means: tl.tensor, at: tl.tensor, length: tl.tensor, block: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr
) -> None:
    blocks = tl.cdiv(length, block)
    plane, start = (at // blocks).to(tl.int64), at % blocks * block
    count = tl.minimum(block, length - start)
    for feature in range(0, x.SIZE, WIDTH):
        column, total = feature + tl.arange(0, WIDTH), tl.zeros([_TILE, WIDTH], tl.float32)
        for first in range(0, count, _TILE):
            offset = tl.arange(0, _TILE)
            tokens = memory.Tokens(plane // heads, start + first, offset, offset < count - first)
            inside = tokens.exists[:, None] & (column[None, :] < x.SIZE)
            total += tl.load(memory.pointers_to(x, tokens, plane % heads) + column[None, :], inside, 0.0).to(tl.float32)
        tl.store(means + at.to(tl.int64) * x.SIZE + column, tl.sum(total, 0) / count, column < x.SIZE)


@triton.jit
def _block_means(
    q: Rows,
    k: Rows,
    q_means: tl.tensor,
    k_means: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    q_programs: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    at = tl.program_id(0)
    if at < q_programs:
        _mean(q, q_means, at, q_len, rows, heads, WIDTH)
    else:
        _mean(k, k_means, at - q_programs, k_len, keys, kv_heads, WIDTH)


@triton.jit
def _flag(
    flags: _Flags, sample: tl.tensor, plane: tl.tensor, row: tl.tensor, key: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    data = flags.data + sample * flags.batch_stride + plane * flags.head_stride
    return tl.load(data + row * flags.row_stride + key * flags.key_stride, inside, 0) != 0


@triton.jit
def _block_merits(
    merits: tl.tensor,
    q_means: tl.tensor,
    k_means: tl.tensor,
    pinned: _Flags | None,
    dropped: _Flags | None,
    q_len: tl.tensor,
    k_len: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    planes: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    q_blocks, k_blocks = tl.cdiv(q_len, rows), tl.cdiv(k_len, keys)
    down, across, at = tl.cdiv(q_blocks, _TILE), tl.cdiv(k_blocks, _TILE), tl.program_id(0).to(tl.int64)
    sample, plane, lane = at // across // down // planes, at // across // down % planes, tl.arange(0, _TILE)
    row, key = at // across % down * _TILE + lane[:, None], at % across * _TILE + lane[None, :]
    score = tl.zeros([_TILE, _TILE], tl.float32)
    for summed in range(heads // planes):
        head = plane + summed
        queries = q_means + ((sample * heads + head) * q_blocks + row) * SIZE
        means = k_means + ((sample * kv_heads + head // (heads // kv_heads)) * k_blocks + key) * SIZE
        for first in range(0, SIZE, _TILE):
            feature = first + lane
            a = tl.load(queries + feature[None, :], (row < q_blocks) & (feature[None, :] < SIZE), 0.0)
            b = tl.load(means + feature[:, None], (key < k_blocks) & (feature[:, None] < SIZE), 0.0)
            score = tl.dot(a, b, score, input_precision="ieee")
    size = score.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    merit = tl.where(score == score, tl.where(score < 0, -size, size), 0x7FFFFFFF)  # NaN leads, as in torch's sort
    inside, own = (row < q_blocks) & (key < k_blocks), row * rows + (k_len - q_len)
    merit = tl.where((key * keys < own + rows) & (own < key * keys + keys), _KEPT, merit)
    if pinned is not None:
        merit = tl.where(_flag(pinned, sample, plane, row, key, inside), _KEPT, merit)
    if dropped is not None:
        merit = tl.where(_flag(dropped, sample, plane, row, key, inside), _DROPPED, merit)
    tl.store(merits + ((sample * planes + plane) * q_blocks + row) * k_blocks + key, merit, inside)


@triton.jit
def _count_above(merits: tl.tensor, length: tl.tensor, bar: tl.tensor) -> tl.tensor:
    found = tl.zeros([_ROWS, _RUN], tl.int32)
    for first in range(0, length, _RUN):
        key = first + tl.arange(0, _RUN)[None, :]
        found += (tl.load(merits + key, key < length, _DROPPED) > bar).to(tl.int32)
    return tl.sum(found, 1)[:, None]


@triton.jit
def _best_blocks(
    chosen: tl.tensor, merits: tl.tensor, lines: tl.tensor, length: tl.tensor, parts: tl.tensor, whole: tl.tensor
) -> None:
    """Bisects for the merit of the last block to keep, which needs no sort and serves rows of any length."""
    line = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    merits += tl.minimum(line, lines - 1) * length
    low, high = tl.full([_ROWS, 1], _KEPT, tl.int32), tl.full([_ROWS, 1], 0x7FFFFFFF, tl.int32)
    quota = (_count_above(merits, length, low).to(tl.int64) * parts + whole - 1) // whole
    for _ in range(32):  # `quota` merits are above `low`, and fewer above `high`
        middle = ((low.to(tl.int64) + high) >> 1).to(tl.int32)
        enough = _count_above(merits, length, middle) >= quota
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
    spare = quota - _count_above(merits, length, high)
    for first in range(0, length, _RUN):
        key = first + tl.arange(0, _RUN)[None, :]
        merit = tl.load(merits + key, key < length, _DROPPED)
        tied = (merit == high).to(tl.int32)
        keep = (merit == _KEPT) | (merit > high) | (tied != 0) & (tl.cumsum(tied, 1) <= spare)
        tl.store(chosen + line * length + key, keep, (key < length) & (line < lines))
        spare -= tl.sum(tied, 1)[:, None]
