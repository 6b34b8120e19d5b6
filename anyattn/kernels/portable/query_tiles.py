"""The kernels that own a tile of queries and walk its keys: FlashAttention-2's forward, and the queries' gradient.

The forward is an online softmax: it keeps each row's running maximum and sum, and rescales the output so far when the
maximum grows. The gradient recomputes the weights from the saved LSE. With `PACK_GQA`, the query heads that share a
key head are rows of one tile, and so share its loads.
"""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Rows, Scalars, Scratch, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E, LOWEST
from anyattn.kernels.portable.walk import ALL, UNMASKED


@triton.jit
def _query_tile(table: tl.tensor, scalars: Scalars, config: Config) -> Work:
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    count = tl.cdiv(q_len * config.PACK_GQA, config.BLOCK_M)
    return work(
        table,
        q_len,
        k_len,
        count,
        tl.program_id(0),
        config.HEADS // config.PACK_GQA,
        config.BLOCK_M,
        True,
        config.HEADS_FIRST,
    )


@triton.jit
def finish_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, factor: tl.tensor, sinks: tl.tensor, head: tl.tensor, features: Features
) -> tl.tuple:
    """What the rows' outputs are multiplied by, their LSE, and what rounding took from that, in base 2.

    Of the splits along the grid's second axis, only the first has the sink.
    """
    row_max = tl.where(row_sum == 0, LOWEST, scores.rounded(tl.where(row_sum == 0, 0.0, row_max), factor))
    scale = scores.kept_scale(features)
    if sinks is not None:
        sink = tl.where(tl.program_id(1) == 0, tl.load(sinks + head).to(tl.float32), -INFINITY)
        with_sink = tl.maximum(row_max, sink)
        faded = scores.exp(row_max - with_sink)
        row_max, row_sum, scale = with_sink, row_sum * faded + scores.exp(sink - with_sink), scale * faded
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    row_lse = row_max + tl.log2(row_sum) * (1.0 / LOG2E)
    return scale / row_sum, tl.where(empty, -INFINITY, row_lse), (row_lse - row_max) * LOG2E - tl.log2(row_sum)


@triton.jit
def forward(
    q: Rows,
    k: Rows,
    v: Rows,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    out: Rows,
    lse: Stats,
    partial_out: Rows,
    split_size: tl.int64,
    sinks: tl.tensor,
    table: tl.tensor,
    lists: BlockLists,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """With `partial_out`, the grid's second axis may split the keys (split-KV); `lse` then has room for each split."""
    tile = _query_tile(table, scalars, config)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, config)
    queries = memory.load(q, walk.if_visiting(tokens, tile, lists, config), head, True)
    row_max, row_sum = tl.full([config.BLOCK_M], LOWEST, tl.float32), tl.zeros([config.BLOCK_M], tl.float32)
    factor = scores.logit_factor(scalars, features, config)
    total = memory.zeros(v, config.BLOCK_M)
    blocks = walk.over_keys(tile, lists, scalars, features, config)
    for loop in tl.static_range(UNMASKED if config.TWO_LOOPS else ALL, ALL if config.TWO_LOOPS else ALL + 1):
        first, end = 0, walk.steps(blocks, loop)
        if partial_out is not None:
            first, end = walk.split(end)
        for step in range(first, end):
            key, masked = walk.visit(blocks, step, config.BLOCK_N, config, loop)
            seen, at = walk.key_block(tile, key, offset, head, kv_head, features, config, loop)
            block = walk.load_keys(k, k_descriptor, seen, kv_head, tile, features, loop)
            products = memory.matmul_nt(queries, block, config.PRECISION)
            x, _ = scores.logits(
                products, at, scalars, features, config, loop != UNMASKED or config.LEARNED_BIAS, False
            )
            x = scores.hide(
                x, -INFINITY, masked if config.BRANCH else loop != UNMASKED, at, scalars, features, config, False
            )
            new_max = tl.maximum(row_max, tl.max(x, 1))
            weights = tl.exp2((x - new_max[:, None]) * (factor * LOG2E))
            rescale = tl.exp2((row_max - new_max) * (factor * LOG2E))
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
            if features.dropout is not None:
                weights = scores.dropped(weights, scores.is_kept(at, features.dropout), features.dropout)
            values = walk.load_keys(v, v_descriptor, seen, kv_head, tile, features, loop)
            total = memory.add_matmul(memory.scaled(total, rescale[:, None]), weights, values, config.PRECISION)
    scale, row_lse, _ = finish_softmax(row_max, row_sum, factor, sinks, head, features)
    memory.store_split(out, partial_out, split_size, total, scale[:, None], tokens, head)
    tl.store(memory.stats_at(lse, tokens, head) + tl.program_id(1) * split_size, row_lse, tokens.exists)


