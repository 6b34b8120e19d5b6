"""Turns a mask into lists of the cells with visible pairs, and bits for the partial ones."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, MaskBlocks, Sizes
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable import memory
from anyattn.kernels.portable.arguments import Rows, Scores, rows, scores

# An entry is the cell's index, its rank among its queries' cells from bit `RANK`, and three flags.
RANK, INDEX = tl.constexpr(14), tl.constexpr(2**14 - 1)
IS_LAST, IS_PARTIAL, IS_LOWER = tl.constexpr(2**28), tl.constexpr(2**29), tl.constexpr(2**30)
_EMPTY, _FULL, _PARTIAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # a block mask's grid has the first two
_LOWER = tl.constexpr(3)  # partial, and the first half of its queries see none of the second half of its keys
_HARMLESS = tl.constexpr(1024.0)  # below this, a hidden value cannot overflow before its zero weight meets it
_RUN = tl.constexpr(128)


def can_scan(call: Call) -> bool:
    """One mask for all heads, or blocks that are whole cells."""
    if call.block_mask is None:
        return call.mask is None or not scores(call.mask).HEADED
    return call.mask is None and not any(side % TILE.value for side in call.block_mask.block_size)


def scan(call: Call, sizes: Sizes, for_backward: bool) -> MaskBlocks | None:
    if call.mask is None and call.block_mask is None:
        return None
    device, tile = call.q.device, TILE.value
    batch, q_cells, k_cells = sizes.sequences, cdiv(sizes.q_len, tile), cdiv(sizes.k_len, tile)
    spoiled = call.q.new_empty((batch, sizes.kv_heads, k_cells, tile), dtype=torch.int8)
    if call.block_mask is not None:
        states, live = scores(call.block_mask.grid, call.block_mask.block_size), None
        bits = spoiled.zero_().view(torch.int32)  # none are read
    else:
        states, live, bits = _read_mask(call.mask, sizes)
    planes = sizes.heads if states.HEADED else 1
    by_query = bits.new_empty((batch, planes, q_cells, 1 + k_cells))
    by_key = bits.new_empty((batch, planes, k_cells, 1 + q_cells))
    cells = MaskBlocks(
        by_query, by_key, bits, spoiled, planes, states.batch_stride, states.row_stride, states.key_stride
    )
    programs = batch * planes * q_cells + (0 if live is None else batch * sizes.kv_heads * k_cells)
    launch(_summarize, device, (programs,), rows(call.k), rows(call.v), states, live, cells, sizes)
    if for_backward:
        launch(_list_by_key, device, (batch * planes * k_cells,), cells, sizes, num_warps=1)
    return cells


def _read_mask(given: Any, sizes: Sizes) -> tuple[Scores, Scores, Tensor]:
    """The cells' states, the keys that some query sees, and the bits."""
    mask, tile = scores(given), TILE.value
    batch = sizes.sequences if mask.batch_stride else 1
    stored = cdiv(sizes.q_len, tile) if mask.ROWS else 1, cdiv(sizes.k_len, tile) if mask.KEYS else 1
    states = given.new_empty((batch, 1, *stored), dtype=torch.int8)
    live = states.new_zeros((batch, 1, stored[1], tile))
    bits = states.new_empty((states.numel(), 2, tile, 4), dtype=torch.int32)
    words, results = mask.ALIGN == 16 and given.data_ptr() % 16 == 0, (states, live, bits)
    launch(
        _classify, given.device, (states.numel(),), mask, *results, sizes, *stored, WORDS=words, num_warps=8, maxnreg=64
    )
    return scores(states, (tile, tile)), scores(live), bits


