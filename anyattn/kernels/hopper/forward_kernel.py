"""The forward. Two warpgroups each multiply half of a tile's rows, following the loader's notes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from anyattn.kernels.hopper import copies, forward_loader, pipeline, products, softmax
from anyattn.kernels.hopper.arguments import ROWS, TILE, Cells, Scales, Sizes, Spec, Strided
from anyattn.kernels.hopper.copies import FAR, SWIZZLED, Place
from anyattn.kernels.hopper.forward_loader import Shared
from anyattn.kernels.hopper.last_wave import Cut
from anyattn.kernels.hopper.pipeline import Ring, paired, release, stage, wait
from anyattn.kernels.hopper.primitives import settle, sync_warps, tanh
from anyattn.kernels.portable.scores import INFINITY


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, shared: Shared, n: gl.tensor) -> gl.tensor:
    wait(shared.k.full, n)
    return products.start(q, stage(shared.k.buffers, n).permute((1, 0)))


@gluon.jit
def _start_values(weights: gl.tensor, shared: Shared, n: gl.tensor, total: gl.tensor) -> gl.tensor:
    wait(shared.v.full, n)
    return warpgroup_mma(weights, stage(shared.v.buffers, n), total, is_async=True)


@gluon.jit
def _capped_scores(
    scores: gl.tensor, scales: Scales, shared: Shared, n: gl.tensor, spec: Spec, LATER: gl.constexpr
) -> gl.tensor:
    """Waits for block `n`'s products, with `LATER` products left running."""
    x = warpgroup_mma_wait(LATER, deps=[scores])
    release(shared.k, n)
    return tanh(x * scales.tanh) if spec.SOFTCAP else x


