"""The backward up to head size 128: all three gradients in one pass, with one persistent program for each SM.

A program keeps a tile of 128 keys and values in shared memory, and a producer warp (`backward_producer`) streams
queries and the output's gradient past them. Two consumer warpgroups, here, accumulate dk and dv for 64 keys each. Each
has a writer warp (`reduction`), which adds its part of dq to those of other programs.

Scores are `[keys, queries]`, so that the weights and their gradient feed the next matmuls from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from anyattn.kernels.hopper import (
    backward_producer,
    heads,
    options,
    pipeline,
    reduction,
    scheduler,
    tma_copy,
    weights,
    wgmma,
)
from anyattn.kernels.hopper.arguments import ROWS, TILE, BackwardSplit, Config, MaskBlocks, Scales, Sizes, Strided
from anyattn.kernels.hopper.backward_producer import COMMANDS, EDGE, ENDED, ENDINGS, ENDS, IDLE, KEY, Shared
from anyattn.kernels.hopper.options import Place, Terms
from anyattn.kernels.hopper.pipeline import Pipeline, paired, release, signal, stage, wait
from anyattn.kernels.hopper.preprocess import DELTA, LSE
from anyattn.kernels.hopper.reduction import Staging
from anyattn.kernels.hopper.tma_copy import SWIZZLED


class _Given(NamedTuple):
    mask_blocks: MaskBlocks
    terms: Terms
    scales: Scales
    right: Any


class _Counts(NamedTuple):
    t: Any
    n: Any
    m: Any
    c: Any


@gluon.jit
def _state(shared: Shared, c: gl.tensor) -> gl.tensor:
    wait(shared.commands_full, c)
    return pipeline.read_message(shared.commands, c)[0]


@gluon.jit
def _start_queries(k: gl.shared_memory_descriptor, shared: Shared, n: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    """This warpgroup's piece of step `n`'s query gradient, from both warpgroups' score gradients."""
    grad_scores = stage(shared.grad_scores, n)
    if k.shape[1] == ROWS:
        pending = wgmma.start(grad_scores.slice(HALF * ROWS, ROWS, 1).permute((1, 0)), k)
    else:
        pending = wgmma.start(grad_scores.permute((1, 0)), k.slice(HALF * ROWS, ROWS, 1))
    return pending


@gluon.jit
def _place(where: gl.tuple, HALF: gl.constexpr, CHUNK: gl.constexpr) -> Place:
    query, key, head, sequence = where
    queries, keys = wgmma.column_index(ROWS)[None, :], wgmma.row_index(ROWS)[:, None]
    return Place(sequence, head, query + CHUNK * ROWS, queries, key + HALF * ROWS, keys)


