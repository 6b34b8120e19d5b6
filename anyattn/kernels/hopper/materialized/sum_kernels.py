"""The kernels that multiply a slab's blocks: by the values in the forward, and for each gradient in the backward.

A program makes `WIDTH` columns of a tile's result. Every result has one writer, and its terms a fixed order.
"""

import triton
import triton.language as tl

from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, Sizes
from anyattn.kernels.hopper.materialized import operands, slabs
from anyattn.kernels.hopper.materialized.operands import DEPTH
from anyattn.kernels.hopper.materialized.slabs import Item, Slab
from anyattn.kernels.portable import memory
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Rows, Scalars

_STEPS = tl.constexpr(TILE.value // DEPTH.value)  # in a block


@triton.jit
def _over_keys(
    entries: tl.tensor,
    x: tl.tensor,
    item: Item,
    column: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`entries @ x`."""
    blocks, total = slabs.over_keys(item.tile, lists, sizes), tl.zeros([TILE, WIDTH], tl.float32)
    for step in range(blocks.count * _STEPS):
        key, skipped = slabs.token_at(blocks, lists, step // _STEPS), tl.cast(step, tl.int32) % _STEPS * DEPTH
        left = operands.load_scores(entries, slabs.entry_of(slab, item.index, key), 0, skipped)
        total = tl.dot(left, operands.load_keys(x, item.tile, key + skipped, item.kv_head, column), total)
    return total


@triton.jit
def sum_values(
    v: tl.tensor,
    weights: tl.tensor,
    row_scales: tl.tensor,
    out: Rows,
    table: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    scalars: Scalars,
    features: Features,
    config: Config,
    WIDTH: tl.constexpr,
) -> None:
    sizes, slab = scheduler.as_int32(sizes), slabs.as_int32(slab)
    order, column = tl.program_id(0) // tl.cdiv(out.SIZE, WIDTH), tl.program_id(0) % tl.cdiv(out.SIZE, WIDTH) * WIDTH
    item = slabs.item_at(table, sizes, slab, order)
    total = _over_keys(weights, v, item, column, lists, sizes, slab, WIDTH)
    readers = operands.own_queries(item.tile, tl.arange(0, TILE))
    scale = tl.load(row_scales + item.index * TILE + readers.offset)
    operands.store(out, readers, item.tile.head, column, total * scale[:, None])


@triton.jit
def _over_queries(
    factors: tl.tuple,
    result: Rows,
    carried: Rows,
    order: tl.tensor,
    column: tl.tensor,
    table: tl.tensor,
    lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    config: Config,
    WIDTH: tl.constexpr,
) -> None:
    """`result = scale * entries.T @ x`. `carried` has the sum over a plane's earlier slabs, in float32.

    A packed call's tiles of keys are its tiles of queries.
    """
    scale, entries, x = factors
    plane, place = order % slab.planes, order // slab.planes
    tile = slabs.tile_in_plane(table, sizes, slab.first_plane + plane, place, sizes.k_len)
    length, low = tile.k_len, slab.first_tile  # the slab starts at this block of the sequence's queries
    if table is not None:
        length, low = tile.q_len, low - (place - tile.first // TILE)
    high, count, offset = low + slab.tiles, tl.cdiv(tile.q_len, TILE), tl.arange(0, TILE)
    if (high > 0) & (low < count):
        keys = memory.Tokens(tile.sequence, tile.k_start + tile.first, offset, offset < length - tile.first)
        total = tl.zeros([TILE, WIDTH], tl.float32)
        if low > 0:
            pointers, exists = operands.columns(carried, keys, 0, column, WIDTH)
            total = tl.load(pointers, exists, 0.0)
        # Heads that share a list share a loop.
        for lead in tl.range(config.GROUP // config.PACK_GQA):
            blocks = slabs.over_queries(tile, tile.head * config.GROUP + lead, lists, sizes, low, high)
            for step in range(blocks.count * (config.PACK_GQA * _STEPS)):
                row = slabs.token_at(blocks, lists, step // (config.PACK_GQA * _STEPS))
                member, skipped = lead + step // _STEPS % config.PACK_GQA, tl.cast(step, tl.int32) % _STEPS * DEPTH
                item = (plane * slab.tiles + row // TILE - low) * config.GROUP + member
                left = operands.load_scores(entries, slabs.entry_of(slab, item, tile.first), skipped, 0)
                right = operands.load_queries(x, tile, row + skipped, tile.head * config.GROUP + member, column)
                total = tl.dot(left.T, right, total)
        if high < count:
            operands.store(carried, keys, 0, column, total)
        else:
            operands.store(result, keys, tile.head, column, total * scale)


@triton.jit
def sum_gradients(
    q: tl.tensor,
    k: tl.tensor,
    grad_out: tl.tensor,
    grad_scores: tl.tensor,
    turned_grad_scores: tl.tensor,
    turned_weights: tl.tensor,
    grad_q: Rows,
    grad_k: Rows,
    grad_v: Rows,
    carried_k: Rows,
    carried_v: Rows,
    table: tl.tensor,
    lists: BlockLists,
    query_lists: BlockLists,
    sizes: Sizes,
    slab: Slab,
    query_programs: tl.tensor,
    skipped: tl.tensor,
    scalars: Scalars,
    features: Features,
    config: Config,
    WIDTH: tl.constexpr,
) -> None:
    """All three in one launch, since each alone may have too few tiles. The work ids start from `skipped`.

    A step of a `turned` operand is some of its queries, and not some of its keys.
    """
    sizes, slab = scheduler.as_int32(sizes), slabs.as_int32(slab)
    PARTS: tl.constexpr = (grad_k.SIZE + WIDTH - 1) // WIDTH
    BOTH: tl.constexpr = PARTS + (grad_v.SIZE + WIDTH - 1) // WIDTH
    work_id = (tl.program_id(0) + skipped) % tl.num_programs(0)
    if work_id < query_programs:
        item, column = slabs.item_at(table, sizes, slab, work_id // PARTS), work_id % PARTS * WIDTH
        total = _over_keys(grad_scores, k, item, column, lists, sizes, slab, WIDTH)
        readers = operands.own_queries(item.tile, tl.arange(0, TILE))
        operands.store(grad_q, readers, item.tile.head, column, total * scalars.scale)
    else:
        order, column = (work_id - query_programs) // BOTH, (work_id - query_programs) % BOTH * WIDTH
        if column < PARTS * WIDTH:
            of_keys = scalars.scale, turned_grad_scores, q
            _over_queries(of_keys, grad_k, carried_k, order, column, table, query_lists, sizes, slab, config, WIDTH)
        else:
            of_values, column = (1.0, turned_weights, grad_out), column - PARTS * WIDTH
            _over_queries(of_values, grad_v, carried_v, order, column, table, query_lists, sizes, slab, config, WIDTH)
