"""The kernels that fill a slab's blocks: logits in the forward, and weights and their gradient in the backward.

A few programs share each item's keys.
"""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import preprocess, scheduler
from anyattn.kernels.hopper.arguments import RUN, TILE, Sizes
from anyattn.kernels.hopper.materialized import operands, slabs
from anyattn.kernels.hopper.materialized.operands import DEPTH
from anyattn.kernels.hopper.materialized.slabs import Item, Slab
from anyattn.kernels.portable import key_tiles, memory, scores
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Scalars, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E, LOWEST, Pairs


@triton.jit
def _products(a: tl.tensor, b: tl.tensor, SIZE: tl.constexpr, item: Item, key: tl.tensor) -> tl.tensor:
    total = tl.zeros([TILE, TILE], tl.float32)
    for column in range(0, SIZE, DEPTH):
        left = operands.load_queries(a, item.tile, item.tile.first, item.tile.head, column)
        total = tl.dot(left, operands.load_keys(b, item.tile, key, item.kv_head, column).T, total)
    return total


@triton.jit
def _pairs(tile: Work, key: tl.tensor, config: Config) -> Pairs:
    return key_tiles.pairs(Work(*tile[:5], key, tile.head), tile.head, tile.first, config, False)


@triton.jit
def write_logits(
    q: tl.tensor,
    k: tl.tensor,
    logits: tl.tensor,
    summaries: tl.tensor,
    table: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    sharers: tl.tensor,
    scalars: Scalars,
    features: Features,
    config: Config,
    SIZE: tl.constexpr,
) -> None:
    """A block's summary is each row's maximum, and then its sum of weights. Dropped pairs count, but are not kept."""
    sizes, slab = scheduler.as_int32(sizes), slabs.as_int32(slab)
    item = slabs.item_at(table, sizes, slab, tl.program_id(0) // sharers)
    blocks, factor = slabs.over_keys(item.tile, lists, sizes), scores.logit_factor(scalars, features, config)
    # A flat loop loads the next block during this one's softmax, but leaves no shared memory for a mask or a bias.
    for step in tl.range(tl.program_id(0) % sharers, blocks.count, sharers, flatten=lists is None):
        key = slabs.token_at(blocks, lists, step)
        at, entry = _pairs(item.tile, key, config), slabs.entry_of(slab, item.index, key)
        x = scores.logits(_products(q, k, SIZE, item, key), at, scalars, features, config, True, False)[0]
        x = scores.hide(x, -INFINITY, True, at, scalars, features, config, False)
        row_max = tl.maximum(tl.max(x, 1), LOWEST)
        summary = summaries + entry.to(tl.int64) * (2 * TILE) + tl.arange(0, TILE)
        tl.store(summary, row_max)
        tl.store(summary + TILE, tl.sum(tl.exp2((x - row_max[:, None]) * (factor * LOG2E)), 1))
        if features.dropout is not None:
            x = tl.where(scores.is_kept(at, features.dropout), x, -INFINITY)
        operands.store_scores(logits, entry, x)


@triton.jit
def write_score_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad_out: tl.tensor,
    weights: tl.tensor,
    grad_scores: tl.tensor,
    statistics: tl.tensor,
    gains: Stats,
    table: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    sharers: tl.tensor,
    scalars: Scalars,
    features: Features,
    config: Config,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """`statistics` are `preprocess`'s, made without dropout. `weights` gets those after dropout."""
    sizes, slab = scheduler.as_int32(sizes), slabs.as_int32(slab)
    item = slabs.item_at(table, sizes, slab, tl.program_id(0) // sharers)
    tile, gain = item.tile, 0.0
    blocks, readers = slabs.over_keys(tile, lists, sizes), operands.own_queries(tile, tl.arange(0, TILE))
    run = scheduler.first_run(table, sizes, tile.sequence, tile.q_start, tile.head)
    numbers = preprocess.pointers(statistics, run, tile.first + readers.offset, None)
    exists = readers.exists & (blocks.count > 0)
    row_lse = tl.load(numbers + preprocess.LSE * RUN, exists, INFINITY)
    delta = tl.load(numbers + preprocess.DELTA * RUN, exists, 0.0)
    if gains is not None:
        gain = tl.load(memory.stats_at(gains, readers, tile.head), scores.is_soft_masked(row_lse), 0.0)[:, None]
    for step in range(tl.program_id(0) % sharers, blocks.count, sharers):
        key = slabs.token_at(blocks, lists, step)
        products, grad_weights = _products(q, k, SIZE, item, key), _products(grad_out, v, VALUE_SIZE, item, key)
        at, entry = _pairs(tile, key, config), slabs.entry_of(slab, item.index, key)
        every, kept, grad_weights, slope = scores.recompute(
            products, grad_weights, row_lse[:, None], gain, True, at, scalars, features, config, True, False
        )
        operands.store_scores(weights, entry, kept * scores.kept_scale(features))
        operands.store_scores(grad_scores, entry, every * slope * (grad_weights - delta[:, None]))