@gluon.jit
def _step(
    accs: gl.tuple,
    counts: _Counts,
    behind: gl.tensor,
    given: _Given,
    key_noise: gl.tuple,
    shared: Shared,
    staging: Staging,
    spec: Config,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
    MASK: gl.constexpr,
) -> gl.tuple:
    """The query gradient trails by a step, whose action is `behind`, so that the warpgroups can drift apart.

    `accs` is the parts of dk, and then those of dv.
    """
    CHUNKS: gl.constexpr = spec.BLOCK // ROWS  # more queries at a time would spill
    K_PARTS: gl.constexpr = heads.parts(spec.HEAD_WIDTH)
    PARTS: gl.constexpr = len(accs)
    t, n, m, c = counts
    k, v = pipeline.resident(shared.k.buffers, t, n), pipeline.resident(shared.v.buffers, t, n)
    wait(shared.q.full, n)
    running: gl.tuple = ()
    where = pipeline.read_message(shared.commands, c)[4:]
    for chunk in gl.static_range(CHUNKS):
        at: gl.tuple = _place(where, HALF, chunk) if len(where) > 0 else None
        q, grad_out = paired(shared.q, n, 0).slice(chunk * ROWS, ROWS), paired(shared.q, n, 1).slice(chunk * ROWS, ROWS)
        statistics = stage(shared.statistics, n)
        if CHUNKS == 1:  # behind the matmuls, these would wait for both to have read their operands
            state, low, high, word = pipeline.read_message(shared.commands, c)[:4]
            row_lse = weights.statistic(statistics, LSE, 0, spec)
        scores = heads.start_scores(k.slice(HALF * ROWS, ROWS), q, spec.HEAD_WIDTH)
        grad_weights = heads.start_scores(v.slice(HALF * ROWS, ROWS), grad_out, spec.VALUE_WIDTH)
        if CHUNKS > 1:
            state, low, high, word = pipeline.read_message(shared.commands, c)[:4]
            row_lse = weights.statistic(statistics, LSE, chunk * ROWS, spec)
        if not MASK or not (spec.BITS or (spec.RANGES or spec.BIAS_ROWS)):
            words = None
        elif spec.BIAS_ROWS:
            words = word, chunk * ROWS + at.queries, HALF * ROWS + at.keys
        elif spec.RANGES:
            words = word + HALF, at.keys, at.query + at.queries
        else:
            words = wgmma.load_bits(given.mask_blocks.bits, word, 2 * chunk, HALF * ROWS, 1, ROWS)
        if chunk == 0:
            x = warpgroup_mma_wait(PARTS - K_PARTS, deps=[scores])
        else:
            done = warpgroup_mma_wait(PARTS - K_PARTS, deps=(scores,) + running)  # noqa: RUF005
            x, accs = done[0], done[1 : 1 + PARTS]
        edges = low + (HALF - chunk) * ROWS, high + (HALF - chunk) * ROWS, state // KEY - HALF * ROWS, ROWS
        partial = word >= 0 if given.mask_blocks is not None and MASK else False
        alibi = None if given.terms.slopes is None else (at.head.to(gl.float32, bitcast=True), edges[0] + given.right)
        kept, sloped = weights.recompute(
            x,
            row_lse,
            alibi,
            weights.noise_of(statistics, chunk * ROWS, key_noise, spec),
            given.terms.gains,
            at,
            edges if MASK else None,
            given.mask_blocks,
            words,
            partial,
            given.scales,
            spec,
            k.dtype,
        )
        delta = weights.statistic(statistics, DELTA, chunk * ROWS, spec)
        kept = wgmma.operand(
            kept if given.terms.noise is None else weights.unless_dropped(kept),
            k.dtype,
            heads.main_part(spec.VALUE_WIDTH),
        )
        grad_kept = warpgroup_mma_wait(0, deps=[grad_weights])
        if given.terms.noise is None:
            grad_scores = (sloped * (grad_kept - delta)).to(k.dtype)
        else:
            grad_scores = (weights.unless_dropped(sloped) * grad_kept - gl.abs(sloped) * delta).to(k.dtype)
        passed = wgmma.operand(grad_scores, k.dtype, heads.main_part(spec.HEAD_WIDTH))
        if CHUNKS == 1 and not FIRST:
            wait(shared.grad_scores_full, n - 1)
        if chunk == CHUNKS - 1 and not FIRST:
            grad_q = _start_queries(k, shared, n - 1, HALF)
        values = heads.accumulate(kept, grad_out, accs[K_PARTS:], spec.VALUE_WIDTH)
        running = heads.accumulate(passed, q, accs[:K_PARTS], spec.HEAD_WIDTH) + values + (kept, passed)
        if chunk < CHUNKS - 1 and not FIRST:
            wait(shared.grad_scores_full, n - 1)
        stage(shared.grad_scores, n).slice(HALF * ROWS, ROWS).slice(chunk * ROWS, ROWS, 1).store(grad_scores)
    if FIRST:
        fence_async_shared()
    else:
        reduction.fill(staging, m - 1, behind, warpgroup_mma_wait(PARTS, deps=[grad_q]), given.scales.gradient, k.dtype)
        reduction.dispatch(staging)
    signal(shared.grad_scores_full, n)
    following = _state(shared, c + 1)
    accs = warpgroup_mma_wait(0, deps=running)[:PARTS]
    release(shared.q, n)
    return accs, state & 3, following


