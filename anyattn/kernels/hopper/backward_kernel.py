"""The backward in one pass. A program owns 128 keys at a time, half to each warpgroup, and streams queries past them.

Scores are `[keys, queries]`, so that the weights and their gradient feed the next products from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from anyattn.kernels.hopper import backward_loader, copies, pipeline, products, schedule, sums, weights
from anyattn.kernels.hopper.arguments import ROWS, TILE, Cells, Scales, Sizes, Spec, Split, Strided
from anyattn.kernels.hopper.backward_loader import CUES, EDGE, ENDED, ENDINGS, ENDS, IDLE, KEY, Shared
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.pipeline import Ring, paired, release, signal, stage, wait
from anyattn.kernels.hopper.sums import Outbox


class _Counts(NamedTuple):
    t: Any
    n: Any
    m: Any
    c: Any


@gluon.jit
def _state(shared: Shared, c: gl.tensor) -> gl.tensor:
    wait(shared.cues_full, c)
    return pipeline.read_note(shared.cues, c)[0]


@gluon.jit
def _start_queries(k: gl.shared_memory_descriptor, shared: Shared, n: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """This warpgroup's piece of step `n`'s query gradient, from both warpgroups' score gradients."""
    grad_scores = stage(shared.grad_scores, n)
    if k.shape[1] == ROWS:
        pending = products.start(grad_scores.slice(HALF * ROWS, ROWS, 1).permute((1, 0)), k)
    else:
        pending = products.start(grad_scores.permute((1, 0)), k.slice(HALF * ROWS, ROWS, 1))
    return pending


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
    MASK: gl.constexpr,
) -> gl.tuple:
    """The query gradient trails by a step, whose action is `behind`, so that the warpgroups can drift apart."""
    CHUNKS: gl.constexpr = spec.BLOCK // ROWS  # more queries at a time would spill
    D: gl.constexpr = total_k.shape[1]
    t, n, m, c = counts
    k, v = pipeline.resident(shared.k.buffers, t, n), pipeline.resident(shared.v.buffers, t, n)
    wait(shared.q.full, n)
    running: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        q, grad_out = paired(shared.q, n, 0).slice(chunk * ROWS, ROWS), paired(shared.q, n, 1).slice(chunk * ROWS, ROWS)
        statistics = stage(shared.statistics, n)
        if CHUNKS == 1:  # behind the products, these would wait for both to have read their operands
            state, low, high, word = pipeline.read_note(shared.cues, c)
            level = statistics.slice(0, ROWS).load(weights.COLUMNS)[None, :]
        scores = products.start(k.slice(HALF * ROWS, ROWS), q.permute((1, 0)))
        grad_weights = products.start(v.slice(HALF * ROWS, ROWS), grad_out.permute((1, 0)))
        if CHUNKS > 1:
            state, low, high, word = pipeline.read_note(shared.cues, c)
            level = statistics.slice(chunk * ROWS, ROWS).load(weights.COLUMNS)[None, :]
        words = (
            None if cells is None or not MASK else products.load_bits(cells.bits, word, 2 * chunk, HALF * ROWS, 1, ROWS)
        )
        if chunk == 0:
            x = warpgroup_mma_wait(1, deps=[scores])
        else:
            x, total_k, total_v, _, _ = warpgroup_mma_wait(1, deps=(scores,) + running)  # noqa: RUF005
        edges = low + (HALF - chunk) * ROWS, high + (HALF - chunk) * ROWS, state // KEY - HALF * ROWS, ROWS
        partial = False if cells is None else word >= 0
        kept, sloped = weights.recompute(x, level, edges if MASK else None, words, partial, scales, spec, k.dtype)
        delta = statistics.slice(spec.BLOCK + chunk * ROWS, ROWS).load(weights.COLUMNS)[None, :]
        kept = products.operand(kept, k.dtype, D)
        grad_scores = (sloped * (warpgroup_mma_wait(0, deps=[grad_weights]) - delta)).to(k.dtype)
        passed = products.operand(grad_scores, k.dtype, D)
        if CHUNKS == 1 and not FIRST:
            wait(shared.grad_scores_full, n - 1)
        if chunk == CHUNKS - 1 and not FIRST:
            grad_q = _start_queries(k, shared, n - 1, HALF)
        values = warpgroup_mma(kept, grad_out, total_v, is_async=True)
        running = warpgroup_mma(passed, q, total_k, is_async=True), values, kept, passed
        if chunk < CHUNKS - 1 and not FIRST:
            wait(shared.grad_scores_full, n - 1)
        stage(shared.grad_scores, n).slice(HALF * ROWS, ROWS).slice(chunk * ROWS, ROWS, 1).store(grad_scores)
    if FIRST:
        fence_async_shared()
    else:
        sums.fill(box, m - 1, behind, warpgroup_mma_wait(2, deps=[grad_q]), scales.gradient, k.dtype)
        sums.dispatch(box)
    signal(shared.grad_scores_full, n)
    following = _state(shared, c + 1)
    total_k, total_v, _, _ = warpgroup_mma_wait(0, deps=running)
    release(shared.q, n)
    return total_k, total_v, state & 3, following


