"""The backward for head sizes above 128, where a warpgroup has no registers for all three gradients.

Each gradient takes a pass, but dk and dv share one if both fit. A program owns 128 queries or keys, half to each of two
consumer warpgroups, and a producer warp streams the others past them. Of each side's two tensors, the first makes the
scores and the second the weights' gradient. With a workspace, dq's pass is in `ds_workspace`, and if dv has a pass of
its own, the next one for dk makes no scores.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)

from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import ds_workspace, heads, masks, options, pipeline, scheduler, tma_copy, weights, wgmma
from anyattn.kernels.hopper.arguments import ROWS, RUN, TILE, Config, MaskBlocks, Scales, Sizes
from anyattn.kernels.hopper.ds_workspace import DsWorkspace
from anyattn.kernels.hopper.options import Place, Terms
from anyattn.kernels.hopper.pipeline import Pipeline, release, stage, wait
from anyattn.kernels.hopper.preprocess import DELTA, LSE, NOISE, pointers
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER, dropped, sync_warps, view
from anyattn.kernels.hopper.tma_copy import SWIZZLED

QUERIES, KEYS, VALUES, KEYS_AND_VALUES = (gl.constexpr(gradient) for gradient in range(4))


class _Given(NamedTuple):
    workspace: DsWorkspace
    statistics: Any
    table: Any
    mask_blocks: MaskBlocks
    terms: Terms
    sizes: Sizes
    scales: Scales


class _Shared(NamedTuple):
    own: Any  # those of the first and the second that the pass needs, each as a buffer for either warpgroup
    own_full: Any
    first: Pipeline
    second: Pipeline
    statistics: Any  # of the streamed queries; they travel with the first


class _Walk(NamedTuple):
    tile: Work
    shift: Any
    last_block: Any  # the last streamed block, which goes first
    steps: Any
    entry: Any  # the first step's, in a workspace
    listed: Any  # with a mask, the place before the tile's list


@gluon.jit
def _visit(walk: _Walk, given: _Given, n: gl.tensor, GRADIENT: gl.constexpr) -> gl.tuple:
    """A step's first token, its head, and whether a mask hides some of it."""
    sizes = given.sizes
    if GRADIENT == QUERIES:
        block, head = walk.last_block - n, walk.tile.head // sizes.group
    else:
        block, head = walk.last_block - n // sizes.group, walk.tile.head * sizes.group + n % sizes.group
    token, partial = block * ROWS, False
    if given.mask_blocks is not None:
        entry, token = masks.step_at(walk.listed, block, ROWS)
        partial = entry & masks.IS_PARTIAL != 0
    return token, head, partial


@gluon.jit
def _coords(
    blocks: tma.tensor_descriptor, tile: Work, token: gl.tensor, head: gl.tensor, QUERY: gl.constexpr
) -> gl.tuple:
    start, length = (tile.q_start, tile.q_len) if QUERY else (tile.k_start, tile.k_len)
    return tma_copy.coords(blocks, tile.sequence, start, length, token, head)


