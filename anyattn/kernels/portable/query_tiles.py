"""The kernels that own a tile of queries and walk its keys: the forward, and the queries' gradient."""

import triton
import triton.language as tl

from anyattn.core.call import FAINT_LSE
from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import Features, Lists, Rows, Scalars, Scratch, Spec, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E, LOWEST
from anyattn.kernels.portable.walk import ALL, CLEAR

_FAINT_LSE = tl.constexpr(FAINT_LSE)


@triton.jit
def _query_tile(table: tl.tensor, scalars: Scalars, spec: Spec) -> Work:
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    count = tl.cdiv(q_len * spec.FOLD, spec.M)
    return work(table, q_len, k_len, count, tl.program_id(0), spec.HEADS // spec.FOLD, spec.M, True, spec.HEADS_FIRST)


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
    lists: Lists,
    scalars: Scalars,
    features: Features,
    part_size: tl.int64,
    spec: Spec,
    PARTS: tl.constexpr,
) -> None:
    """With `PARTS`, the grid's second axis shares out the keys, and each share's LSE is `part_size` further on."""
    tile = _query_tile(table, scalars, spec)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, spec)
    queries = memory.load(q, walk.if_visiting(tokens, tile, lists, spec), head, True)
    top, mass = tl.full([spec.M], LOWEST, tl.float32), tl.zeros([spec.M], tl.float32)
    if sinks is not None:
        sink = tl.where(tl.program_id(1) == 0, tl.load(sinks + head).to(tl.float32) * scores.unit(features), -INFINITY)
        top = tl.maximum(top, sink)
        mass = scores.power(sink - top, features)
    total = memory.zeros(v, spec.M)
    for own in tl.static_range(0 if spec.PROMPTS else 1, 2):
        keys = walk.key_run(tile, spec, own == 1)
        blocks = walk.over_keys(tile, keys, lists, scalars, features, spec)
        for loop in tl.static_range(CLEAR if spec.SPLIT else ALL, ALL if spec.SPLIT else ALL + 1):
            first, end = 0, walk.steps(blocks, loop)
            if PARTS:
                first, end = walk.share(end)
            for step in range(first, end):
                key, edge = walk.visit(blocks, step, spec.N, spec, loop)
                seen, at = walk.key_block(tile, keys, key, offset, head, kv_head, features, spec, loop)
                block = walk.load_keys(k, k_descriptor, seen, kv_head, keys, features, loop)
                products = memory.inner(queries, block, spec.PRECISION)
                x, factor, _ = scores.logits(
                    products, at, scalars, features, spec, loop != CLEAR or spec.CLEAR_BIAS, False
                )
                x = scores.hide(
                    x, -INFINITY, edge if spec.BRANCH else loop != CLEAR, at, scalars, features, spec, False
                )
                new_top = tl.maximum(top, tl.max(x, 1) * factor)
                weights = scores.power(x * factor - new_top[:, None], features)
                shrink = scores.power(top - new_top, features)
                top, mass = new_top, mass * shrink + tl.sum(weights, 1)
                if features.dropout is not None:
                    weights = scores.dropped(weights, scores.is_kept(at, features.dropout), features.dropout)
                values = walk.load_keys(v, v_descriptor, seen, kv_head, keys, features, loop)
                total = memory.add_product(memory.scaled(total, shrink[:, None]), weights, values, spec.PRECISION)
    shift = tl.program_id(1) * part_size if PARTS else 0
    empty = mass == 0
    mass = tl.where(empty, 1.0, mass)
    memory.store(out, total, (scores.kept_scale(features) / mass)[:, None], tokens, head, shift * out.SIZE)
    natural = top * (1.0 / scores.unit(features)) + tl.log2(mass) * (1.0 / LOG2E)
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
    lists: Lists,
    scalars: Scalars,
    features: Features,
    spec: Spec,
) -> None:
    """Also fills `kept` for the kernels that follow, and `grad_sinks` with each query's part of that gradient."""
    tile = _query_tile(table, scalars, spec)
    if tile.q_len == 0:
        return
    tokens, offset, head, kv_head = walk.query_rows(tile, features, spec)
    needed = walk.if_visiting(tokens, tile, lists, spec)
    queries, upstream = memory.load(q, needed, head, True), memory.load(grad_out, needed, head, True)
    natural = tl.load(memory.stats_at(lse, tokens, head), tokens.exists, -INFINITY)
    level = scores.level(natural, scores.unit(features))
    delta = memory.row_products(memory.load(out, needed, head, True), upstream)
    delta = tl.where(tile.k_len + tile.prompt_len > 0, delta, 0.0)  # a token outside every sequence may hold NaN
    if grad_lse is not None:
        delta -= tl.load(memory.stats_at(grad_lse, tokens, head), tokens.exists, 0.0)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * scores.unit(features)
        tl.store(
            memory.stats_at(grad_sinks, tokens, head), -scores.power(sink - level, features) * delta, tokens.exists
        )
    total, mass = memory.zeros(q, spec.M), tl.zeros([spec.M], tl.float32)
    for own in tl.static_range(0 if spec.PROMPTS else 1, 2):
        keys = walk.key_run(tile, spec, own == 1)
        blocks = walk.over_keys(tile, keys, lists, scalars, features, spec)
        for loop in tl.static_range(CLEAR if spec.SPLIT else ALL, ALL if spec.SPLIT else ALL + 1):
            for step in range(walk.steps(blocks, loop)):
                key, edge = walk.visit(blocks, step, spec.N, spec, loop)
                seen, at = walk.key_block(tile, keys, key, offset, head, kv_head, features, spec, loop)
                block = walk.load_keys(k, k_descriptor, seen, kv_head, keys, features, loop)
                values = walk.load_keys(v, v_descriptor, seen, kv_head, keys, features, loop)
                weights, _, grad_weights, slope = scores.recompute(
                    memory.inner(queries, block, spec.PRECISION),
                    memory.inner(upstream, values, spec.PRECISION),
                    level[:, None],
                    0.0,
                    edge if spec.BRANCH else loop != CLEAR,
                    at,
                    scalars,
                    features,
                    spec,
                    loop != CLEAR or spec.CLEAR_BIAS,
                    False,
                )
                if features.bias is not None:
                    mass += tl.sum(weights, 1)
                grad_products = weights * slope * (grad_weights - delta[:, None])
                total = memory.add_product(total, grad_products, block, spec.PRECISION)
    factor, gain = scalars.scale, mass
    if features.bias is not None:
        mass = tl.where((level < _FAINT_LSE) & (mass > 0), mass, 1.0)
        factor, gain = (scalars.scale / mass)[:, None], -tl.log2(mass)
    memory.store(grad_q, total, factor, tokens, head, 0)
    scratch.write(kept, tile, offset, head, level, delta, gain, spec)