@gluon.jit
def _idle_step(counts: _Counts, behind: gl.tensor, scales: Scales, shared: Shared, staging: Staging) -> gl.tuple:
    """`_step` of the second warpgroup, when no query sees its keys."""
    t, n, m, c = counts
    k, state = pipeline.resident(shared.k.buffers, t, n), pipeline.read_message(shared.commands, c)[0]
    wait(shared.q.full, n)
    release(shared.q, n)
    wait(shared.grad_scores_full, n - 1)
    grad_q = _start_queries(k, shared, n - 1, 1)
    stage(shared.grad_scores, n).slice(ROWS, ROWS).store(wgmma.zeros(ROWS).to(k.dtype))
    reduction.fill(staging, m - 1, behind, warpgroup_mma_wait(0, deps=[grad_q]), scales.gradient, k.dtype)
    reduction.dispatch(staging)
    signal(shared.grad_scores_full, n)
    return state & 3, _state(shared, c + 1)


@gluon.jit
def _write_keys(
    grads: gl.tuple,
    accs: gl.tuple,
    counts: _Counts,
    scales: Scales,
    shared: Shared,
    staging: Staging,
    HALF: gl.constexpr,
    ALONE: gl.constexpr,
) -> None:
    """Keys' gradient, then values'. The next step's place for score gradients is free to reorder the pieces in."""
    PIECES: gl.constexpr = accs[0].shape[1] // ROWS
    state, sequence, token, head = pipeline.read_message(shared.commands, counts.c)[:4]
    at, rows = tma_copy.Coords(sequence, token + HALF * ROWS, head), state // KEY - HALF * ROWS
    spare = stage(shared.grad_scores, counts.n).slice(HALF * ROWS, ROWS).slice(0, ROWS, 1)
    for which in gl.static_range(2):
        pieces = (accs[which],) if PIECES == 1 else wgmma.halves(accs[which])
        for index in gl.static_range(PIECES):
            piece = pieces[index]
            if not ALONE:
                piece = reduction.exchange(staging, counts.m + which * PIECES + index, state & 3, piece)
            if ALONE or state & 3 == reduction.FINISH:
                piece *= scales.kept if which else scales.gradient
                tma_copy.store_now(grads[which], at, rows, index * ROWS, piece, spare)


