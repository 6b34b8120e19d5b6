"""Finds, on the device, the cells of the score matrix that a mask leaves empty or full, and lists the others."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable import scores, walk
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Scalars, Scores
from anyattn.kernels.portable.scores import INFINITY, Pairs

# A FAINT cell has only biases such as `finfo.min`. They count only in a row that has nothing better, so the cell is
# empty if another, FULL or COVERING, gives each of its queries an ordinary key.
EMPTY, FAINT, PARTIAL, COVERING, FULL = (tl.constexpr(state) for state in range(5))
_FAINT_BIAS, _ORDINARY_BIAS = tl.constexpr(-1e30), tl.constexpr(-1e20)
_FINE_RUN, _RUN = 4, 128  # cells to a program that reads elements, and to one that does not


class Scan(NamedTuple):
    states: Tensor  # int8 [B or 1, H or 1, query cells, key cells]
    key_lists: BlockLists
    live: Scores | None


def scans_bias(call: Call) -> bool:
    """A fixed bias may be a mask. A learned one is not worth looking at."""
    return call.bias is not None and not call.bias_grad


def scan(call: Call, scalars: Scalars, features: Features, config: Config) -> Scan:
    cell, device = config.MASK_BLOCK, call.q.device
    features = Features(features.mask, features.grid, features.bias if scans_bias(call) else None)
    given = [x for x in features[:3] if x is not None]
    batch = call.q.shape[0] if any(x.batch_stride for x in given) else 1
    heads = config.HEADS if any(x.HEADED for x in given) else 1
    rows, keys = cdiv(scalars.q_len, cell), cdiv(scalars.k_len, cell)
    states = torch.empty((batch, heads, rows, keys), dtype=torch.int8, device=device)
    live = None
    if given == [features.grid] and given[0].ROWS % cell == 0 and given[0].KEYS % cell == 0:
        kernel, run = _classify_blocks, _RUN
    else:
        kernel, run = _classify_elements, _FINE_RUN
        if features.mask is not None or features.grid is not None:
            # Padded, so that the kernels read whole blocks of it.
            seen = states.new_zeros((batch, max(1, heads // config.GROUP), (keys + 1) * cell))
            strides = seen.stride(0) if batch > 1 else 0, seen.stride(1) if heads > 1 else 0
            live = Scores(seen, *strides, 0, 1, 0, 1, batch > 1, heads > 1, True, 16)
    grid = (batch * heads * rows * cdiv(keys, run),)
    by_row = config.LEFT or config.RIGHT or any(x.ROWS for x in given)
    config = config._replace(BLOCK_M=cell if by_row else 1, BLOCK_N=run, PACK_GQA=1, HEADS_FIRST=0)
    given_to_kernel = states, scalars._replace(softcap=None), features._replace(live=live), heads
    launch(kernel, device, grid, *given_to_kernel, config=config, num_warps=max(1, config.BLOCK_M * cell // 2048))
    return Scan(states, _lists(states, by_query=True), live)


def query_lists(found: Scan) -> BlockLists:
    return _lists(found.states.mT, by_query=False)


def _lists(states: Tensor, by_query: bool) -> BlockLists:
    batch, heads, cells, others = states.shape
    lists = states.new_empty((batch, heads, cells, others + 2), dtype=torch.int32)
    grid = (batch * heads * cells,)
    launch(_list_cells, states.device, grid, states, lists, cells, others, BY_QUERY=by_query, num_warps=1)
    return BlockLists(lists, lists.stride(0) if batch > 1 else 0, lists.stride(1) if heads > 1 else 0, others + 2)


@triton.jit
def _run_of_cells(states: tl.tensor, scalars: Scalars, heads: tl.tensor, config: Config) -> tl.tuple:
    """A program's query cell, its first key cell, the number of key cells, and the row of `states`."""
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    rows, keys = tl.cdiv(q_len, config.MASK_BLOCK), tl.cdiv(k_len, config.MASK_BLOCK)
    line, run = tl.program_id(0) // tl.cdiv(keys, config.BLOCK_N), tl.program_id(0) % tl.cdiv(keys, config.BLOCK_N)
    plane, zero = line // rows, line * 0
    cell = Work(zero, q_len, zero, k_len, plane // heads, zero, zero, line % rows * config.MASK_BLOCK, plane % heads)
    return cell, run * config.BLOCK_N, keys, states + line.to(tl.int64) * keys


@triton.jit
def _pairs(cell: Work, rows: tl.tensor, key: tl.tensor, keys: tl.tensor, config: Config) -> Pairs:
    shift, zero = walk.diagonal_shift(cell, config), cell.q_start
    return Pairs(cell.sequence, cell.head, zero, cell.q_len, cell.first, rows, zero, cell.k_len, key, keys, shift)


@triton.jit
def _classify_blocks(states: tl.tensor, scalars: Scalars, features: Features, heads: tl.tensor, config: Config) -> None:
    """For a grid whose blocks are whole cells."""
    cell, first, count, row = _run_of_cells(states, scalars, heads, config)
    index = first + tl.arange(0, config.BLOCK_N)[None, :]
    key = index * config.MASK_BLOCK
    some = scores.element(features.grid, _pairs(cell, tl.zeros([1, 1], tl.int32), first * 0, key, config)) != 0
    every = key + config.MASK_BLOCK <= cell.k_len
    top = cell.first + walk.diagonal_shift(cell, config)
    if config.RIGHT:
        some &= key <= top + config.MASK_BLOCK - 1 + scalars.right
        every &= key + config.MASK_BLOCK - 1 <= top + scalars.right
    if config.LEFT:
        some &= key + config.MASK_BLOCK - 1 >= top - scalars.left
        every &= key >= top + config.MASK_BLOCK - 1 - scalars.left
    tl.store(row + index, tl.where(some, tl.where(every, FULL, PARTIAL), EMPTY), index < count)


@triton.jit
def _classify_elements(
    states: tl.tensor, scalars: Scalars, features: Features, heads: tl.tensor, config: Config
) -> None:
    """Also marks the live keys. `config.BLOCK_M` is 1 when every query has the same keys."""
    cell, first, count, row = _run_of_cells(states, scalars, heads, config)
    rows, keys = tl.arange(0, config.BLOCK_M)[:, None], tl.arange(0, config.MASK_BLOCK)[None, :]
    inside = rows < cell.q_len - cell.first
    for index in range(first, tl.minimum(first + config.BLOCK_N, count)):
        at = _pairs(cell, rows, index * config.MASK_BLOCK, keys, config)
        visible = scores.is_visible(at, scalars, features, config, False) & inside
        readers = tl.sum(visible.to(tl.int32), 0)[None, :]
        if features.live is not None:
            live = features.live
            seen = live.data + cell.sequence * live.batch_stride + cell.head // config.GROUP * live.head_stride
            tl.store(seen + at.key + keys, 1, readers != 0)
        pairs = tl.sum(readers)
        full = pairs == tl.minimum(cell.q_len - cell.first, config.BLOCK_M) * config.MASK_BLOCK
        if features.bias is None:
            state = tl.where(full, FULL, tl.where(pairs > 0, PARTIAL, EMPTY))
        else:
            bias = scores.element(features.bias, at).to(tl.float32)
            bias = tl.where(visible, tl.where(bias == bias, bias, 1.0), -INFINITY)
            best = tl.max(bias, 1)[:, None]
            top, covering = tl.max(best), tl.min(tl.where(inside, best, 0.0)) > _ORDINARY_BIAS
            state = tl.where(top > _FAINT_BIAS, tl.where(covering, COVERING, PARTIAL), FAINT)
            state = tl.where(top == -INFINITY, EMPTY, state)
            state = tl.where(full & (top == 0) & (tl.min(tl.where(inside, bias, 0.0)) == 0), FULL, state)
        tl.store(row + index, state)


@triton.jit
def _list_cells(
    states: tl.tensor, lists: tl.tensor, cells: tl.tensor, others: tl.tensor, BY_QUERY: tl.constexpr
) -> None:
    """The pass by query runs first, and settles the faint cells."""
    line = tl.program_id(0).to(tl.int64)
    row, run = lists + line * (others + 2), tl.arange(0, 128)
    if BY_QUERY:
        states, step = states + line * others, 1
    else:
        states, step = states + line // cells * cells * others + line % cells, cells.to(tl.int64)
    full, best = others * 0, others * 0
    for first in range(0, others, 128):
        state = tl.load(states + (first + run) * step, first + run < others, EMPTY).to(tl.int32)
        chosen = (state == FULL).to(tl.int32)
        tl.store(row + 1 + full + tl.cumsum(chosen, 0), first + run, chosen != 0)
        full, best = full + tl.sum(chosen, 0), tl.maximum(best, tl.max(state, 0))
    listed = full
    for first in range(0, others, 128):
        state = tl.load(states + (first + run) * step, first + run < others, EMPTY).to(tl.int32)
        if BY_QUERY:
            settled = (state == FAINT) & (best >= COVERING)
            tl.store(states + first + run, EMPTY, settled)
            state = tl.where(settled, EMPTY, state)
        chosen = ((state != EMPTY) & (state != FULL)).to(tl.int32)
        tl.store(row + 1 + listed + tl.cumsum(chosen, 0), first + run, chosen != 0)
        listed += tl.sum(chosen, 0)
    tl.store(row, full)
    tl.store(row + 1, listed - full)
