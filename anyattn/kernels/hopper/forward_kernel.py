"""The forward. Two warpgroups each multiply half of a tile's rows, following the loader's notes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from anyattn.kernels.attention.scores import INFINITY, LOG2E
from anyattn.kernels.hopper import copies, forward_loader, pipeline, products
from anyattn.kernels.hopper.arguments import ROWS, Cells, Scales, Sizes, Spec
from anyattn.kernels.hopper.copies import FAR, SWIZZLED, Place
from anyattn.kernels.hopper.forward_loader import Shared
from anyattn.kernels.hopper.pipeline import Ring, paired, release, stage, wait
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER, log2, settle, sync_warps, tanh

_LOWEST = gl.constexpr(-1e36)


@gluon.jit
def _finish_scores(
    scores: gl.tensor, cells: Cells, scales: Scales, shared: Shared, n: gl.tensor, spec: Spec, HALF: gl.constexpr
) -> gl.tensor:
    """Waits for block `n`'s products, then caps and masks them."""
    N: gl.constexpr = spec.BLOCK
    right, left, last, word = pipeline.read_note(shared.block_notes, n)
    edge = gl.minimum(right + HALF * ROWS // spec.FOLD, last) < N - 1
    left_edge = left + (HALF * ROWS + ROWS - 1) // spec.FOLD > 0
    partial = word >= 0 if cells is not None else False
    if cells is not None:
        words = products.load_bits(cells.bits, word, 0, HALF * ROWS, spec.FOLD, N)
    x = warpgroup_mma_wait(1, deps=[scores])
    release(shared.k, n)
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    if edge | left_edge | partial:
        token = (HALF * ROWS + products.row_index(N)) // spec.FOLD
        if edge:
            x = gl.where(products.between(None, gl.minimum(right + token, last), N), x, -INFINITY)
        if left_edge:
            x = gl.where(products.between(left + token, None, N), x, -INFINITY)
        if cells is not None and partial:
            x = gl.where(products.has_bits(words, N), x, -INFINITY)
    return x


@gluon.jit
def _lane_sums(x: gl.tensor) -> gl.tensor:
    """Row sums, left as four partial sums, one a lane, so that the loop needs no shuffle for them."""
    return gl.sum(gl.sum(x.reshape(ROWS, x.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def _times(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _normalizer(
    lse: gl.tensor,
    sinks: gl.tensor,
    sizes: Sizes,
    at: Place,
    top: gl.tensor,
    mass: gl.tensor,
    spec: Spec,
    PACKED: gl.constexpr,
) -> gl.tensor:
    """Stores the rows' LSE, and gives what their totals are multiplied by."""
    row = products.row_index(spec.BLOCK)
    token, head = at.token + row // spec.FOLD, at.head + row % spec.FOLD
    whole, share = gl.convert_layout(gl.sum(mass, 1), top.type.layout), 1.0
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32) * LOG2E
        share, top = gl.exp2(top - gl.maximum(top, sink)), gl.maximum(top, sink)
        whole = whole * share + gl.exp2(sink - top)
    natural = (top + log2(whole)) * (1.0 / LOG2E)
    if PACKED:
        gl.store(lse + head * sizes.q_len + (token - FAR + at.outer), natural, token < FAR)
    else:
        gl.store(lse + (at.outer * sizes.heads + head) * sizes.q_len + token, natural, token < sizes.q_len)
    return gl.where(whole == 0, 0.0, share / whole)


@gluon.jit
def _store(
    out: tma.tensor_descriptor, at: Place, COLUMN: gl.constexpr, staging: gl.shared_memory_descriptor, x: gl.tensor
) -> None:
    tma.store_wait(0)
    sync_warps()
    staging.store(x.to(out.dtype))
    fence_async_shared()
    sync_warps()
    copies.store(out, at, COLUMN, staging)


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    sinks: gl.tensor,
    cells: Cells,
    sizes: Sizes,
    scales: Scales,
    shared: Shared,
    staging: gl.shared_memory_descriptor,
    spec: Spec,
    HALF: gl.constexpr,
) -> None:
    """Each step starts `q @ k[n]` and `weights @ v[n - 1]` together, and runs the first's softmax under the second.

    That holds from one tile to the next as well, so the pipeline never drains. It starts on the end of an empty tile.
    """
    N: gl.constexpr = spec.BLOCK
    D: gl.constexpr = shared.v.buffers.shape[2]
    t, n, remaining, working = gl.to_tensor(-1), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    at, total, weights = copies.nowhere(), products.zeros(D), products.operand(products.zeros(N), out.dtype, D)
    top = gl.full([ROWS], _LOWEST, gl.float32, gl.SliceLayout(1, products.layout(N)))
    mass, shrink, factor = _lane_sums(products.zeros(N)), gl.zeros_like(top), gl.zeros_like(top)
    while working:
        finished, turning = at, remaining == 0
        if turning:
            t += 1
            wait(shared.q.full, t)
            remaining, outer, token, head = pipeline.read_note(shared.tile_notes, t)
            at, working = Place(outer, token + HALF * (ROWS // spec.FOLD), head), remaining > 0
        total = _times(total, shrink)
        wait(shared.k.full, n)
        scores = products.start(paired(shared.q, t, HALF), stage(shared.k.buffers, n).permute((1, 0)))
        sync_warps()  # or the compiler adds one where it costs time
        wait(shared.v.full, n)
        values = warpgroup_mma(weights, stage(shared.v.buffers, n), total, is_async=True)
        if turning:
            factor = _normalizer(lse, sinks, sizes, finished, top, mass, spec, len(out.block_shape) == 5)
            top, mass = gl.full_like(top, _LOWEST), gl.zeros_like(mass)
        x = _finish_scores(scores, cells, scales, shared, n, spec, HALF)
        if remaining == 1:
            release(shared.q, t)
        new_top = gl.maximum(top, gl.max(x, 1) * scales.logits)
        x, shrink, top = gl.exp2(x * scales.logits - new_top[:, None]), gl.exp2(top - new_top), new_top
        mass = _times(mass, shrink) + _lane_sums(x)
        settle(mass)
        total, _ = warpgroup_mma_wait(0, deps=[values, weights])
        release(shared.v, n)
        weights = products.operand(x, out.dtype, D)
        if turning:
            pieces = (_times(total, factor),) if staging.shape[1] == D else products.halves(_times(total, factor))
            for index in gl.static_range(gl.constexpr(len(pieces))):
                _store(out, finished, index * staging.shape[1], staging, pieces[index])
            total = products.zeros(D)
        n, remaining = n + 1, remaining - 1
    tma.store_wait(0)


@gluon.jit
def attend(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    sinks: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    cells: Cells,
    sizes: Sizes,
    scales: Scales,
    spec: Spec,
) -> None:
    LAST: gl.constexpr = len(k.block_shape) - 1
    D: gl.constexpr = k.block_shape[LAST]
    Q_STAGES: gl.constexpr = 256 // D
    STAGES: gl.constexpr = 3 if D == 64 else 2
    queries = gl.allocate_shared_memory(q.dtype, [2 * Q_STAGES, ROWS, D], SWIZZLED)
    keys = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, D], SWIZZLED)
    values = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, v.block_shape[LAST]], SWIZZLED)
    shared = Shared(
        Ring(queries, pipeline.barriers(Q_STAGES, 1), FIRST_FREE_BARRIER + 2 * STAGES),
        Ring(keys, pipeline.barriers(STAGES, 1), FIRST_FREE_BARRIER),
        Ring(values, pipeline.barriers(STAGES, 1), FIRST_FREE_BARRIER + STAGES),
        pipeline.new_notes(Q_STAGES, 4),
        pipeline.new_notes(STAGES, 4),
        None if cells is None else pipeline.barriers(1, 1),
    )
    plans = pipeline.queue(1, 16, 1)
    upper = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    lower = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (out, lse, sinks, cells, sizes, scales, shared, upper, spec, gl.constexpr(0))),
            (_multiply, (out, lse, sinks, cells, sizes, scales, shared, lower, spec, gl.constexpr(1))),
            (forward_loader.load, (q, k, v, cells, sizes, shared, plans, spec)),
            (forward_loader.plan, (table, counter, cells, sizes, plans, spec)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