@gluon.jit
def _consume(
    grads: gl.tuple,
    given: _Given,
    shared: Shared,
    staging: Staging,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    D: gl.constexpr = shared.k.buffers.shape[2]
    K_PARTS: gl.constexpr = heads.parts(spec.HEAD_WIDTH)
    # Steps that need no mask get a loop of their own where that has measured faster.
    SPLIT: gl.constexpr = D == ROWS
    IDLES: gl.constexpr = HALF == 1 and not SPLIT
    SORTED_BY: gl.constexpr = ENDS + EDGE if SPLIT else ENDS + IDLE if IDLES else ENDS
    t, n, m, c = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    state, scales = _state(shared, c), given.scales
    while state != reduction.STOP + ENDS:
        accs, piece = heads.zeros(spec.HEAD_WIDTH) + heads.zeros(spec.VALUE_WIDTH), wgmma.zeros(ROWS)
        behind, stepping = state, state & ENDS == 0
        if stepping:
            key_noise: gl.tuple = ()
            if given.terms.noise is not None:
                at, noise = _place(pipeline.read_message(shared.commands, c)[4:], HALF, 0), given.terms.noise
                key_noise = options.key_noise(noise, at.sequence, at.key, at.keys), noise.threshold
            wait(shared.v.full, t)
            wait(shared.k.full, t)
            accs, behind, state = _step(
                accs, _Counts(t, n, m, c), behind, given, key_noise, shared, staging, spec, HALF, True, True
            )
            while state & ENDS == 0:
                for edge in gl.static_range(0 if SPLIT else 1, 2):
                    while state & SORTED_BY == edge * EDGE & SORTED_BY:
                        n, m, c = n + 1, m + 1, c + 1
                        accs, behind, state = _step(
                            accs,
                            _Counts(t, n, m, c),
                            behind,
                            given,
                            key_noise,
                            shared,
                            staging,
                            spec,
                            HALF,
                            False,
                            edge,
                        )
                if IDLES:
                    while state & IDLE != 0:
                        n, m, c = n + 1, m + 1, c + 1
                        behind, state = _idle_step(_Counts(t, n, m, c), behind, scales, shared, staging)
            release(shared.v, t)
            wait(shared.grad_scores_full, n)
            grad_q = _start_queries(pipeline.resident(shared.k.buffers, t, n), shared, n, HALF)
            piece = warpgroup_mma_wait(0, deps=[grad_q])
            release(shared.k, t)
            t, n, c = t + 1, n + 1, c + 1
        results = heads.joined(accs[:K_PARTS], D), heads.joined(accs[K_PARTS:], D)
        # The staging buffer is still busy with the piece before the last, so what does not need it goes first.
        if state & 3 == reduction.ALONE:
            _write_keys(grads, results, _Counts(t, n, m, c), scales, shared, staging, HALF, True)
        if stepping:
            reduction.fill(staging, m, behind, piece, scales.gradient, shared.k.buffers.dtype)
            reduction.dispatch(staging)
            m += 1
        if state & 3 != reduction.ALONE:
            _write_keys(grads, results, _Counts(t, n, m, c), scales, shared, staging, HALF, False)
            m += 2 * D // ROWS
        pipeline.hand_back(ENDED, ENDINGS, c - n)
        c += 1
        state = _state(shared, c)


@gluon.jit
def attention_backward(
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
    counters: gl.tensor,
    mask_blocks: MaskBlocks,
    terms: Terms,
    sizes: Sizes,
    split: BackwardSplit,
    scales: Scales,
    spec: Config,
) -> None:
    """`counters` are zeros: the work ids', then the slots'."""
    M: gl.constexpr = spec.BLOCK
    D: gl.constexpr = k.block_shape[len(k.block_shape) - 1]
    WIDE: gl.constexpr = D > ROWS
    TILES: gl.constexpr = 1 if WIDE else 2
    STAGES: gl.constexpr = 3 if WIDE and terms.noise is None else 2  # the noise takes the last of shared memory
    PLAIN: gl.constexpr = (terms.slopes is None and terms.gains is None) and (terms.noise is None and not spec.RANGES)
    FREE: gl.constexpr = ENDED + ENDINGS  # numbered barriers
    shared = Shared(
        Pipeline(gl.allocate_shared_memory(q.dtype, [TILES, TILE, D], SWIZZLED), pipeline.barriers(TILES, 1), FREE + 3),
        Pipeline(gl.allocate_shared_memory(q.dtype, [1, TILE, D], SWIZZLED), pipeline.barriers(1, 1), FREE + 2),
        Pipeline(
            gl.allocate_shared_memory(q.dtype, [2 * STAGES, M, D], SWIZZLED), pipeline.barriers(STAGES, 1), FREE + 5
        ),
        gl.allocate_shared_memory(gl.float32, [STAGES, statistics.block_shape[2] * M], tma_copy.FLOATS),
        gl.allocate_shared_memory(q.dtype, [2, TILE, M], SWIZZLED),
        pipeline.barriers(2, 2),
        pipeline.new_messages(COMMANDS, 4 if PLAIN else 8),
        pipeline.barriers(COMMANDS, 1),
        pipeline.barriers(1, 1) if spec.SPOILED else None,
    )
    sends = pipeline.queue(8, 8, 2)
    upper = Staging(
        gl.allocate_shared_memory(gl.float32, slots.block_shape, slots.layout), pipeline.barriers(1, 1), FREE
    )
    lower = Staging(
        gl.allocate_shared_memory(gl.float32, slots.block_shape, slots.layout), pipeline.barriers(1, 1), FREE + 1
    )
    sizes, split = scheduler.as_int32(sizes), BackwardSplit(*[field.to(gl.int32) for field in split])
    given = _Given(mask_blocks, terms, scales, sizes.right)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, ((grad_k, grad_v), given, shared, upper, spec, gl.constexpr(0))),
            (_consume, ((grad_k, grad_v), given, shared, lower, spec, gl.constexpr(1))),
            (
                backward_producer.produce,
                (
                    q,
                    k,
                    v,
                    grad_out,
                    statistics,
                    table,
                    counters,
                    mask_blocks,
                    terms.slopes,
                    sizes,
                    split,
                    shared,
                    sends,
                    spec,
                ),
            ),
            (reduction.write, (grad_q, slots, spent, counters + 1, sends, upper, gl.constexpr(0), WIDE)),
            (reduction.write, (grad_q, slots, spent, counters + 1, sends, lower, gl.constexpr(1), WIDE)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
