"""The backward for head sizes above 128, where a warpgroup has registers for one gradient only.

Each gradient takes a pass. A program owns 128 queries or keys, half to each of two consumer warpgroups, and a producer
warp streams the others past them. Of each side's two tensors, the first makes the scores and the second the weights'
gradient. With a workspace, the pass for dv goes first, that for dk makes no scores, and dq's is in `ds_workspace`.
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
from anyattn.kernels.hopper import ds_workspace, heads, masks, pipeline, scheduler, tma_copy, weights, wgmma
from anyattn.kernels.hopper.arguments import ROWS, RUN, TILE, Config, MaskBlocks, Scales, Sizes
from anyattn.kernels.hopper.ds_workspace import DsWorkspace
from anyattn.kernels.hopper.pipeline import Pipeline, release, stage, wait
from anyattn.kernels.hopper.preprocess import pointers
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER, sync_warps, view
from anyattn.kernels.hopper.tma_copy import SWIZZLED

QUERIES, KEYS, VALUES = (gl.constexpr(gradient) for gradient in range(3))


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
    listed: Any  # with ranges, the place before the tile's list


@gluon.jit
def _visit(walk: _Walk, sizes: Sizes, n: gl.tensor, GRADIENT: gl.constexpr, spec: Config) -> gl.tuple:
    """A step's first token, its head, and whether ranges hide some of it."""
    if GRADIENT == QUERIES:
        block, head = walk.last_block - n, walk.tile.head // sizes.group
    else:
        block, head = walk.last_block - n // sizes.group, walk.tile.head * sizes.group + n % sizes.group
    token, partial = block * ROWS, False
    if spec.RANGES:
        entry, token = masks.step_at(walk.listed, block, ROWS)
        partial = entry & masks.IS_PARTIAL != 0
    return token, head, partial


@gluon.jit
def _place(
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
    table: gl.tensor,
    sizes: Sizes,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    spec: Config,
) -> None:
    tile = walk.tile
    for half in gl.static_range(2):
        at = _place(own[0], tile, tile.first + half * ROWS, tile.head, GRADIENT == QUERIES)
        for which in gl.static_range(gl.constexpr(len(own))):
            buffer = _leading(shared.own[which].index(half), own[which])
            tma_copy.fetch(own[which], at, shared.own_full.index(half), buffer)
    for n in range(walk.steps):
        token, head = _visit(walk, sizes, n, GRADIENT, spec)[:2]
        rows = _place(streamed[0], tile, token, head, GRADIENT != QUERIES)
        pipeline.reclaim(shared.first, n)
        full = stage(shared.first.full, n)
        tma_copy.fetch(streamed[0], rows, full, stage(shared.first.buffers, n))
        if GRADIENT != QUERIES:
            run = scheduler.first_run(table, sizes, tile.sequence, tile.q_start, head)
            mbarrier.expect(full, statistics.block_type.nbytes)
            tma_copy.load_statistics(statistics, run, tile.q_len, token, full, stage(shared.statistics, n))
        pipeline.reclaim(shared.second, n)
        tma_copy.fetch(streamed[1], rows, stage(shared.second.full, n), stage(shared.second.buffers, n))


@gluon.jit
def _write(
    grad: tma.tensor_descriptor, acc: gl.tensor, tile: Work, shared: _Shared, QUERY: gl.constexpr, HALF: gl.constexpr
) -> None:
    staging = _leading(shared.own[0].index(HALF), grad)
    sync_warps()
    staging.store(acc.to(grad.dtype))
    fence_async_shared()
    sync_warps()
    tma_copy.store(grad, _place(grad, tile, tile.first + HALF * ROWS, tile.head, QUERY), 0, staging)
    tma.store_wait(0)


