"""The backward for head sizes above 128, where a warpgroup has registers for one gradient only.

Each gradient takes a pass. A program owns 128 queries or keys, half to each warpgroup, and streams the others past
them. Of each side's two tensors, the first makes the scores and the second the weights' gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from anyattn.kernels.hopper import copies, pipeline, products, schedule, weights
from anyattn.kernels.hopper.arguments import ROWS, TILE, Scales, Sizes
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.pipeline import Ring, release, stage, wait
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER, copy_in, sync_warps, view
from anyattn.kernels.tiles import Work

QUERIES, KEYS, VALUES = (gl.constexpr(gradient) for gradient in range(3))


class _Shared(NamedTuple):
    own: Any  # the first and the second, each as a buffer for either warpgroup
    own_full: Any
    first: Ring
    second: Ring
    statistics: Any  # of the streamed queries; they travel with the first


class _Walk(NamedTuple):
    tile: Work
    shift: Any
    top: Any  # the last streamed block, which goes first
    steps: Any


@gluon.jit
def _visit(walk: _Walk, sizes: Sizes, n: gl.tensor, GRADIENT: gl.constexpr) -> gl.tuple:
    """A step's first token, and its head."""
    if GRADIENT == QUERIES:
        block, head = walk.top - n, walk.tile.head // sizes.group
    else:
        block, head = walk.top - n // sizes.group, walk.tile.head * sizes.group + n % sizes.group
    return block * ROWS, head


@gluon.jit
def _place(
    blocks: tma.tensor_descriptor, tile: Work, token: gl.tensor, head: gl.tensor, QUERY: gl.constexpr
) -> gl.tuple:
    start, length = (tile.q_start, tile.q_len) if QUERY else (tile.k_start, tile.k_len)
    return copies.place(blocks, tile.sequence, start, length, token, head)


@gluon.jit
def _load(
    own: gl.tuple,
    streamed: gl.tuple,
    statistics: tma.tensor_descriptor,
    table: gl.tensor,
    sizes: Sizes,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
) -> None:
    tile = walk.tile
    for half in gl.static_range(2):
        at = _place(own[0], tile, tile.first + half * ROWS, tile.head, GRADIENT == QUERIES)
        for which in gl.static_range(gl.constexpr(len(shared.own))):
            copies.fetch(own[which], at, shared.own_full.index(half), shared.own[which].index(half))
    for n in range(walk.steps):
        token, head = _visit(walk, sizes, n, GRADIENT)
        rows = _place(streamed[0], tile, token, head, GRADIENT != QUERIES)
        pipeline.reclaim(shared.first, n)
        full = stage(shared.first.full, n)
        copies.fetch(streamed[0], rows, full, stage(shared.first.buffers, n))
        if GRADIENT != QUERIES:
            slot = schedule.query_slot(table, sizes, tile.sequence, tile.q_start, token, head, ROWS)
            mbarrier.expect(full, statistics.block_type.nbytes)
            copy_in(statistics, [slot * 2 * ROWS], full, stage(shared.statistics, n))
        pipeline.reclaim(shared.second, n)
        copies.fetch(streamed[1], rows, stage(shared.second.full, n), stage(shared.second.buffers, n))