@triton.jit
def query_gradient(
    q: Rows,
    k: Rows,
    v: Rows,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    out: Rows,
    grad_out: Rows,
    grad_q: Rows,
    lse: Stats,
    grad_lse: Stats,
    sinks: tl.tensor,
    grad_sinks: Stats,
    row_stats: Scratch,
    table: tl.tensor,
    lists: BlockLists,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """Also fills `row_stats` for the kernels that follow, and `grad_sinks` with each query's part of that gradient."""
    tile = _query_tile(table, scalars, config)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, config)
    needed = walk.if_visiting(tokens, tile, lists, config)
    queries, upstream = memory.load(q, needed, head, True), memory.load(grad_out, needed, head, True)
    row_lse = scores.weightless_if_empty(tl.load(memory.stats_at(lse, tokens, head), tokens.exists, -INFINITY))
    delta = memory.row_dots(memory.load(out, needed, head, True), upstream)
    delta = tl.where(tile.k_len > 0, delta, 0.0)  # a token outside every sequence may hold NaN
    if grad_lse is not None:
        delta -= tl.load(memory.stats_at(grad_lse, tokens, head), tokens.exists, 0.0)
    if sinks is not None:
        sink_weight = scores.exp(tl.load(sinks + head).to(tl.float32) - row_lse)
        if features.bias is None:
            tl.store(memory.stats_at(grad_sinks, tokens, head), -sink_weight * delta, tokens.exists)
    total, row_sum = memory.zeros(q, config.BLOCK_M), tl.zeros([config.BLOCK_M], tl.float32)
    blocks = walk.over_keys(tile, lists, scalars, features, config)
    for loop in tl.static_range(UNMASKED if config.TWO_LOOPS else ALL, ALL if config.TWO_LOOPS else ALL + 1):
        for step in range(walk.steps(blocks, loop)):
            key, masked = walk.visit(blocks, step, config.BLOCK_N, config, loop)
            seen, at = walk.key_block(tile, key, offset, head, kv_head, features, config, loop)
            block = walk.load_keys(k, k_descriptor, seen, kv_head, tile, features, loop)
            values = walk.load_keys(v, v_descriptor, seen, kv_head, tile, features, loop)
            weights, _, grad_weights, slope = scores.recompute(
                memory.matmul_nt(queries, block, config.PRECISION),
                memory.matmul_nt(upstream, values, config.PRECISION),
                row_lse[:, None],
                0.0,
                masked if config.BRANCH else loop != UNMASKED,
                at,
                scalars,
                features,
                config,
                loop != UNMASKED or config.LEARNED_BIAS,
                False,
            )
            if features.bias is not None:
                row_sum += tl.sum(weights, 1)
            grad_scores = weights * slope * (grad_weights - delta[:, None])
            total = memory.add_matmul(total, grad_scores, block, config.PRECISION)
    factor, gain = scalars.scale, row_sum
    if features.bias is not None:
        if sinks is not None:
            row_sum += sink_weight
        row_sum = tl.where(scores.is_soft_masked(row_lse) & (row_sum > 0), row_sum, 1.0)
        if sinks is not None:
            tl.store(memory.stats_at(grad_sinks, tokens, head), -sink_weight / row_sum * delta, tokens.exists)
        factor, gain = (scalars.scale / row_sum)[:, None], -tl.log2(row_sum)
    memory.store(grad_q, total, factor, tokens, head, 0)
    scratch.write(row_stats, tile, offset, head, row_lse, delta, gain, config)