@gluon.jit
def _idle_step(counts: _Counts, behind: gl.tensor, scales: Scales, shared: Shared, box: Outbox) -> gl.tuple:
    """`_step` of the second warpgroup, when no query sees its keys."""
    t, n, m, c = counts
    k, state = pipeline.resident(shared.k.buffers, t, n), pipeline.read_note(shared.cues, c)[0]
    wait(shared.q.full, n)
    release(shared.q, n)
    wait(shared.grad_scores_full, n - 1)
    grad_q = _start_queries(k, shared, n - 1, 1)
    stage(shared.grad_scores, n).slice(ROWS, ROWS).store(products.zeros(ROWS).to(k.dtype))
    sums.fill(box, m - 1, behind, warpgroup_mma_wait(0, deps=[grad_q]), scales.gradient, k.dtype)
    sums.dispatch(box)
    signal(shared.grad_scores_full, n)
    return state & 3, _state(shared, c + 1)


@gluon.jit
def _write_keys(
    grads: gl.tuple,
    totals: gl.tuple,
    counts: _Counts,
    scales: Scales,
    shared: Shared,
    box: Outbox,
    HALF: gl.constexpr,
    ALONE: gl.constexpr,
) -> None:
    """Keys' gradient, then values'. The next step's place for score gradients is free to reorder the pieces in."""
    PIECES: gl.constexpr = totals[0].shape[1] // ROWS
    state, sequence, token, head = pipeline.read_note(shared.cues, counts.c)
    at, rows = copies.Place(sequence, token + HALF * ROWS, head), state // KEY - HALF * ROWS
    spare = stage(shared.grad_scores, counts.n).slice(HALF * ROWS, ROWS).slice(0, ROWS, 1)
    for which in gl.static_range(2):
        pieces = (totals[which],) if PIECES == 1 else products.halves(totals[which])
        for index in gl.static_range(PIECES):
            piece = pieces[index]
            if not ALONE:
                piece = sums.exchange(box, counts.m + which * PIECES + index, state & 3, piece)
            if ALONE or state & 3 == sums.FINISH:
                piece = piece if which else piece * scales.gradient
                copies.store_now(grads[which], at, rows, index * ROWS, piece, spare)