@gluon.jit
def _masked_scores(
    scores: gl.tensor,
    cells: Cells,
    scales: Scales,
    shared: Shared,
    n: gl.tensor,
    spec: Spec,
    HALF: gl.constexpr,
    LATER: gl.constexpr,
) -> gl.tuple:
    """Also gives how many of the next blocks need no mask."""
    N: gl.constexpr = spec.BLOCK
    right, left, last, word, clear = pipeline.read_note(shared.block_notes, n)[:5]
    edge = gl.minimum(right + HALF * ROWS // spec.FOLD, last) < N - 1
    left_edge = left + (HALF * ROWS + ROWS - 1) // spec.FOLD > 0
    partial = word >= 0 if cells is not None else False
    if cells is not None:
        words = products.load_bits(cells.bits, word, 0, HALF * ROWS, spec.FOLD, N)
    x = _capped_scores(scores, scales, shared, n, spec, LATER)
    if edge | left_edge | partial:
        token = (HALF * ROWS + products.row_index(N)) // spec.FOLD
        if edge:
            x = gl.where(products.between(None, gl.minimum(right + token, last), N), x, -INFINITY)
        if left_edge:
            x = gl.where(products.between(left + token, None, N), x, -INFINITY)
        if cells is not None and partial:
            x = gl.where(products.has_bits(words, N), x, -INFINITY)
    return x, clear


@gluon.jit
def _advance(
    x: gl.tensor,
    weights: gl.tensor,
    values: gl.tensor,
    top: gl.tensor,
    mass: gl.tensor,
    scales: Scales,
    shared: Shared,
    n: gl.tensor,
    SETTLE: gl.constexpr,
) -> gl.tuple:
    """The new weights, total, top and mass, from the next block's scores and block `n`'s running product."""
    x, top, mass, shrink = softmax.advance(x, top, mass, scales.logits)
    if SETTLE:
        settle(mass)
    total, _ = warpgroup_mma_wait(0, deps=[values, weights])
    release(shared.v, n)
    return products.operand(x, weights.dtype, total.shape[1]), softmax.times(total, shrink), top, mass


@gluon.jit
def _normalizer(
    lse: gl.tensor,
    sinks: gl.tensor,
    cut: Cut,
    sizes: Sizes,
    at: Place,
    top: gl.tensor,
    mass: gl.tensor,
    scales: Scales,
    spec: Spec,
    HALF: gl.constexpr,
    PACKED: gl.constexpr,
) -> gl.tensor:
    """Stores the rows' LSE, and gives what their totals are multiplied by."""
    row = products.row_index(spec.BLOCK)
    token, head = at.token + row // spec.FOLD, at.head + row % spec.FOLD
    factor, natural = softmax.finish(top, mass, sinks, head, scales.logits)
    if PACKED:
        gl.store(lse + head * sizes.q_len + (token - FAR + at.outer), natural, token < FAR)
    elif cut is not None and at.outer < 0:
        gl.store(cut.lses + ~at.outer * TILE + HALF * ROWS + row, natural)
    else:
        gl.store(lse + (at.outer * sizes.heads + head) * sizes.q_len + token, natural, token < sizes.q_len)
    return factor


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
    cut: Cut,
    sizes: Sizes,
    scales: Scales,
    shared: Shared,
    staging: gl.shared_memory_descriptor,
    spec: Spec,
    HALF: gl.constexpr,
) -> None:
    """Each step starts `q @ k[n]` and `weights @ v[n - 1]` together, and runs the first's softmax under the second.

    That holds from one tile to the next as well, so the pipeline never drains.
    """
    D: gl.constexpr = shared.v.buffers.shape[2]
    t, n = gl.to_tensor(0), gl.to_tensor(0)
    wait(shared.q.full, t)
    tile, q = pipeline.read_note(shared.tile_notes, t), paired(shared.q, t, HALF)
    x, clear = _masked_scores(_start_scores(q, shared, n), cells, scales, shared, n, spec, HALF, 0)
    x, top, mass = softmax.weigh(x, softmax.begin(spec.BLOCK)[0], scales.logits)
    weights = products.operand(x, out.dtype, D)
    while tile[0] > 0:
        at, total = Place(tile[1], tile[2] + HALF * (ROWS // spec.FOLD), tile[3]), products.zeros(D)
        last = n + tile[0] - 1
        while n < last:
            if clear == 0:
                scores, values = _start_scores(q, shared, n + 1), _start_values(weights, shared, n, total)
                x, clear = _masked_scores(scores, cells, scales, shared, n + 1, spec, HALF, 1)
                weights, total, top, mass = _advance(x, weights, values, top, mass, scales, shared, n, True)
                n += 1
            # Even a branch that is not taken would cost these steps 5%.
            for _ in range(clear):
                scores, values = _start_scores(q, shared, n + 1), _start_values(weights, shared, n, total)
                x = _capped_scores(scores, scales, shared, n + 1, spec, 1)
                weights, total, top, mass = _advance(x, weights, values, top, mass, scales, shared, n, False)
                n += 1
            clear = gl.to_tensor(0)
        release(shared.q, t)
        wait(shared.q.full, t + 1)
        tile, q = pipeline.read_note(shared.tile_notes, t + 1), paired(shared.q, t + 1, HALF)
        scores, values = _start_scores(q, shared, n + 1), _start_values(weights, shared, n, total)
        factor = _normalizer(lse, sinks, cut, sizes, at, top, mass, scales, spec, HALF, len(out.block_shape) == 5)
        x, clear = _masked_scores(scores, cells, scales, shared, n + 1, spec, HALF, 1)
        x, top, mass = softmax.weigh(x, softmax.begin(spec.BLOCK)[0], scales.logits)
        settle(mass)
        total, _ = warpgroup_mma_wait(0, deps=[values, weights])
        release(shared.v, n)
        weights, total = products.operand(x, out.dtype, D), softmax.times(total, factor)
        if cut is not None and at.outer < 0:
            copies.store_floats(cut.outs, Place(~at.outer, HALF * ROWS, 0), ROWS, total)
        else:
            pieces = (total,) if staging.shape[1] == D else products.halves(total)
            for index in gl.static_range(gl.constexpr(len(pieces))):
                _store(out, at, index * staging.shape[1], staging, pieces[index])
        t, n = t + 1, n + 1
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
    out_rows: Strided,
    cut: Cut,
    sizes: Sizes,
    scales: Scales,
    spec: Spec,
) -> None:
    """With `cells`, `out_rows` is `out`."""
    LAST: gl.constexpr = len(k.block_shape) - 1
    D: gl.constexpr = k.block_shape[LAST]
    Q_STAGES: gl.constexpr = 256 // D
    STAGES: gl.constexpr = 4 if D == 64 else 2
    queries = gl.allocate_shared_memory(q.dtype, [2 * Q_STAGES, ROWS, D], SWIZZLED)
    keys = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, D], SWIZZLED)
    values = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, v.block_shape[LAST]], SWIZZLED)
    shared = Shared(
        Ring(queries, pipeline.barriers(Q_STAGES, 1), pipeline.barriers(Q_STAGES, 2)),
        Ring(keys, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 2)),
        Ring(values, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 2)),
        pipeline.new_notes(Q_STAGES, 4),
        pipeline.new_notes(STAGES, 8),
        None if cells is None else pipeline.barriers(1, 1),
    )
    plans = pipeline.queue(1, 16, 1)
    upper = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    lower = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (out, lse, sinks, cells, cut, sizes, scales, shared, upper, spec, gl.constexpr(0))),
            (_multiply, (out, lse, sinks, cells, cut, sizes, scales, shared, lower, spec, gl.constexpr(1))),
            (forward_loader.load, (q, k, v, cells, sizes, shared, plans, spec)),
            (forward_loader.plan, ((out_rows, lse, sinks), table, counter, cells, cut, sizes, plans, spec)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
