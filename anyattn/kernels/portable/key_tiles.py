"""The backward kernels that own a tile of keys and walk its queries, over all the heads of its group.

Each step recomputes a block of weights from the saved LSE and adds to the keys' and values' gradients on chip, so every
result has one writer and no sum is atomic. With `partial_k` and `partial_v`, the grid's second axis may split the walk.
"""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Rows, Scalars, Scratch, Stats
from anyattn.kernels.portable.scores import INFINITY, Pairs
from anyattn.kernels.portable.walk import ALL, UNMASKED


@triton.jit
def _key_tile(table: tl.tensor, scalars: Scalars, config: Config) -> Work:
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    count, work_id = tl.cdiv(k_len, config.BLOCK_N), tl.program_id(0)
    return work(
        table, q_len, k_len, count, work_id, config.HEADS // config.GROUP, config.BLOCK_N, False, config.HEADS_FIRST
    )


@triton.jit
def pairs(tile: Work, head: tl.tensor, row: tl.tensor, config: Config, KEY_ROWS: tl.constexpr) -> Pairs:
    """A tile of keys with the queries from `row`."""
    if KEY_ROWS:
        rows, keys = tl.arange(0, config.BLOCK_M)[None, :], tl.arange(0, config.BLOCK_N)[:, None]
    else:
        rows, keys = tl.arange(0, config.BLOCK_M)[:, None], tl.arange(0, config.BLOCK_N)[None, :]
    shift = walk.diagonal_shift(tile, config)
    return Pairs(
        tile.sequence, head, tile.q_start, tile.q_len, row, rows, tile.k_start, tile.k_len, tile.first, keys, shift
    )