@gluon.jit
def _multiply(
    grads: gl.tuple, cells: Cells, scales: Scales, shared: Shared, box: Outbox, spec: Spec, HALF: gl.constexpr
) -> None:
    D: gl.constexpr = shared.k.buffers.shape[2]
    # Steps that need no mask get a loop of their own where that has measured faster.
    SPLIT: gl.constexpr = D == ROWS
    IDLES: gl.constexpr = HALF == 1 and not SPLIT
    SORTED_BY: gl.constexpr = ENDS + EDGE if SPLIT else ENDS + IDLE if IDLES else ENDS
    t, n, m, c = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    state = _state(shared, c)
    while state != sums.STOP + ENDS:
        total_k, total_v, piece = products.zeros(D), products.zeros(D), products.zeros(ROWS)
        behind, stepping = state, state & ENDS == 0
        if stepping:
            wait(shared.v.full, t)
            wait(shared.k.full, t)
            total_k, total_v, behind, state = _step(
                total_k, total_v, _Counts(t, n, m, c), behind, cells, scales, shared, box, spec, HALF, True, True
            )
            while state & ENDS == 0:
                for edge in gl.static_range(0 if SPLIT else 1, 2):
                    while state & SORTED_BY == edge * EDGE & SORTED_BY:
                        n, m, c = n + 1, m + 1, c + 1
                        total_k, total_v, behind, state = _step(
                            total_k,
                            total_v,
                            _Counts(t, n, m, c),
                            behind,
                            cells,
                            scales,
                            shared,
                            box,
                            spec,
                            HALF,
                            False,
                            edge,
                        )
                if IDLES:
                    while state & IDLE != 0:
                        n, m, c = n + 1, m + 1, c + 1
                        behind, state = _idle_step(_Counts(t, n, m, c), behind, scales, shared, box)
            release(shared.v, t)
            wait(shared.grad_scores_full, n)
            grad_q = _start_queries(pipeline.resident(shared.k.buffers, t, n), shared, n, HALF)
            piece = warpgroup_mma_wait(0, deps=[grad_q])
            release(shared.k, t)
            t, n, c = t + 1, n + 1, c + 1
        # The staging buffer is still busy with the piece before the last, so what does not need it goes first.
        if state & 3 == sums.ALONE:
            _write_keys(grads, (total_k, total_v), _Counts(t, n, m, c), scales, shared, box, HALF, True)
        if stepping:
            sums.fill(box, m, behind, piece, scales.gradient, shared.k.buffers.dtype)
            sums.dispatch(box)
            m += 1
        if state & 3 != sums.ALONE:
            _write_keys(grads, (total_k, total_v), _Counts(t, n, m, c), scales, shared, box, HALF, False)
            m += 2 * D // ROWS
        pipeline.hand_back(ENDED, ENDINGS, c - n)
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
    spent: gl.tensor,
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
    FREE: gl.constexpr = ENDED + ENDINGS  # numbered barriers
    shared = Shared(
        Ring(gl.allocate_shared_memory(q.dtype, [TILES, TILE, D], SWIZZLED), pipeline.barriers(TILES, 1), FREE + 3),
        Ring(gl.allocate_shared_memory(q.dtype, [1, TILE, D], SWIZZLED), pipeline.barriers(1, 1), FREE + 2),
        Ring(gl.allocate_shared_memory(q.dtype, [2 * STAGES, M, D], SWIZZLED), pipeline.barriers(STAGES, 1), FREE + 5),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * M], copies.FLOATS),
        gl.allocate_shared_memory(q.dtype, [2, TILE, M], SWIZZLED),
        pipeline.barriers(2, 2),
        pipeline.new_notes(CUES, 4),
        pipeline.barriers(CUES, 1),
        None if cells is None else pipeline.barriers(1, 1),
    )
    sends = pipeline.queue(8, 8, 2)
    upper = Outbox(
        gl.allocate_shared_memory(gl.float32, slots.block_shape, slots.layout), pipeline.barriers(1, 1), FREE
    )
    lower = Outbox(
        gl.allocate_shared_memory(gl.float32, slots.block_shape, slots.layout), pipeline.barriers(1, 1), FREE + 1
    )
    sizes, split = schedule.narrowed(sizes), Split(*[field.to(gl.int32) for field in split])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, ((grad_k, grad_v), cells, scales, shared, upper, spec, gl.constexpr(0))),
            (_multiply, ((grad_k, grad_v), cells, scales, shared, lower, spec, gl.constexpr(1))),
            (
                backward_loader.load,
                (q, k, v, grad_out, statistics, table, offsets, counters, cells, sizes, split, shared, sends, spec),
            ),
            (sums.write, (grad_q, slots, spent, counters + 1, sends, upper, gl.constexpr(0), WIDE)),
            (sums.write, (grad_q, slots, spent, counters + 1, sends, lower, gl.constexpr(1), WIDE)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