@triton.jit
def stored_cell(cells: MaskBlocks, batch: tl.tensor, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (
        batch * cells.batch_stride.to(tl.int32)
        + row * cells.row_stride.to(tl.int32)
        + key * cells.key_stride.to(tl.int32)
    )


@triton.jit
def plane(cells: MaskBlocks, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    planes = cells.planes.to(tl.int32)
    return batch * planes + tl.minimum(head, planes - 1)


@triton.jit
def query_list(cells: MaskBlocks, sizes: Sizes, plane: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return cells.by_query + (plane * tl.cdiv(sizes.q_len, TILE) + cell) * (1 + tl.cdiv(sizes.k_len, TILE))


@triton.jit
def key_list(cells: MaskBlocks, sizes: Sizes, plane: tl.tensor, cell: tl.tensor) -> tl.tensor:
    return cells.by_key + (plane * tl.cdiv(sizes.k_len, TILE) + cell) * (1 + tl.cdiv(sizes.q_len, TILE))


@triton.jit
def spoiled_keys(cells: MaskBlocks, sizes: Sizes, batch: tl.tensor, kv_head: tl.tensor, cell: tl.tensor) -> tl.tensor:
    line = (batch * sizes.kv_heads + kv_head) * tl.cdiv(sizes.k_len, TILE) + cell
    return cells.spoiled + line.to(tl.int64) * TILE


@triton.jit
def _glance(mask: Scores, corner: tl.tensor) -> tl.tensor:
    """The state of a whole cell with aligned rows, read four elements at a time."""
    lines = (corner + tl.arange(0, TILE)[:, None] * mask.row_stride) // 16 * 4
    words = tl.load(mask.data.to(tl.pointer_type(tl.int32)) + lines + tl.arange(0, TILE // 4)[None, :])
    uniform = tl.sum(tl.where(words == 0, 1, tl.where(words == 0x01010101, -1, 0)))
    return tl.where(uniform == words.numel, _EMPTY, tl.where(-uniform == words.numel, _FULL, _PARTIAL))


@triton.jit
def _strip(mask: Scores, corner: tl.tensor, height: tl.tensor, width: tl.tensor, strip: tl.tensor) -> tl.tensor:
    """32 rows of a cell. All of it would take the registers that let several programs share a processor."""
    row, key = strip * 32 + tl.arange(0, 32)[:, None], tl.arange(0, TILE)[None, :]
    at = memory.aligned(corner + row * mask.row_stride, mask.ALIGN) + (
        key if mask.CONTIGUOUS else key * mask.key_stride
    )
    return tl.load(mask.data + at, (row < height) & (key < memory.aligned(width, mask.ALIGN)), 0) != 0


@triton.jit
def _classify(
    mask: Scores,
    states: tl.tensor,
    live: tl.tensor,
    bits: tl.tensor,
    sizes: Sizes,
    q_cells: tl.tensor,
    k_cells: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    cell, index = tl.program_id(0), tl.arange(0, TILE)
    batch, row, key = cell // k_cells // q_cells, cell // k_cells % q_cells * TILE, cell % k_cells * TILE
    corner = batch * mask.batch_stride + row * mask.row_stride + key * mask.key_stride
    height = tl.minimum(sizes.q_len.to(tl.int32) - row, TILE) if mask.ROWS > 0 else cell * 0 + TILE
    width = tl.minimum(sizes.k_len.to(tl.int32) - key, TILE) if mask.KEYS > 0 else cell * 0 + TILE
    if WORDS and height * width == TILE * TILE:
        state = _glance(mask, corner)
    else:
        counts = tl.zeros([32], tl.int32)
        for strip in range(TILE // 32):
            counts += tl.sum(_strip(mask, corner, height, width, strip).to(tl.int32), 1)
        count = tl.sum(counts)
        state = tl.where(count == 0, _EMPTY, tl.where(count == height * width, _FULL, _PARTIAL))
    seen = tl.where(state == _FULL, 1, index * 0)
    if state == _PARTIAL:
        words, line = bits + cell.to(tl.int64) * (8 * TILE), tl.arange(0, 32)[:, None]
        for part in range(TILE // 32):
            visible = _strip(mask, corner, height, width, part)
            by_query = tl.sum(tl.where(visible, 1 << (index[None, :] % 32), 0).reshape(32, 4, 32), 2)
            by_key = tl.sum(tl.where(visible, 1 << line, 0), 0)
            tl.store(words + 4 * (32 * part + line) + tl.arange(0, 4)[None, :], by_query)
            tl.store(words + 4 * (TILE + index) + part, by_key)
            seen |= by_key
            if part == 1:
                state = tl.where(tl.max(((seen != 0) & (index >= TILE // 2)).to(tl.int32), 0) == 0, _LOWER, state)
    tl.store(states + cell, state)
    tl.store(live + (batch * k_cells + cell % k_cells).to(tl.int64) * TILE + index, 1, seen != 0)


@triton.jit
def _append(entries: tl.tensor, listed: tl.tensor, chosen: tl.tensor, entry: tl.tensor) -> tl.tuple:
    """The new length, and each one's place."""
    place = listed + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(entries + 1 + place, entry, chosen)
    return listed + tl.sum(chosen.to(tl.int32), 0), place


@triton.jit
def _list_by_query(states: Scores, cells: MaskBlocks, sizes: Sizes, plane: tl.tensor, cell: tl.tensor) -> None:
    """Also leaves every cell's entry, or -1, at its own index in `by_key`."""
    shift, k_cells = scheduler.diagonal(sizes.q_len, sizes.k_len, sizes), tl.cdiv(sizes.k_len, TILE)
    low, count = scheduler.key_blocks(cell * TILE, TILE, sizes.q_len, sizes.k_len, shift, sizes, TILE)
    row = states.data + plane // cells.planes * states.batch_stride + plane % cells.planes * states.head_stride
    row += cell // max(states.ROWS // TILE, 1) * states.row_stride
    entries, listed = query_list(cells, sizes, plane, cell), cell * 0
    for first in range(0, k_cells, _RUN):
        key = first + tl.arange(0, _RUN)
        in_band = (key >= low) & (key < low + count)
        state = tl.load(row + key // max(states.KEYS // TILE, 1) * states.key_stride, in_band, 0).to(tl.int8)
        partial = tl.where(state >= _PARTIAL, IS_PARTIAL, 0) + tl.where(state == _LOWER, IS_LOWER, 0)
        listed, rank = _append(entries, listed, state != _EMPTY, key + partial)
        entry = tl.where(state != _EMPTY, cell + (rank << RANK) + partial, -1)
        tl.store(key_list(cells, sizes, plane, key) + 1 + cell, entry, key < k_cells)
    tl.store(entries, listed)


@triton.jit
def _list_by_key(cells: MaskBlocks, sizes: Sizes) -> None:
    sizes = scheduler.as_int32(sizes)
    q_cells, k_cells = tl.cdiv(sizes.q_len, TILE), tl.cdiv(sizes.k_len, TILE)
    plane, listed = tl.program_id(0) // k_cells, q_cells * 0
    entries = key_list(cells, sizes, plane, tl.program_id(0) % k_cells)
    for first in range(0, q_cells, _RUN):
        row = first + tl.arange(0, _RUN)
        entry = tl.load(entries + 1 + row, row < q_cells, -1)
        senders = tl.load(query_list(cells, sizes, plane, row), row < q_cells, 0)
        last = tl.where(entry >> RANK & INDEX == senders - 1, IS_LAST, 0)
        listed = _append(entries, listed, entry >= 0, entry + last)[0]
    tl.store(entries, listed)


@triton.jit
def _find_spoiled(k: Rows, v: Rows, live: Scores, cells: MaskBlocks, sizes: Sizes, line: tl.tensor) -> None:
    k_cells, index = tl.cdiv(sizes.k_len, TILE), tl.arange(0, TILE)
    batch, head, cell = line // k_cells // sizes.kv_heads, line // k_cells % sizes.kv_heads, line % k_cells
    seen = tl.load(live.data + batch * live.batch_stride + cell * live.row_stride + index)
    hidden = (seen == 0) & (index < sizes.k_len - cell * TILE)
    spoiled = tl.zeros([TILE], tl.int8)
    if (tl.max(seen, 0) != 0) & (tl.max(hidden.to(tl.int32), 0) != 0):
        tokens = memory.Tokens(batch, cell * TILE, index, hidden)
        keys, values = memory.load(k, tokens, head, True), memory.load(v, tokens, head, True)
        energy = memory.row_dots(keys, keys) + memory.row_dots(values, values)
        spoiled = tl.where(energy < _HARMLESS * _HARMLESS, 0, 1).to(tl.int8)
    tl.store(spoiled_keys(cells, sizes, batch, head, cell) + index, spoiled)


@triton.jit
def _summarize(k: Rows, v: Rows, states: Scores, live: Scores, cells: MaskBlocks, sizes: Sizes) -> None:
    """Two jobs in one launch."""
    sizes, program = scheduler.as_int32(sizes), tl.program_id(0)
    q_cells = tl.cdiv(sizes.q_len, TILE)
    lists = sizes.sequences * cells.planes.to(tl.int32) * q_cells
    if program < lists:
        _list_by_query(states, cells, sizes, program // q_cells, program % q_cells)
    elif live is not None:
        _find_spoiled(k, v, live, cells, sizes, program - lists)
