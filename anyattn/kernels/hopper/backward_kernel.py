"""The backward in one pass. A program owns 128 keys at a time, half to each warpgroup, and streams queries past them.

Scores are `[keys, queries]`, so that the weights and their gradient feed the next products from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from anyattn.kernels.hopper import backward_loader, copies, pipeline, products, schedule, sums
from anyattn.kernels.hopper.arguments import ROWS, TILE, Cells, Scales, Sizes, Spec, Split, Strided
from anyattn.kernels.hopper.backward_loader import ENDS, KEY, Shared
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.pipeline import Ring, paired, signal, stage, wait, wait_empty
from anyattn.kernels.hopper.primitives import tanh
from anyattn.kernels.hopper.sums import Outbox

_QUERIES = gl.constexpr(gl.SliceLayout(0, products.layout(ROWS.value)))


class _Counts(NamedTuple):
    t: Any
    n: Any
    m: Any
    c: Any


@gluon.jit
def _state(shared: Shared, c: gl.tensor) -> gl.tensor:
    wait(shared.cues.full, c)
    return pipeline.read_note(shared.cues.buffers, c)[0]


@gluon.jit
def _resident(ring: Ring, t: gl.tensor, n: gl.tensor) -> gl.shared_memory_descriptor:
    """A tile's buffer, at an address that seems to depend on `n`: operands' addresses hoisted out of a loop spill."""
    return ring.buffers.index((t & (ring.full.shape[0] - 1)) + (n >> 31))


@gluon.jit
def _start_queries(k: gl.shared_memory_descriptor, shared: Shared, n: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """This warpgroup's piece of step `n`'s query gradient, from both warpgroups' score gradients."""
    wait(shared.grad_scores.full, n)
    grad_scores = stage(shared.grad_scores.buffers, n)
    if k.shape[1] == ROWS:
        pending = products.start(grad_scores.slice(HALF * ROWS, ROWS, 1).permute((1, 0)), k)
    else:
        pending = products.start(grad_scores.permute((1, 0)), k.slice(HALF * ROWS, ROWS, 1))
    return pending


@gluon.jit
def _only(visible: gl.tensor, blocks: gl.tuple) -> gl.tuple:
    return [gl.where(visible, x, 0.0) for x in blocks]


