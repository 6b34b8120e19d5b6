"""The kernels that own a tile of queries and walk its keys: the forward, and the queries' gradient."""

import triton
import triton.language as tl

from anyattn.core.call import FAINT_LSE
from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Rows, Scalars, Scratch, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E, LOWEST
from anyattn.kernels.portable.walk import ALL, UNMASKED

_FAINT_LSE = tl.constexpr(FAINT_LSE)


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
def forward(
    q: Rows,
    k: Rows,
    v: Rows,
    k_descriptor: tl.tensor,
    v_descriptor: tl.tensor,
    out: Rows,
    lse: Stats,
    sinks: tl.tensor,
    table: tl.tensor,
    lists: BlockLists,
    scalars: Scalars,
    features: Features,
    split_size: tl.int64,
    config: Config,
    SPLIT: tl.constexpr,
) -> None:
    """With `SPLIT`, the grid's second axis splits the keys, and each split's LSE is `split_size` further on."""
    tile = _query_tile(table, scalars, config)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, config)
    queries = memory.load(q, walk.if_visiting(tokens, tile, lists, config), head, True)
    row_max, row_sum = tl.full([config.BLOCK_M], LOWEST, tl.float32), tl.zeros([config.BLOCK_M], tl.float32)
    if sinks is not None:
        sink = tl.where(tl.program_id(1) == 0, tl.load(sinks + head).to(tl.float32) * scores.unit(features), -INFINITY)
        row_max = tl.maximum(row_max, sink)
        row_sum = scores.power(sink - row_max, features)
    total = memory.zeros(v, config.BLOCK_M)
    for own in tl.static_range(0 if config.PROMPTS else 1, 2):
        keys = walk.key_run(tile, config, own == 1)
        blocks = walk.over_keys(tile, keys, lists, scalars, features, config)
        for loop in tl.static_range(UNMASKED if config.TWO_LOOPS else ALL, ALL if config.TWO_LOOPS else ALL + 1):
            first, end = 0, walk.steps(blocks, loop)
            if SPLIT:
                first, end = walk.split(end)
            for step in range(first, end):
                key, masked = walk.visit(blocks, step, config.BLOCK_N, config, loop)
                seen, at = walk.key_block(tile, keys, key, offset, head, kv_head, features, config, loop)
                block = walk.load_keys(k, k_descriptor, seen, kv_head, keys, features, loop)
                products = memory.matmul_nt(queries, block, config.PRECISION)
                x, factor, _ = scores.logits(
                    products, at, scalars, features, config, loop != UNMASKED or config.LEARNED_BIAS, False
                )
                x = scores.hide(
                    x, -INFINITY, masked if config.BRANCH else loop != UNMASKED, at, scalars, features, config, False
                )
                new_max = tl.maximum(row_max, tl.max(x, 1) * factor)
                weights = scores.power(x * factor - new_max[:, None], features)
                rescale = scores.power(row_max - new_max, features)
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
                if features.dropout is not None:
                    weights = scores.dropped(weights, scores.is_kept(at, features.dropout), features.dropout)
                values = walk.load_keys(v, v_descriptor, seen, kv_head, keys, features, loop)
                total = memory.add_matmul(memory.scaled(total, rescale[:, None]), weights, values, config.PRECISION)
    shift = tl.program_id(1) * split_size if SPLIT else 0
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    memory.store(out, total, (scores.kept_scale(features) / row_sum)[:, None], tokens, head, shift * out.SIZE)
    natural = row_max * (1.0 / scores.unit(features)) + tl.log2(row_sum) * (1.0 / LOG2E)
    tl.store(memory.stats_at(lse, tokens, head) + shift, tl.where(empty, -INFINITY, natural), tokens.exists)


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
    kept: Scratch,
    table: tl.tensor,
    lists: BlockLists,
    scalars: Scalars,
    features: Features,
    config: Config,
) -> None:
    """Also fills `kept` for the kernels that follow, and `grad_sinks` with each query's part of that gradient."""
    tile = _query_tile(table, scalars, config)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, config)
    needed = walk.if_visiting(tokens, tile, lists, config)
    queries, upstream = memory.load(q, needed, head, True), memory.load(grad_out, needed, head, True)
    natural = tl.load(memory.stats_at(lse, tokens, head), tokens.exists, -INFINITY)
    row_lse = scores.level(natural, scores.unit(features))
    delta = memory.row_dots(memory.load(out, needed, head, True), upstream)
    delta = tl.where(tile.k_len + tile.prompt_len > 0, delta, 0.0)  # a token outside every sequence may hold NaN
    if grad_lse is not None:
        delta -= tl.load(memory.stats_at(grad_lse, tokens, head), tokens.exists, 0.0)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * scores.unit(features)
        tl.store(
            memory.stats_at(grad_sinks, tokens, head), -scores.power(sink - row_lse, features) * delta, tokens.exists
        )
    total, row_sum = memory.zeros(q, config.BLOCK_M), tl.zeros([config.BLOCK_M], tl.float32)
    for own in tl.static_range(0 if config.PROMPTS else 1, 2):
        keys = walk.key_run(tile, config, own == 1)
        blocks = walk.over_keys(tile, keys, lists, scalars, features, config)
        for loop in tl.static_range(UNMASKED if config.TWO_LOOPS else ALL, ALL if config.TWO_LOOPS else ALL + 1):
            for step in range(walk.steps(blocks, loop)):
                key, masked = walk.visit(blocks, step, config.BLOCK_N, config, loop)
                seen, at = walk.key_block(tile, keys, key, offset, head, kv_head, features, config, loop)
                block = walk.load_keys(k, k_descriptor, seen, kv_head, keys, features, loop)
                values = walk.load_keys(v, v_descriptor, seen, kv_head, keys, features, loop)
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
        row_sum = tl.where((row_lse < _FAINT_LSE) & (row_sum > 0), row_sum, 1.0)
        factor, gain = (scalars.scale / row_sum)[:, None], -tl.log2(row_sum)
    memory.store(grad_q, total, factor, tokens, head, 0)
    scratch.write(kept, tile, offset, head, row_lse, delta, gain, config)
