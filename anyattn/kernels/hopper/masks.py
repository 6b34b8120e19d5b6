"""Turns a mask that all heads share into lists of the cells with visible pairs, and bits for the partial ones."""

import torch
import triton
import triton.language as tl

from anyattn.core.call import Call
from anyattn.kernels.attention import memory
from anyattn.kernels.attention.arguments import Rows, Scores, rows, scores
from anyattn.kernels.hopper import schedule
from anyattn.kernels.hopper.arguments import TILE, Cells, Sizes
from anyattn.kernels.launch import cdiv, launch

# An entry is the cell's index, its rank among its queries' cells from bit `RANK`, and two flags.
RANK, INDEX = tl.constexpr(14), tl.constexpr(2**14 - 1)
IS_LAST, IS_PARTIAL = tl.constexpr(2**28), tl.constexpr(2**29)
MAX_LENGTH = TILE.value << RANK.value
_EMPTY, _PARTIAL, _FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_HARMLESS = tl.constexpr(1024.0)  # below this, a hidden value cannot overflow before its zero weight meets it


def scan(call: Call, sizes: Sizes) -> Cells:
    assert call.mask is not None
    mask, device, kv_heads = scores(call.mask), call.q.device, sizes.kv_heads
    batch, q_cells, k_cells = sizes.sequences, cdiv(sizes.q_len, TILE.value), cdiv(sizes.k_len, TILE.value)
    stored = batch if mask.batch_stride else 1, q_cells if mask.ROWS else 1, k_cells if mask.KEYS else 1
    states = torch.empty(stored, dtype=torch.int8, device=device)
    live = states.new_zeros((stored[0], stored[2], TILE.value))
    cells = Cells(
        states.new_empty((batch, q_cells, 1 + k_cells), dtype=torch.int32),
        states.new_empty((batch, k_cells, 1 + q_cells), dtype=torch.int32),
        states.new_empty((states.numel(), 2, TILE.value, 4), dtype=torch.int32),
        states.new_empty((batch, kv_heads, k_cells, TILE.value)),
        *(stride if size > 1 else 0 for size, stride in zip(stored, states.stride())),
    )
    launch(_classify, device, (states.numel(),), mask, states, live, cells.bits, sizes, *stored[1:], num_warps=8)
    programs = batch * (q_cells + k_cells + k_cells * kv_heads)
    live_stride = live.stride(0) if stored[0] > 1 else 0
    launch(_summarize, device, (programs,), rows(call.k), rows(call.v), states, live, live_stride, cells, sizes)
    return cells