@gluon.jit
def _consume_workspace(
    grad: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    workspace: DsWorkspace,
    scales: Scales,
    walk: _Walk,
    shared: _Shared,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    """The keys' gradient. The first tensors are the values and the output's gradient, which are needed first."""
    D: gl.constexpr = shared.second.buffers.shape[2]
    acc, words = heads.zeros(spec.HEAD_WIDTH), ds_workspace.read(workspace, walk.entry, HALF, walk.steps > 0)
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        values = _leading(pipeline.resident(shared.own[0], gl.to_tensor(HALF), walk.entry + n), v)
        wait(shared.first.full, n)
        delta = stage(shared.statistics, n).slice(ROWS, ROWS).load(weights.COLUMNS)[None, :]
        running = heads.start_scores(values, stage(shared.first.buffers, n), spec.VALUE_WIDTH)
        following = ds_workspace.read(workspace, walk.entry + n + 1, HALF, n + 1 < walk.steps)
        grad_weights = warpgroup_mma_wait(0, deps=[running])
        release(shared.first, n)
        grad_scores = (ds_workspace.unpacked(words, grad.dtype) * (grad_weights - delta)).to(grad.dtype)
        left = wgmma.operand(grad_scores, grad.dtype, acc[0].shape[1])
        wait(shared.second.full, n)
        adding = heads.accumulate(left, stage(shared.second.buffers, n), acc, spec.HEAD_WIDTH)
        ds_workspace.write(workspace, walk.entry + n, HALF, grad_scores)
        acc = heads.finish(adding, (left,))
        release(shared.second, n)
        words = following
    _write(grad, heads.joined(acc, D) * scales.gradient, walk.tile, shared, False, HALF)


@gluon.jit
def _ranges(mask_blocks: MaskBlocks, tile: Work, own: gl.tensor, token: gl.tensor, GRADIENT: gl.constexpr) -> gl.tuple:
    """What `masks.in_ranges` needs for a step."""
    rows, columns = wgmma.row_index(ROWS)[:, None], wgmma.column_index(ROWS)[None, :]
    if GRADIENT == QUERIES:
        found = masks.range_run(mask_blocks, tile, token), columns, tile.q_start + own + rows
    else:
        found = masks.range_run(mask_blocks, tile, own), rows, tile.q_start + token + columns
    return found


@gluon.jit
def _consume(
    grad: tma.tensor_descriptor,
    workspace: DsWorkspace,
    statistics_data: gl.tensor,
    table: gl.tensor,
    mask_blocks: MaskBlocks,
    sizes: Sizes,
    scales: Scales,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    D: gl.constexpr = grad.block_shape[len(grad.block_shape) - 1]
    WIDTH: gl.constexpr = spec.VALUE_WIDTH if GRADIENT == VALUES else spec.HEAD_WIDTH
    tile, acc = walk.tile, heads.zeros(WIDTH)
    own, half = tile.first + HALF * ROWS, gl.to_tensor(HALF)
    if GRADIENT == QUERIES:
        run = scheduler.first_run(table, sizes, tile.sequence, tile.q_start, tile.head)
        row = own + wgmma.row_index(ROWS)
        senders = scheduler.key_blocks(own, ROWS, tile.q_len, tile.k_len, walk.shift, sizes, TILE)[1]
        if spec.RANGES:
            senders = walk.steps
        at_lse, exists = pointers(statistics_data, run, row), (row < tile.q_len) & (senders > 0)
        row_lse, delta = gl.load(at_lse, exists, float("inf"))[:, None], gl.load(at_lse + RUN, exists, 0.0)[:, None]
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        token, _, partial = _visit(walk, sizes, n, GRADIENT, spec)
        count = tile.q_len + token if spec.RANGES else token  # for `resident`: its sign must not be provable
        first, second = stage(shared.first.buffers, n), stage(shared.second.buffers, n)
        wait(shared.first.full, n)
        if GRADIENT == VALUES:  # behind the matmul, this would wait for it to have read its operands
            row_lse = stage(shared.statistics, n).slice(0, ROWS).load(weights.COLUMNS)[None, :]
        else:
            wait(shared.second.full, n)
            grad_weights = heads.start_scores(pipeline.resident(shared.own[1], half, count), second, spec.VALUE_WIDTH)
        scores = heads.start_scores(pipeline.resident(shared.own[0], half, count), first, spec.HEAD_WIDTH)
        sync_warps()  # or the compiler adds one where it costs time
        if GRADIENT == QUERIES:
            gap = own + walk.shift - token
            edges = gap - sizes.left, gap + sizes.right, ROWS, tile.k_len - token
        else:
            gap = own - walk.shift - token
            edges = gap - sizes.right, gap + sizes.left, ROWS if workspace is None else tile.k_len - own, ROWS
        if GRADIENT == KEYS:
            row_lse = stage(shared.statistics, n).slice(0, ROWS).load(weights.COLUMNS)[None, :]
        if GRADIENT != VALUES:
            grad_kept = warpgroup_mma_wait(heads.parts(spec.HEAD_WIDTH), deps=[grad_weights])
            release(shared.second, n)
            if GRADIENT == KEYS:
                delta = stage(shared.statistics, n).slice(ROWS, ROWS).load(weights.COLUMNS)[None, :]
            grad_kept -= delta
        x = warpgroup_mma_wait(0, deps=[scores])
        if GRADIENT == VALUES:
            release(shared.first, n)
        words = _ranges(mask_blocks, tile, own, token, GRADIENT) if spec.RANGES else None
        kept, sloped = weights.recompute(x, row_lse, None, edges, mask_blocks, words, partial, scales, spec, grad.dtype)
        if GRADIENT == VALUES:
            wait(shared.second.full, n)
        left = wgmma.operand(kept if GRADIENT == VALUES else sloped * grad_kept, grad.dtype, acc[0].shape[1])
        running = heads.accumulate(left, second if GRADIENT == VALUES else first, acc, WIDTH)
        if workspace is not None:
            ds_workspace.write(workspace, walk.entry + n, HALF, sloped.to(grad.dtype))
        acc = heads.finish(running, (left,))
        release(shared.second if GRADIENT == VALUES else shared.first, n)
    result = heads.joined(acc, D)
    _write(grad, result if GRADIENT == VALUES else result * scales.gradient, tile, shared, GRADIENT == QUERIES, HALF)


@gluon.jit
def _run(
    grad: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    workspace: DsWorkspace,
    statistics_data: gl.tensor,
    table: gl.tensor,
    mask_blocks: MaskBlocks,
    sizes: Sizes,
    scales: Scales,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    if workspace is not None and GRADIENT == KEYS:
        _consume_workspace(grad, v, workspace, scales, walk, shared, spec, HALF)
    else:
        _consume(
            grad, workspace, statistics_data, table, mask_blocks, sizes, scales, walk, shared, GRADIENT, spec, HALF
        )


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
    statistics: tma.tensor_descriptor,
    statistics_data: gl.tensor,
    workspace: DsWorkspace,
    table: gl.tensor,
    mask_blocks: MaskBlocks,
    sizes: Sizes,
    scales: Scales,
    GRADIENT: gl.constexpr,
    spec: Config,
) -> None:
    """`statistics` describes `statistics_data`."""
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
        if spec.RANGES:
            start, length = (tile.q_start, tile.k_len) if GRADIENT == QUERIES else (tile.k_start, tile.q_len)
            count, listed = masks.list_of(mask_blocks, tile, tile.head, start, tile.first)
            first, count = count * 0, masks.steps_of(count, listed, length, ROWS)
        steps, entry = count if GRADIENT == QUERIES else count * sizes.group, count * 0
        if workspace is not None:
            noted = ds_workspace.start_of(workspace, table, sizes, tile, tile.head, tile.first)
            if GRADIENT == VALUES:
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
            gl.allocate_shared_memory(gl.float32, [2, 2 * ROWS], tma_copy.FLOATS),
        )
        fence_async_shared()
        gl.warp_specialize(
            [
                (
                    _run,
                    (
                        grad,
                        v,
                        workspace,
                        statistics_data,
                        table,
                        mask_blocks,
                        sizes,
                        scales,
                        walk,
                        shared,
                        GRADIENT,
                        spec,
                        gl.constexpr(0),
                    ),
                ),
                (
                    _run,
                    (
                        grad,
                        v,
                        workspace,
                        statistics_data,
                        table,
                        mask_blocks,
                        sizes,
                        scales,
                        walk,
                        shared,
                        GRADIENT,
                        spec,
                        gl.constexpr(1),
                    ),
                ),
                (_produce, (own, streamed, statistics, table, sizes, walk, shared, GRADIENT, spec)),
            ],
            [4, 1],
            [240, 24],
        )
