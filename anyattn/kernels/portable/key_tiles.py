"""The backward kernels that own a tile of keys and walk its queries."""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import Features, Lists, Rows, Scalars, Scratch, Spec, Stats
from anyattn.kernels.portable.scores import INFINITY, Pairs
from anyattn.kernels.portable.walk import ALL, CLEAR


@triton.jit
def _key_tile(table: tl.tensor, scalars: Scalars, features: Features, spec: Spec) -> tl.tuple:
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    count, ticket = tl.cdiv(k_len, spec.N), tl.program_id(0)
    return work(table, q_len, k_len, count, ticket, spec.HEADS // spec.GROUP, spec.N, False, spec.HEADS_FIRST)


@triton.jit
def pairs(tile: Work, head: tl.tensor, row: tl.tensor, features: Features, spec: Spec, KEY_ROWS: tl.constexpr) -> Pairs:
    """A tile of keys with the queries from `row`."""
    if KEY_ROWS:
        rows, keys = tl.arange(0, spec.M)[None, :], tl.arange(0, spec.N)[:, None]
    else:
        rows, keys = tl.arange(0, spec.M)[:, None], tl.arange(0, spec.N)[None, :]
    shift = -tile.prompt_len if features.positions is not None else walk.diagonal_shift(tile, spec)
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
    rows: Scratch,
    table: tl.tensor,
    lists: Lists,
    scalars: Scalars,
    features: Features,
    part_size: tl.int64,
    spec: Spec,
    PARTS: tl.constexpr,
) -> None:
    """Either gradient may be None. The last queries go first, so that neighbouring tiles meet in L2.

    With `PARTS`, the grid's second axis shares out the queries, and each share goes `part_size` heads further on.
    """
    tile = _key_tile(table, scalars, features, spec)
    if tile.k_len == 0:
        return
    tokens = memory.locate(features, tile.sequence, tile.k_start, tile.k_len, tile.first, tl.arange(0, spec.N), True)
    seen = walk.live_only(tokens, tile.head, features)
    keys, values = memory.load(k, seen, tile.head, True), memory.load(v, seen, tile.head, True)
    total_k, total_v = memory.zeros(k, spec.N), memory.zeros(v, spec.N)
    # Heads that share a list share a loop.
    for lead in range(spec.GROUP // spec.FOLD):
        first_head = tile.head * spec.GROUP + lead
        blocks = walk.over_queries(tile, first_head, lists, scalars, features, spec)
        for loop in tl.static_range(CLEAR if spec.SPLIT else ALL, ALL if spec.SPLIT else ALL + 1):
            count = walk.steps(blocks, loop)
            first, end = 0, count * spec.FOLD
            if PARTS:
                first, end = walk.share(end)
            for step in range(first, end):
                row, edge = walk.visit(blocks, count - 1 - step // spec.FOLD, spec.M, spec, loop)
                head, offset = first_head + step % spec.FOLD, tl.arange(0, spec.M)
                readers = memory.locate(features, tile.sequence, tile.q_start, tile.q_len, row, offset, False)
                queries = memory.stream(q, q_descriptor, readers, head, tile.q_start + tile.q_len, True)
                upstream = memory.stream(grad_out, grad_descriptor, readers, head, tile.q_start + tile.q_len, True)
                level, delta, gain = scratch.read(rows, tile, row, head, spec)
                weights, kept, grad_weights, slope = scores.recompute(
                    memory.inner(keys, queries, spec.PRECISION),
                    memory.inner(values, upstream, spec.PRECISION),
                    level[None, :],
                    gain[None, :],
                    edge if spec.BRANCH else loop != CLEAR,
                    pairs(tile, head, row, features, spec, True),
                    scalars,
                    features,
                    spec,
                    loop != CLEAR or spec.CLEAR_BIAS,
                    True,
                )
                if grad_v is not None:
                    total_v = memory.add_product(total_v, kept, upstream, spec.PRECISION)
                if grad_k is not None:
                    grad_products = weights * slope * (grad_weights - delta[None, :])
                    total_k = memory.add_product(total_k, grad_products, queries, spec.PRECISION)
    shift = tl.program_id(1) * part_size if PARTS else 0
    if grad_k is not None:
        memory.store(grad_k, total_k, scalars.scale, tokens, tile.head, shift * grad_k.SIZE)
    if grad_v is not None:
        memory.store(grad_v, total_v, scores.kept_scale(features), tokens, tile.head, shift * grad_v.SIZE)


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
    lse: Stats,
    table: tl.tensor,
    scalars: Scalars,
    features: Features,
    part_size: tl.int64,
    spec: Spec,
    PARTS: tl.constexpr,
) -> None:
    """The whole backward of a sequence whose keys fit one tile, and whose heads have one part.

    If these are all the keys that the LSE covers, `out` is None: it is not needed, and so not read.
    """
    tile = _key_tile(table, scalars, features, spec)
    if tile.k_len == 0:
        return
    tokens = memory.locate(features, tile.sequence, tile.k_start, tile.k_len, tile.first, tl.arange(0, spec.N), True)
    keys, values = memory.load(k, tokens, tile.head, True), memory.load(v, tokens, tile.head, True)
    total_k, total_v = memory.zeros(k, spec.N), memory.zeros(v, spec.N)
    KEY_ROWS: tl.constexpr = spec.M < 64  # Hopper's products need 64 rows
    KEY_AXIS: tl.constexpr = 0 if KEY_ROWS else 1
    first, end = 0, tl.cdiv(tile.q_len, spec.M) * spec.GROUP
    if PARTS:
        first, end = walk.share(end)
    for step in range(first, end):
        row, head = step // spec.GROUP * spec.M, tile.head * spec.GROUP + step % spec.GROUP
        readers = memory.locate(features, tile.sequence, tile.q_start, tile.q_len, row, tl.arange(0, spec.M), False)
        queries = memory.stream(q, q_descriptor, readers, head, tile.q_start + tile.q_len, True)
        upstream = memory.stream(grad_out, grad_descriptor, readers, head, tile.q_start + tile.q_len, True)
        # A row past the end reads the last one's LSE, which saves a mask, and is then given no weight.
        nearest = memory.Tokens(
            readers.batch, readers.start, tl.minimum(readers.offset, tile.q_len - 1 - row), readers.exists
        )
        level = scores.level(tl.load(memory.stats_at(lse, nearest, head)), scores.unit(features))
        level = tl.where(readers.exists, level, INFINITY)
        if KEY_ROWS:
            products = memory.inner(keys, queries, spec.PRECISION)
            grad_weights = memory.inner(values, upstream, spec.PRECISION)
        else:
            products = memory.inner(queries, keys, spec.PRECISION)
            grad_weights = memory.inner(upstream, values, spec.PRECISION)
        at = pairs(tile, head, row, features, spec, KEY_ROWS)
        weights, kept, grad_weights, slope = scores.recompute(
            products, grad_weights, tl.expand_dims(level, KEY_AXIS), 0.0, True, at, scalars, features, spec, True, False
        )
        if out is None:
            delta = tl.sum(weights * grad_weights, KEY_AXIS)
        else:
            delta = memory.row_products(memory.load(out, readers, head, True), upstream)
        grad_products = (weights * slope * (grad_weights - tl.expand_dims(delta, KEY_AXIS))).to(keys[0].dtype)
        kept = kept.to(keys[0].dtype)
        total_v = memory.add_product(total_v, kept if KEY_ROWS else kept.T, upstream, spec.PRECISION)
        total_k = memory.add_product(total_k, grad_products if KEY_ROWS else grad_products.T, queries, spec.PRECISION)
        if KEY_ROWS:
            total_q = tl.dot(keys[0].T, grad_products, input_precision=spec.PRECISION).T
        else:
            total_q = tl.dot(grad_products, keys[0], input_precision=spec.PRECISION)
        memory.store(grad_q, (total_q, total_q), scalars.scale, readers, head, 0)
    shift = tl.program_id(1) * part_size if PARTS else 0
    memory.store(grad_k, total_k, scalars.scale, tokens, tile.head, shift * grad_k.SIZE)
    memory.store(grad_v, total_v, scores.kept_scale(features), tokens, tile.head, shift * grad_v.SIZE)