@triton.jit
def stored_cell(cells: Cells, batch: tl.tensor, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (
        batch * cells.batch_stride.to(tl.int32)
        + row * cells.row_stride.to(tl.int32)
        + key * cells.key_stride.to(tl.int32)
    )


@triton.jit
def query_list(cells: Cells, sizes: Sizes, batch: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return cells.by_query + (batch * tl.cdiv(sizes.q_len, TILE) + cell).to(tl.int64) * (1 + tl.cdiv(sizes.k_len, TILE))


@triton.jit
def key_list(cells: Cells, sizes: Sizes, batch: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return cells.by_key + (batch * tl.cdiv(sizes.k_len, TILE) + cell).to(tl.int64) * (1 + tl.cdiv(sizes.q_len, TILE))


@triton.jit
def spoiled_keys(cells: Cells, sizes: Sizes, batch: tl.tensor, kv_head: tl.tensor, cell: tl.tensor) -> tl.tensor:
    line = (batch * sizes.kv_heads + kv_head) * tl.cdiv(sizes.k_len, TILE) + cell
    return cells.spoiled + line.to(tl.int64) * TILE


@triton.jit
def _classify(
    mask: Scores,
    states: tl.tensor,
    live: tl.tensor,
    bits: tl.tensor,
    sizes: Sizes,
    q_cells: tl.tensor,
    k_cells: tl.tensor,
) -> None:
    cell, index = tl.program_id(0), tl.arange(0, TILE)
    batch, row, key = cell // k_cells // q_cells, cell // k_cells % q_cells * TILE, cell % k_cells * TILE
    start = batch * mask.batch_stride + (row + index[:, None]) * mask.row_stride
    keys = key + index[None, :] if mask.CONTIGUOUS else (key + index[None, :]) * mask.key_stride
    inside = tl.full([TILE, TILE], 1, tl.int1)
    if mask.ROWS > 0:
        inside &= index[:, None] < sizes.q_len.to(tl.int32) - row
    if mask.KEYS > 0:
        inside &= index[None, :] < (sizes.k_len.to(tl.int32) - key) // mask.ALIGN * mask.ALIGN
    visible = tl.load(mask.data + start // mask.ALIGN * mask.ALIGN + keys, inside, 0) != 0
    kinds = tl.reduce_or(tl.reduce_or(tl.where(visible, 1, tl.where(inside, 2, 0)), 1), 0)
    tl.store(states + cell, tl.where(kinds == 3, _PARTIAL, tl.where(kinds == 1, _FULL, _EMPTY)))
    seen = live + (batch * k_cells + cell % k_cells).to(tl.int64) * TILE + index
    if kinds == 1:
        tl.store(seen, 1)
    elif kinds == 3:
        words = bits + cell.to(tl.int64) * (8 * TILE) + 4 * index[:, None] + tl.arange(0, 4)[None, :]
        by_query = tl.sum(tl.where(visible, 1 << (index[None, :] % 32), 0).reshape(TILE, 4, 32), 2)
        by_key = tl.sum(tl.where(visible, 1 << (index[:, None] % 32), 0).reshape(4, 32, TILE), 1)
        tl.store(words, by_query)
        tl.store(words + 4 * TILE, by_key.T)
        tl.store(seen, 1, tl.reduce_or(by_key, 0) != 0)


@triton.jit
def _state(
    states: tl.tensor, cells: Cells, sizes: Sizes, batch: tl.tensor, row: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Empty outside the band."""
    shift = schedule.diagonal(sizes.q_len, sizes.k_len, sizes)
    first, count = schedule.key_blocks(row * TILE, TILE, sizes.q_len, sizes.k_len, shift, sizes, TILE)
    exists = (key >= first) & (key < first + count) & (row * TILE < sizes.q_len)
    return tl.load(states + stored_cell(cells, batch, row, key), exists, _EMPTY)


@triton.jit
def _append(entries: tl.tensor, listed: tl.tensor, state: tl.tensor, entry: tl.tensor) -> tl.tensor:
    chosen = (state != _EMPTY).to(tl.int32)
    tl.store(entries + listed + tl.cumsum(chosen, 0), entry + tl.where(state == _PARTIAL, IS_PARTIAL, 0), chosen != 0)
    return listed + tl.sum(chosen, 0)


@triton.jit
def _summarize(
    k: Rows, v: Rows, states: tl.tensor, live: tl.tensor, live_stride: tl.tensor, cells: Cells, sizes: Sizes
) -> None:
    """A program lists one cell of queries, or lists one of keys, or looks for one head's spoiled keys in it."""
    sizes = schedule.narrowed(sizes)
    q_cells, k_cells = tl.cdiv(sizes.q_len, TILE), tl.cdiv(sizes.k_len, TILE)
    batch, job = tl.program_id(0) % sizes.sequences, tl.program_id(0) // sizes.sequences
    run, listed = tl.arange(0, 32), job * 0
    if job < q_cells:
        entries = query_list(cells, sizes, batch, job)
        for first in range(0, k_cells, 32):
            listed = _append(entries, listed, _state(states, cells, sizes, batch, job, first + run), first + run)
        tl.store(entries, listed)
    elif job < q_cells + k_cells:
        own = job - q_cells
        entries = key_list(cells, sizes, batch, own)
        for first in range(0, q_cells, 32):
            rank, after = tl.zeros([32], tl.int32), tl.zeros([32], tl.int32)
            for other in range(0, k_cells, 32):
                key = other + run[None, :]
                some = _state(states, cells, sizes, batch, first + run[:, None], key) != _EMPTY
                rank += tl.sum((some & (key < own)).to(tl.int32), 1)
                after += tl.sum((some & (key > own)).to(tl.int32), 1)
            entry = first + run + (rank << RANK) + tl.where(after == 0, IS_LAST, 0)
            listed = _append(entries, listed, _state(states, cells, sizes, batch, first + run, own), entry)
        tl.store(entries, listed)
    else:
        head, cell = (job - q_cells) // k_cells - 1, (job - q_cells) % k_cells
        index = tl.arange(0, TILE)
        seen = tl.load(live + batch * live_stride + cell * cells.key_stride * TILE + index)
        hidden = (seen == 0) & (index < sizes.k_len - cell * TILE)
        spoiled = tl.zeros([TILE], tl.int8)
        if (tl.max(seen, 0) != 0) & (tl.max(hidden.to(tl.int32), 0) != 0):
            tokens = memory.Tokens(batch, cell * TILE, index, hidden)
            keys, values = memory.load(k, tokens, head, True), memory.load(v, tokens, head, True)
            energy = memory.row_products(keys, keys) + memory.row_products(values, values)
            spoiled = tl.where(energy < _HARMLESS * _HARMLESS, 0, 1).to(tl.int8)
        tl.store(spoiled_keys(cells, sizes, batch, head, cell) + index, spoiled)
