"""Turns a slab's logits into weights, and finishes its rows' statistics.

It is a pass of its own because Triton 3.6 overwrites a pipelined wgmma's register operand while that is being read, so
the matmul that follows must find the weights in memory.
"""

import triton
import triton.language as tl

from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, Sizes
from anyattn.kernels.hopper.materialized import operands, slabs
from anyattn.kernels.hopper.materialized.slabs import Item, Slab, Walk
from anyattn.kernels.portable import memory, query_tiles, scores
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Scalars, Stats
from anyattn.kernels.portable.scores import LOG2E, LOWEST

PROGRAMS = tl.constexpr(16)  # to an item
_ROWS = tl.constexpr(TILE.value // PROGRAMS.value)
_SUMMARIES, _BLOCKS = tl.constexpr(64), tl.constexpr(4)  # that are read at a time


@triton.jit
def _entries(item: Item, blocks: Walk, lists: BlockLists, slab: Slab, step: tl.tensor) -> tl.tensor:
    """Steps past the end repeat the last."""
    key = slabs.token_at(blocks, lists, tl.minimum(step, blocks.count - 1))
    return slabs.entry_of(slab, item.index, key).to(tl.int64)


@triton.jit
def write_weights(
    logits: tl.tensor,
    summaries: tl.tensor,
    weights: tl.tensor,
    row_scales: tl.tensor,
    lse: Stats,
    gains: Stats,
    sinks: tl.tensor,
    table: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """A row's largest weight is 1, and `row_scales` gets what its output is to be multiplied by."""
    sizes, slab = scheduler.as_int32(sizes), slabs.as_int32(slab)
    item = slabs.item_at(table, sizes, slab, tl.program_id(0) // PROGRAMS)
    row, head = tl.program_id(0) % PROGRAMS * _ROWS + tl.arange(0, _ROWS), item.tile.head
    blocks, factor = slabs.over_keys(item.tile, lists, sizes), scores.logit_factor(scalars, features, config)
    slope, row_max, row_sum = factor * LOG2E, tl.full([_ROWS], LOWEST, tl.float32), tl.zeros([_ROWS], tl.float32)
    for first in range(0, blocks.count, _SUMMARIES):
        step = first + tl.arange(0, _SUMMARIES)[:, None]
        summary = summaries + _entries(item, blocks, lists, slab, step) * (2 * TILE) + row[None, :]
        maxima, sums = tl.load(summary), tl.load(summary + TILE, step < blocks.count, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima, 0))
        row_sum *= tl.exp2((row_max - new_max) * slope)
        row_max, row_sum = new_max, row_sum + tl.sum(sums * tl.exp2((maxima - new_max[None, :]) * slope), 0)

    within = (row[:, None] * TILE + tl.arange(0, TILE)[None, :])[None, :, :]
    for first in range(0, blocks.count, _BLOCKS):
        steps = first + tl.arange(0, _BLOCKS)[:, None, None]
        place, exists = _entries(item, blocks, lists, slab, steps) * (TILE * TILE) + within, steps < blocks.count
        tl.store(weights + place, tl.exp2((tl.load(logits + place) - row_max[None, :, None]) * slope), exists)

    scale, row_lse, gain = query_tiles.finish_softmax(row_max, row_sum, factor, sinks, head, features)
    readers = operands.own_queries(item.tile, row)
    tl.store(row_scales + item.index * TILE + row, scale)
    tl.store(memory.stats_at(lse, readers, head), row_lse, readers.exists)
    if gains is not None:
        tl.store(memory.stats_at(gains, readers, head), gain, readers.exists)