@gluon.jit
def _weights(
    x: gl.tensor,
    level: gl.tensor,
    cue: gl.tuple,
    words: gl.tensor,
    scales: Scales,
    spec: Spec,
    KEY_FROM: gl.constexpr,
    QUERY_FROM: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """The weights, and the weights times the soft cap's slope."""
    keys, low, high = cue[0] // KEY - KEY_FROM, cue[1] + (KEY_FROM - QUERY_FROM), cue[2] + (KEY_FROM - QUERY_FROM)
    edge, far_edge = (low + ROWS - 1 > 0) | (keys < ROWS), high < ROWS - 1
    partial = cue[3] >= 0 if words is not None else False
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    weights = gl.exp2(x * scales.logits - level[None, :])
    results = (weights.to(DTYPE), weights * (1.0 - x * x)) if spec.SOFTCAP else (weights,)
    # Masking the weights, and not the scores, stops ptxas from putting their computation off until after the next wait.
    if edge | far_edge | partial:
        key = products.row_index(ROWS)
        if edge:
            results = _only(products.between(gl.where(key < keys, low + key, ROWS), None, ROWS), results)
        if far_edge:
            results = _only(products.between(None, high + key, ROWS), results)
        if words is not None and partial:
            results = _only(products.has_bits(words, ROWS), results)
    return results[0], results[len(results) - 1]


@gluon.jit
def _step(
    total_k: gl.tensor,
    total_v: gl.tensor,
    counts: _Counts,
    behind: gl.tensor,
    cells: Cells,
    scales: Scales,
    shared: Shared,
    box: Outbox,
    spec: Spec,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
) -> gl.tuple:
    """The query gradient trails by a step, whose action is `behind`, so that the warpgroups can drift apart."""
    CHUNKS: gl.constexpr = spec.BLOCK // ROWS  # more queries at a time would spill
    D: gl.constexpr = total_k.shape[1]
    t, n, m, c = counts
    k, v = _resident(shared.k, t, n), _resident(shared.v, t, n)
    wait(shared.q.full, n)
    running: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        q, grad_out = paired(shared.q, n, 0).slice(chunk * ROWS, ROWS), paired(shared.q, n, 1).slice(chunk * ROWS, ROWS)
        scores = products.start(k.slice(HALF * ROWS, ROWS), q.permute((1, 0)))
        grad_weights = products.start(v.slice(HALF * ROWS, ROWS), grad_out.permute((1, 0)))
        if chunk == 0:
            cue = pipeline.read_note(shared.cues.buffers, c)
            signal(shared.cues.empty, c)
        words = None if cells is None else products.load_bits(cells.bits, cue[3], 2 * chunk, HALF * ROWS, 1, ROWS)
        if chunk == 0:
            x = warpgroup_mma_wait(1, deps=[scores])
        else:
            x, total_k, total_v, _, _ = warpgroup_mma_wait(1, deps=(scores,) + running)  # noqa: RUF005
        statistics = stage(shared.statistics, n)
        level = statistics.slice(chunk * ROWS, ROWS).load(_QUERIES)
        kept, weights = _weights(x, level, cue, words, scales, spec, HALF * ROWS, chunk * ROWS, k.dtype)
        delta = statistics.slice(spec.BLOCK + chunk * ROWS, ROWS).load(_QUERIES)
        grad_scores = (weights * (warpgroup_mma_wait(0, deps=[grad_weights]) - delta[None, :])).to(k.dtype)
        kept, passed = products.operand(kept, k.dtype, D), products.operand(grad_scores, k.dtype, D)
        if chunk == CHUNKS - 1 and not FIRST:
            grad_q = _start_queries(k, shared, n - 1, HALF)
        values = warpgroup_mma(kept, grad_out, total_v, is_async=True)
        running = warpgroup_mma(passed, q, total_k, is_async=True), values, kept, passed
        if chunk == 0:
            wait_empty(shared.grad_scores, n)
        stage(shared.grad_scores.buffers, n).slice(HALF * ROWS, ROWS).slice(chunk * ROWS, ROWS, 1).store(grad_scores)
    fence_async_shared()
    signal(shared.grad_scores.full, n)
    if not FIRST:
        piece = warpgroup_mma_wait(2, deps=[grad_q])
        signal(shared.grad_scores.empty, n - 1)
        sums.send(box, m - 1, behind, piece, scales.gradient, k.dtype)
    following = _state(shared, c + 1)
    total_k, total_v, _, _ = warpgroup_mma_wait(0, deps=running)
    signal(shared.q.empty, n)
    return total_k, total_v, cue[0] & 3, following


@gluon.jit
def _write_keys(
    grad_k: Strided,
    grad_v: Strided,
    total_k: gl.tensor,
    total_v: gl.tensor,
    counts: _Counts,
    scales: Scales,
    shared: Shared,
    box: Outbox,
    HALF: gl.constexpr,
) -> gl.tensor:
    """Gives the new number of sends. The next step's place for score gradients is free to reorder the pieces in."""
    _, n, m, c = counts
    state, sequence, token, head = pipeline.read_note(shared.cues.buffers, c)
    action, rows = state & 3, state // KEY - HALF * ROWS
    signal(shared.cues.empty, c)
    wait_empty(shared.grad_scores, n)
    spare = stage(shared.grad_scores.buffers, n).slice(HALF * ROWS, ROWS).slice(0, ROWS, 1)
    for keys in gl.static_range(2):
        if total_k.shape[1] == ROWS:
            pieces = (total_k if keys else total_v,)
        else:
            pieces = products.halves(total_k if keys else total_v)
        for index in gl.static_range(total_k.shape[1] // ROWS):
            piece = pieces[index]
            if action != sums.ALONE:
                piece, m = sums.exchange(box, m, action, piece), m + 1
            if action >= sums.FINISH:
                piece = piece * scales.gradient if keys else piece
                at = copies.Place(sequence, token + HALF * ROWS, head)
                copies.store_now(grad_k if keys else grad_v, at, rows, index * ROWS, piece, spare)
    return m


@gluon.jit
def _multiply(
    grad_k: Strided,
    grad_v: Strided,
    cells: Cells,
    scales: Scales,
    shared: Shared,
    box: Outbox,
    spec: Spec,
    HALF: gl.constexpr,
) -> None:
    D: gl.constexpr = shared.k.buffers.shape[2]
    t, n, m, c = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    state = _state(shared, c)
    while state != sums.STOP + ENDS:
        total_k, total_v = products.zeros(D), products.zeros(D)
        if state & ENDS == 0:
            wait(shared.v.full, t)
            wait(shared.k.full, t)
            total_k, total_v, behind, state = _step(
                total_k, total_v, _Counts(t, n, m, c), state, cells, scales, shared, box, spec, HALF, True
            )
            while state & ENDS == 0:
                n, m, c = n + 1, m + 1, c + 1
                total_k, total_v, behind, state = _step(
                    total_k, total_v, _Counts(t, n, m, c), behind, cells, scales, shared, box, spec, HALF, False
                )
            signal(shared.v.empty, t)
            piece = warpgroup_mma_wait(0, deps=[_start_queries(_resident(shared.k, t, n), shared, n, HALF)])
            signal(shared.k.empty, t)
            signal(shared.grad_scores.empty, n)
            sums.send(box, m, behind, piece, scales.gradient, shared.k.buffers.dtype)
            t, n, m, c = t + 1, n + 1, m + 1, c + 1
        m = _write_keys(grad_k, grad_v, total_k, total_v, _Counts(t, n, m, c), scales, shared, box, HALF)
        c += 1
        state = _state(shared, c)


@gluon.jit
def differentiate(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    grad_q: tma.tensor_descriptor,
    slots: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    grad_k: Strided,
    grad_v: Strided,
    table: gl.tensor,
    offsets: gl.tensor,
    counters: gl.tensor,
    cells: Cells,
    sizes: Sizes,
    split: Split,
    scales: Scales,
    spec: Spec,
) -> None:
    """`counters` are zeros: the tickets', then the slots'."""
    M: gl.constexpr = spec.BLOCK
    D: gl.constexpr = k.block_shape[len(k.block_shape) - 1]
    WIDE: gl.constexpr = D > ROWS
    TILES: gl.constexpr = 1 if WIDE else 2
    STAGES: gl.constexpr = 3 if WIDE else 2
    shared = Shared(
        pipeline.ring(gl.allocate_shared_memory(q.dtype, [TILES, TILE, D], SWIZZLED), TILES, 1, 2),
        pipeline.ring(gl.allocate_shared_memory(q.dtype, [1, TILE, D], SWIZZLED), 1, 1, 2),
        pipeline.ring(gl.allocate_shared_memory(q.dtype, [2 * STAGES, M, D], SWIZZLED), STAGES, 1, 2),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * M], statistics.layout),
        pipeline.ring(gl.allocate_shared_memory(q.dtype, [2, TILE, M], SWIZZLED), 2, 2, 2),
        pipeline.ring(pipeline.new_notes(4, 4), 4, 1, 2),
        None if cells is None else pipeline.barriers(1, 1),
    )
    sends = pipeline.ring(pipeline.new_notes(8, 8), 8, 1, 2)
    upper, lower = sums.outbox(slots), sums.outbox(slots)
    sizes, split = schedule.narrowed(sizes), Split(*[field.to(gl.int32) for field in split])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (grad_k, grad_v, cells, scales, shared, upper, spec, gl.constexpr(0))),
            (_multiply, (grad_k, grad_v, cells, scales, shared, lower, spec, gl.constexpr(1))),
            (
                backward_loader.load,
                (q, k, v, grad_out, statistics, table, offsets, counters, cells, sizes, split, shared, sends, spec),
            ),
            (sums.write, (grad_q, slots, counters + 1, sends, upper, gl.constexpr(0), WIDE)),
            (sums.write, (grad_q, slots, counters + 1, sends, lower, gl.constexpr(1), WIDE)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