@gluon.jit
def _multiply(
    grad: tma.tensor_descriptor,
    levels: gl.tensor,
    table: gl.tensor,
    sizes: Sizes,
    scales: Scales,
    walk: _Walk,
    shared: _Shared,
    GRADIENT: gl.constexpr,
    SOFTCAP: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    D: gl.constexpr = grad.block_shape[len(grad.block_shape) - 1]
    tile, total = walk.tile, products.zeros(D)
    own, half = tile.first + HALF * ROWS, gl.to_tensor(HALF)
    if GRADIENT == QUERIES:
        slot = schedule.query_slot(table, sizes, tile.sequence, tile.q_start, own, tile.head, ROWS)
        senders = schedule.key_blocks(own, ROWS, tile.q_len, tile.k_len, walk.shift, sizes, TILE)[1]
        kept_at, exists = levels + slot.to(gl.int64) * (2 * ROWS) + products.row_index(ROWS), own < tile.q_len
        exists &= senders > 0
        level, delta = gl.load(kept_at, exists, float("inf"))[:, None], gl.load(kept_at + ROWS, exists, 0.0)[:, None]
    mbarrier.wait(shared.own_full.index(HALF), 0)
    for n in range(walk.steps):
        token = _visit(walk, sizes, n, GRADIENT)[0]
        first, second = stage(shared.first.buffers, n), stage(shared.second.buffers, n)
        wait(shared.first.full, n)
        if GRADIENT != VALUES:
            wait(shared.second.full, n)
            grad_weights = products.start(pipeline.resident(shared.own[1], half, token), second.permute((1, 0)))
        scores = products.start(pipeline.resident(shared.own[0], half, token), first.permute((1, 0)))
        sync_warps()  # or the compiler adds one where it costs time
        if GRADIENT == QUERIES:
            gap = own + walk.shift - token
            edges = gap - sizes.left, gap + sizes.right, ROWS, tile.k_len - token
        else:
            gap = own - walk.shift - token
            edges = gap - sizes.right, gap + sizes.left, ROWS, ROWS
            level = stage(shared.statistics, n).slice(0, ROWS).load(weights.COLUMNS)[None, :]
        if GRADIENT != VALUES:
            grad_kept = warpgroup_mma_wait(1, deps=[grad_weights])
            release(shared.second, n)
            if GRADIENT == KEYS:
                delta = stage(shared.statistics, n).slice(ROWS, ROWS).load(weights.COLUMNS)[None, :]
            grad_kept -= delta
        x = warpgroup_mma_wait(0, deps=[scores])
        if GRADIENT == VALUES:
            release(shared.first, n)
        kept, sloped = weights.recompute(x, level, edges, None, False, scales, SOFTCAP, grad.dtype)
        if GRADIENT == VALUES:
            wait(shared.second.full, n)
        left = products.operand(kept if GRADIENT == VALUES else sloped * grad_kept, grad.dtype, D)
        running = warpgroup_mma(left, second if GRADIENT == VALUES else first, total, is_async=True)
        total, _ = warpgroup_mma_wait(0, deps=[running, left])
        release(shared.second if GRADIENT == VALUES else shared.first, n)
    staging = view(shared.own[0].index(HALF), grad.dtype, [shared.own[0].shape[2] // D, ROWS, D], SWIZZLED).index(0)
    sync_warps()
    staging.store((total if GRADIENT == VALUES else total * scales.gradient).to(grad.dtype))
    fence_async_shared()
    sync_warps()
    copies.store(grad, _place(grad, tile, own, tile.head, GRADIENT == QUERIES), 0, staging)
    tma.store_wait(0)


@gluon.jit
def _allocate(blocks: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    SIZE: gl.constexpr = blocks.block_shape[len(blocks.block_shape) - 1]
    return gl.allocate_shared_memory(blocks.dtype, [STAGES, ROWS, SIZE], SWIZZLED)


@gluon.jit
def one_gradient(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    levels: gl.tensor,
    table: gl.tensor,
    sizes: Sizes,
    scales: Scales,
    GRADIENT: gl.constexpr,
    SOFTCAP: gl.constexpr,
) -> None:
    """`statistics` describes `levels`."""
    sizes = schedule.narrowed(sizes)
    tile = schedule.draw(table, sizes, gl.program_id(0), 1, GRADIENT == QUERIES)[0]
    if (tile.q_len if GRADIENT == QUERIES else tile.k_len) > 0:
        shift = schedule.diagonal(tile.q_len, tile.k_len, sizes)
        if GRADIENT == QUERIES:
            own, streamed = (q, grad_out), (k, v)
            first, count = schedule.key_blocks(tile.first, TILE, tile.q_len, tile.k_len, shift, sizes, ROWS)
        else:
            own, streamed = (k, v), (q, grad_out)
            first, count = schedule.query_blocks(tile.first, tile.q_len, tile.k_len, shift, sizes, ROWS)
        walk = _Walk(tile, shift, first + count - 1, count if GRADIENT == QUERIES else count * sizes.group)
        SECONDS: gl.constexpr = 2 if GRADIENT == VALUES or v.block_type.nbytes < k.block_type.nbytes else 1
        shared = _Shared(
            (_allocate(own[0], 2),) if GRADIENT == VALUES else (_allocate(own[0], 2), _allocate(own[1], 2)),
            pipeline.barriers(2, 1 if GRADIENT == VALUES else 2),
            Ring(_allocate(streamed[0], 2), pipeline.barriers(2, 1 if GRADIENT == QUERIES else 2), FIRST_FREE_BARRIER),
            Ring(_allocate(streamed[1], SECONDS), pipeline.barriers(SECONDS, 1), FIRST_FREE_BARRIER + 2),
            gl.allocate_shared_memory(gl.float32, [2, 2 * ROWS], statistics.layout),
        )
        fence_async_shared()
        gl.warp_specialize(
            [
                (_multiply, (grad, levels, table, sizes, scales, walk, shared, GRADIENT, SOFTCAP, gl.constexpr(0))),
                (_multiply, (grad, levels, table, sizes, scales, walk, shared, GRADIENT, SOFTCAP, gl.constexpr(1))),
                (_load, (own, streamed, statistics, table, sizes, walk, shared, GRADIENT)),
            ],
            [4, 1],
            [240, 24],
        )