@gluon.jit
def _leading(buffer: gl.shared_memory_descriptor, blocks: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """As much of a buffer as one of these blocks fills."""
    SIZE: gl.constexpr = blocks.block_shape[len(blocks.block_shape) - 1]
    return view(buffer, blocks.dtype, [buffer.shape[1] // SIZE, ROWS, SIZE], SWIZZLED).index(0)


@gluon.jit
def _produce(
    own: gl.tuple,
    streamed: gl.tuple,
    statistics: tma.tensor_descriptor,
    given: _Given,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
) -> None:
    tile = walk.tile
    for half in gl.static_range(2):
        at = _coords(own[0], tile, tile.first + half * ROWS, tile.head, GRADIENT == QUERIES)
        for which in gl.static_range(gl.constexpr(len(own))):
            buffer = _leading(shared.own[which].index(half), own[which])
            tma_copy.fetch(own[which], at, shared.own_full.index(half), buffer)
    for n in range(walk.steps):
        token, head = _visit(walk, given, n, GRADIENT)[:2]
        rows = _coords(streamed[0], tile, token, head, GRADIENT != QUERIES)
        pipeline.reclaim(shared.first, n)
        full = stage(shared.first.full, n)
        tma_copy.fetch(streamed[0], rows, full, stage(shared.first.buffers, n))
        if GRADIENT != QUERIES:
            run = scheduler.first_run(given.table, given.sizes, tile.sequence, tile.q_start, head)
            mbarrier.expect(full, statistics.block_type.nbytes)
            tma_copy.load_statistics(statistics, run, tile.q_len, token, full, stage(shared.statistics, n))
        pipeline.reclaim(shared.second, n)
        tma_copy.fetch(streamed[1], rows, stage(shared.second.full, n), stage(shared.second.buffers, n))


@gluon.jit
def _write(
    grad: tma.tensor_descriptor,
    acc: gl.tuple,
    factor: gl.tensor,
    buffers: gl.shared_memory_descriptor,
    tile: Work,
    QUERY: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    staging = _leading(buffers.index(HALF), grad)
    sync_warps()
    staging.store((heads.joined(acc, staging.shape[1]) * factor).to(grad.dtype))
    fence_async_shared()
    sync_warps()
    tma_copy.store(grad, _coords(grad, tile, tile.first + HALF * ROWS, tile.head, QUERY), 0, staging)
    tma.store_wait(0)


@gluon.jit
def _key_noise(given: _Given, tile: Work, HALF: gl.constexpr) -> gl.tuple:
    """For `weights.noise_of`."""
    found: gl.tuple = ()
    if given.terms.noise is not None:
        key, noise = tile.k_start + tile.first + HALF * ROWS, given.terms.noise
        found = options.key_noise(noise, tile.sequence, key, wgmma.row_index(ROWS)[:, None]), noise.threshold
    return found


@gluon.jit
def _consume_workspace(
    grad: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    given: _Given,
    walk: _Walk,
    shared: _Shared,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    """The keys' gradient. The first tensors are the values and the output's gradient, which are needed first."""
    workspace, key_noise = given.workspace, _key_noise(given, walk.tile, HALF)
    acc, words = heads.zeros(spec.HEAD_WIDTH), ds_workspace.read(workspace, walk.entry, HALF, walk.steps > 0)
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        values = _leading(pipeline.resident(shared.own[0], gl.to_tensor(HALF), walk.entry + n), v)
        wait(shared.first.full, n)
        delta = weights.statistic(stage(shared.statistics, n), DELTA, 0, spec)
        running = heads.start_scores(values, stage(shared.first.buffers, n), spec.VALUE_WIDTH)
        if len(key_noise) == 0:
            following = ds_workspace.read(workspace, walk.entry + n + 1, HALF, n + 1 < walk.steps)
        noise = weights.noise_of(stage(shared.statistics, n), 0, key_noise, spec)
        grad_weights = dropped(warpgroup_mma_wait(0, deps=[running]), noise)
        release(shared.first, n)
        if len(key_noise) > 0:  # until now, the noise had its registers
            following = ds_workspace.read(workspace, walk.entry + n + 1, HALF, n + 1 < walk.steps)
        grad_scores = (ds_workspace.unpacked(words, grad.dtype) * (grad_weights - delta)).to(grad.dtype)
        left = wgmma.operand(grad_scores, grad.dtype, acc[0].shape[1])
        wait(shared.second.full, n)
        adding = heads.accumulate(left, stage(shared.second.buffers, n), acc, spec.HEAD_WIDTH)
        ds_workspace.write(workspace, walk.entry + n, HALF, grad_scores)
        acc = heads.finish(adding, (left,))
        release(shared.second, n)
        words = following
    _write(grad, acc, given.scales.gradient, shared.own[0], walk.tile, False, HALF)


@gluon.jit
def _weights(
    x: gl.tensor,
    row_lse: gl.tensor,
    visit: gl.tuple,
    given: _Given,
    walk: _Walk,
    DTYPE: gl.constexpr,
    GRADIENT: gl.constexpr,
    spec: Config,
    HALF: gl.constexpr,
) -> gl.tuple:
    """`weights.recompute` of a step."""
    tile, sizes, blocks = walk.tile, given.sizes, given.mask_blocks
    own, rows, columns = tile.first + HALF * ROWS, wgmma.row_index(ROWS)[:, None], wgmma.column_index(ROWS)[None, :]
    token, head, partial = visit
    if GRADIENT == QUERIES:
        query, key, gap = own, token, own + walk.shift - token
        at = Place(tile.sequence, tile.head, tile.q_start + own, rows, token, columns)
        edges = gap - sizes.left, gap + sizes.right, ROWS, tile.k_len - token
    else:
        query, key, gap = token, own, own - walk.shift - token
        at = Place(tile.sequence, head, tile.q_start + token, columns, own, rows)
        edges = gap - sizes.right, gap + sizes.left, ROWS if given.workspace is None else tile.k_len - own, ROWS
    if spec.RANGES:
        words = masks.range_run(blocks, tile, key), at.keys, at.query + at.queries
    elif spec.BIAS_ROWS:
        words = masks.word_of(blocks, tile, query, key, spec, GRADIENT != QUERIES), at.queries, at.keys
    elif spec.BITS:
        word = gl.where(partial, masks.word_of(blocks, tile, query, key, spec, GRADIENT != QUERIES), -1)
        words = wgmma.load_bits(blocks.bits, word, 0, 0, 1, ROWS)
    else:
        words = None
    alibi = None if given.terms.slopes is None else (options.load_slopes(given.terms.slopes, at.sequence, at.head), gap)
    return weights.recompute(
        x, row_lse, alibi, (), given.terms.gains, at, edges, blocks, words, partial, given.scales, spec, DTYPE
    )


@gluon.jit
def _own(
    buffers: gl.shared_memory_descriptor, given: _Given, walk: _Walk, token: gl.tensor, HALF: gl.constexpr
) -> gl.shared_memory_descriptor:
    # The sign of a listed token is provable, and would let the address be hoisted.
    return pipeline.resident(
        buffers, gl.to_tensor(HALF), token if given.mask_blocks is None else walk.tile.q_len + token
    )


@gluon.jit
def _consume(
    grad: tma.tensor_descriptor,
    given: _Given,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = spec.VALUE_WIDTH if GRADIENT == VALUES else spec.HEAD_WIDTH
    tile, acc, sizes, dropout = walk.tile, heads.zeros(WIDTH), given.sizes, given.terms.noise
    if GRADIENT == QUERIES:
        run, own = (
            scheduler.first_run(given.table, sizes, tile.sequence, tile.q_start, tile.head),
            tile.first + HALF * ROWS,
        )
        row = own + wgmma.row_index(ROWS)[:, None]
        senders = scheduler.key_blocks(own, ROWS, tile.q_len, tile.k_len, walk.shift, sizes, TILE)[1]
        if given.mask_blocks is not None:
            senders = walk.steps
        numbers, exists = pointers(given.statistics, run, row, dropout), (row < tile.q_len) & (senders > 0)
        row_lse, delta = gl.load(numbers + LSE * RUN, exists, float("inf")), gl.load(numbers + DELTA * RUN, exists, 0.0)
        if dropout is not None:
            drawn = gl.load(numbers + NOISE * RUN, exists, 0.0).to(gl.int32, bitcast=True)
    else:
        key_noise = _key_noise(given, tile, HALF)
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        visit, statistics = _visit(walk, given, n, GRADIENT), stage(shared.statistics, n)
        first, second = stage(shared.first.buffers, n), stage(shared.second.buffers, n)
        wait(shared.first.full, n)
        if GRADIENT == VALUES:  # behind the matmul, this would wait for it to have read its operands
            row_lse = weights.statistic(statistics, LSE, 0, spec)
        else:
            wait(shared.second.full, n)
            grad_weights = heads.start_scores(
                _own(shared.own[1], given, walk, visit[0], HALF), second, spec.VALUE_WIDTH
            )
        scores = heads.start_scores(_own(shared.own[0], given, walk, visit[0], HALF), first, spec.HEAD_WIDTH)
        sync_warps()  # or the compiler adds one where it costs time
        if GRADIENT != QUERIES:
            noise = weights.noise_of(statistics, 0, key_noise, spec)
        elif dropout is not None:
            keys = options.key_noise(dropout, tile.sequence, tile.k_start + visit[0], wgmma.column_index(ROWS)[None, :])
            noise = drawn, keys, dropout.threshold
        else:
            noise = ()
        if GRADIENT != VALUES:
            grad_kept = dropped(warpgroup_mma_wait(heads.parts(spec.HEAD_WIDTH), deps=[grad_weights]), noise)
            release(shared.second, n)
            if GRADIENT == KEYS:
                delta = weights.statistic(statistics, DELTA, 0, spec)
            grad_kept -= delta
        if GRADIENT == KEYS:
            row_lse = weights.statistic(statistics, LSE, 0, spec)
        x = warpgroup_mma_wait(0, deps=[scores])
        if GRADIENT == VALUES:
            release(shared.first, n)
        kept, sloped = _weights(x, row_lse, visit, given, walk, grad.dtype, GRADIENT, spec, HALF)
        if GRADIENT == VALUES:
            wait(shared.second.full, n)
        left = wgmma.operand(
            dropped(kept, noise) if GRADIENT == VALUES else sloped * grad_kept, grad.dtype, acc[0].shape[1]
        )
        running = heads.accumulate(left, second if GRADIENT == VALUES else first, acc, WIDTH)
        if given.workspace is not None:
            ds_workspace.write(given.workspace, walk.entry + n, HALF, sloped.to(grad.dtype))
        acc = heads.finish(running, (left,))
        release(shared.second if GRADIENT == VALUES else shared.first, n)
    factor = given.scales.kept if GRADIENT == VALUES else given.scales.gradient
    _write(grad, acc, factor, shared.own[0], tile, GRADIENT == QUERIES, HALF)


@gluon.jit
def _consume_both(
    grads: gl.tuple, given: _Given, walk: _Walk, shared: _Shared, spec: Config, HALF: gl.constexpr
) -> None:
    """dk and dv leave registers for one matmul's result and the rounded weights, so the two matmuls take turns."""
    DTYPE: gl.constexpr = grads[0].dtype
    grad_k, grad_v = heads.zeros(spec.HEAD_WIDTH), heads.zeros(spec.VALUE_WIDTH)
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        visit, statistics = _visit(walk, given, n, KEYS), stage(shared.statistics, n)
        q, grad_out = stage(shared.first.buffers, n), stage(shared.second.buffers, n)
        wait(shared.first.full, n)
        row_lse = weights.statistic(statistics, LSE, 0, spec)
        scores = heads.start_scores(_own(shared.own[0], given, walk, visit[0], HALF), q, spec.HEAD_WIDTH)
        kept = _weights(warpgroup_mma_wait(0, deps=[scores]), row_lse, visit, given, walk, DTYPE, KEYS, spec, HALF)[0]
        kept = wgmma.operand(kept, DTYPE, grad_v[0].shape[1])
        wait(shared.second.full, n)
        grad_weights = heads.start_scores(_own(shared.own[1], given, walk, visit[0], HALF), grad_out, spec.VALUE_WIDTH)
        values = heads.accumulate(kept, grad_out, grad_v, spec.VALUE_WIDTH)
        grad_kept = warpgroup_mma_wait(len(values), deps=[grad_weights]) - weights.statistic(statistics, DELTA, 0, spec)
        done = warpgroup_mma_wait(0, deps=(kept,) + values)  # noqa: RUF005
        release(shared.second, n)
        grad_scores = (gl.convert_layout(done[0], wgmma.layout(ROWS), True).to(gl.float32) * grad_kept).to(DTYPE)
        left = wgmma.operand(grad_scores, DTYPE, grad_k[0].shape[1])
        keys = heads.accumulate(left, q, grad_k, spec.HEAD_WIDTH)
        if given.workspace is not None:
            ds_workspace.write(given.workspace, walk.entry + n, HALF, grad_scores)
        grad_k, grad_v = heads.finish(keys, (left,)), done[1:]
        release(shared.first, n)
    _write(grads[0], grad_k, given.scales.gradient, shared.own[0], walk.tile, False, HALF)
    _write(grads[1], grad_v, given.scales.kept, shared.own[1], walk.tile, False, HALF)


@gluon.jit
def _run(
    grads: gl.tuple,
    v: tma.tensor_descriptor,
    given: _Given,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    if GRADIENT == KEYS_AND_VALUES:
        _consume_both(grads, given, walk, shared, spec, HALF)
    elif given.workspace is not None and GRADIENT == KEYS:
        _consume_workspace(grads[0], v, given, walk, shared, spec, HALF)
    else:
        _consume(grads[0], given, walk, shared, GRADIENT, spec, HALF)


@gluon.jit
def _allocate(blocks: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    SIZE: gl.constexpr = blocks.block_shape[len(blocks.block_shape) - 1]
    return gl.allocate_shared_memory(blocks.dtype, [STAGES, ROWS, SIZE], SWIZZLED)


@gluon.jit
def wide_backward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    statistics_data: gl.tensor,
    workspace: DsWorkspace,
    table: gl.tensor,
    mask_blocks: MaskBlocks,
    terms: Terms,
    sizes: Sizes,
    scales: Scales,
    GRADIENT: gl.constexpr,
    spec: Config,
) -> None:
    """`statistics` describes `statistics_data`. `grad_v` is given only to a pass that makes two gradients."""
    sizes = scheduler.as_int32(sizes)
    tile = scheduler.tile_of(table, sizes, gl.program_id(0), 1, GRADIENT == QUERIES)[0]
    if (tile.q_len if GRADIENT == QUERIES else tile.k_len) > 0:
        shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
        own: gl.tuple = ()
        if GRADIENT == QUERIES:
            own, streamed = (q, grad_out), (k, v)
            first, count = scheduler.key_blocks(tile.first, TILE, tile.q_len, tile.k_len, shift, sizes, ROWS)
        else:
            if GRADIENT == KEYS and workspace is not None:
                own, streamed = (v,), (grad_out, q)
            else:
                own, streamed = (k,) if GRADIENT == VALUES else (k, v), (q, grad_out)
            first, count = scheduler.query_blocks(tile.first, tile.q_len, tile.k_len, shift, sizes, ROWS)
        listed = shift
        if mask_blocks is not None:
            start, length = (tile.q_start, tile.k_len) if GRADIENT == QUERIES else (tile.k_start, tile.q_len)
            count, listed = masks.list_of(mask_blocks, tile, tile.head, start, tile.first)
            first, count = count * 0, masks.steps_of(count, listed, length, ROWS)
        steps, entry = count if GRADIENT == QUERIES else count * sizes.group, count * 0
        if workspace is not None:
            noted = ds_workspace.start_of(workspace, table, sizes, tile, tile.head, tile.first)
            if GRADIENT != KEYS:
                entry = gl.atomic_add(workspace.used, steps, sem="relaxed")
                gl.store(noted, entry, steps > 0)
            else:
                entry = gl.load(noted, steps > 0, 0)
        walk = _Walk(tile, shift, first + count - 1, steps, entry, listed)
        SECONDS: gl.constexpr = 2 if len(own) == 1 or v.block_type.nbytes < k.block_type.nbytes else 1
        shared = _Shared(
            (_allocate(k, 2),) if len(own) == 1 else (_allocate(own[0], 2), _allocate(own[1], 2)),
            pipeline.barriers(2, len(own)),
            Pipeline(
                _allocate(streamed[0], 2), pipeline.barriers(2, 1 if GRADIENT == QUERIES else 2), FIRST_FREE_BARRIER
            ),
            Pipeline(_allocate(streamed[1], SECONDS), pipeline.barriers(SECONDS, 1), FIRST_FREE_BARRIER + 2),
            gl.allocate_shared_memory(gl.float32, [2, statistics.block_shape[2] * ROWS], tma_copy.FLOATS),
        )
        given = _Given(workspace, statistics_data, table, mask_blocks, terms, sizes, scales)
        grads = (grad,) if grad_v is None else (grad, grad_v)
        fence_async_shared()
        gl.warp_specialize(
            [
                (_run, (grads, v, given, walk, shared, GRADIENT, spec, gl.constexpr(0))),
                (_run, (grads, v, given, walk, shared, GRADIENT, spec, gl.constexpr(1))),
                (_produce, (own, streamed, statistics, given, walk, shared, GRADIENT)),
            ],
            [4, 1],
            [240, 24],
        )