@triton.jit
def key_gradients(
    q: Rows,
    k: Rows,
    v: Rows,
    grad_out: Rows,
    q_descriptor: tl.tensor,
    grad_descriptor: tl.tensor,
    grad_k: Rows,
    grad_v: Rows,
    partial_k: Rows,
    partial_v: Rows,
    split_size: tl.int64,
    row_stats: Scratch,
    table: tl.tensor,
    lists: BlockLists,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """Either gradient may be None. The last queries go first, so that neighbouring tiles meet in L2."""
    tile = _key_tile(table, scalars, config)
    if tile.k_len == 0:
        return
    tokens = memory.locate(
        features, tile.sequence, tile.k_start, tile.k_len, tile.first, tl.arange(0, config.BLOCK_N), True
    )
    seen = walk.live_only(tokens, tile.head, features)
    keys, values = memory.load(k, seen, tile.head, True), memory.load(v, seen, tile.head, True)
    total_k, total_v = memory.zeros(k, config.BLOCK_N), memory.zeros(v, config.BLOCK_N)
    q_end = tile.q_start + tile.q_len
    # Heads that share a list share a loop.
    for lead in range(config.GROUP // config.PACK_GQA):
        first_head = tile.head * config.GROUP + lead
        blocks = walk.over_queries(tile, first_head, lists, scalars, features, config)
        for loop in tl.static_range(UNMASKED if config.TWO_LOOPS else ALL, ALL if config.TWO_LOOPS else ALL + 1):
            count = walk.steps(blocks, loop)
            first, end = 0, count * config.PACK_GQA
            if partial_k is not None:
                first, end = walk.split(end)
            for step in range(first, end):
                row, masked = walk.visit(blocks, count - 1 - step // config.PACK_GQA, config.BLOCK_M, config, loop)
                head, offset = first_head + step % config.PACK_GQA, tl.arange(0, config.BLOCK_M)
                readers = memory.locate(features, tile.sequence, tile.q_start, tile.q_len, row, offset, False)
                queries = memory.stream(q, q_descriptor, readers, head, q_end, loop != UNMASKED or lists is not None)
                upstream = memory.stream(
                    grad_out, grad_descriptor, readers, head, q_end, loop != UNMASKED or lists is not None
                )
                row_lse, delta, gain = scratch.read(row_stats, tile, row, head, config)
                weights, kept, grad_weights, slope = scores.recompute(
                    memory.matmul_nt(keys, queries, config.PRECISION, True),
                    memory.matmul_nt(values, upstream, config.PRECISION, True),
                    row_lse[None, :],
                    gain[None, :],
                    masked if config.BRANCH else loop != UNMASKED,
                    pairs(tile, head, row, config, True),
                    scalars,
                    features,
                    config,
                    loop != UNMASKED or config.LEARNED_BIAS,
                    True,
                )
                if grad_v is not None:
                    total_v = memory.add_matmul(total_v, kept, upstream, config.PRECISION)
                if grad_k is not None:
                    grad_scores = weights * slope * (grad_weights - delta[None, :])
                    total_k = memory.add_matmul(total_k, grad_scores, queries, config.PRECISION)
    if grad_k is not None:
        memory.store_split(grad_k, partial_k, split_size, total_k, scalars.scale, tokens, tile.head)
    if grad_v is not None:
        memory.store_split(grad_v, partial_v, split_size, total_v, scores.kept_scale(features), tokens, tile.head)


@triton.jit
def all_gradients(
    q: Rows,
    k: Rows,
    v: Rows,
    grad_out: Rows,
    q_descriptor: tl.tensor,
    grad_descriptor: tl.tensor,
    out: Rows,
    grad_q: Rows,
    grad_k: Rows,
    grad_v: Rows,
    partial_k: Rows,
    partial_v: Rows,
    split_size: tl.int64,
    lse: Stats,
    table: tl.tensor,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """The whole backward of a sequence whose keys fit one tile.

    If these are all the keys that the LSE covers, `out` is None: it is not needed, and so not read.
    """
    tile = _key_tile(table, scalars, config)
    if tile.k_len == 0:
        return
    tokens = memory.locate(
        features, tile.sequence, tile.k_start, tile.k_len, tile.first, tl.arange(0, config.BLOCK_N), True
    )
    keys, values = memory.load(k, tokens, tile.head, True), memory.load(v, tokens, tile.head, True)
    total_k, total_v = memory.zeros(k, config.BLOCK_N), memory.zeros(v, config.BLOCK_N)
    KEY_ROWS: tl.constexpr = config.BLOCK_M < 64  # Hopper's products need 64 rows
    KEY_AXIS: tl.constexpr = 0 if KEY_ROWS else 1
    first, end = 0, tl.cdiv(tile.q_len, config.BLOCK_M) * config.GROUP
    if partial_k is not None:
        first, end = walk.split(end)
    for step in range(first, end):
        row, head = step // config.GROUP * config.BLOCK_M, tile.head * config.GROUP + step % config.GROUP
        readers = memory.locate(
            features, tile.sequence, tile.q_start, tile.q_len, row, tl.arange(0, config.BLOCK_M), False
        )
        queries = memory.stream(q, q_descriptor, readers, head, tile.q_start + tile.q_len, True)
        upstream = memory.stream(grad_out, grad_descriptor, readers, head, tile.q_start + tile.q_len, True)
        # A row past the end reads the last one's LSE, which saves a mask, and is then given no weight.
        nearest = memory.Tokens(
            readers.batch, readers.start, tl.minimum(readers.offset, tile.q_len - 1 - row), readers.exists
        )
        row_lse = scores.weightless_if_empty(tl.load(memory.stats_at(lse, nearest, head)))
        row_lse = tl.where(readers.exists, row_lse, INFINITY)
        if KEY_ROWS:
            products = memory.matmul_nt(keys, queries, config.PRECISION, True)
            grad_weights = memory.matmul_nt(values, upstream, config.PRECISION, True)
        else:
            products = memory.matmul_nt(queries, keys, config.PRECISION)
            grad_weights = memory.matmul_nt(upstream, values, config.PRECISION)
        at = pairs(tile, head, row, config, KEY_ROWS)
        weights, kept, grad_weights, slope = scores.recompute(
            products,
            grad_weights,
            tl.expand_dims(row_lse, KEY_AXIS),
            0.0,
            True,
            at,
            scalars,
            features,
            config,
            True,
            False,
        )
        if out is None:
            delta = tl.sum(weights * grad_weights, KEY_AXIS)
        else:
            delta = memory.row_dots(memory.load(out, readers, head, True), upstream)
        grad_scores = (weights * slope * (grad_weights - tl.expand_dims(delta, KEY_AXIS))).to(keys[0].dtype)
        kept = kept.to(keys[0].dtype)
        total_v = memory.add_matmul(total_v, kept if KEY_ROWS else kept.T, upstream, config.PRECISION)
        total_k = memory.add_matmul(total_k, grad_scores if KEY_ROWS else grad_scores.T, queries, config.PRECISION)
        if KEY_ROWS:
            total_q = memory.matmul_tn(grad_scores, keys)
        else:
            total_q = memory.add_matmul(memory.zeros(k, config.BLOCK_M), grad_scores, keys, config.PRECISION)
        memory.store(grad_q, total_q, scalars.scale, readers, head, 0)
    memory.store_split(grad_k, partial_k, split_size, total_k, scalars.scale, tokens, tile.head)
    memory.store_split(grad_v, partial_v, split_size, total_v, scores.kept_scale(features), tokens, tile.head)
