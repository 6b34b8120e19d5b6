"""The short-sequence backward: all gradients in one pass with none before it, and two persistent programs on each SM.

The consumer warpgroup, here and in `backward_step`, accumulates dk and dv for a tile of 128 keys. A producer warp
(`backward_producer`) streams blocks of 64 queries past it. In `backward_helpers`, two warps compute each block's delta,
and one orders the tiles that add to a block's dq, and stores the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anyattn.kernels.hopper import fragments, pipeline, tma_copy, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, Scales, Sizes, Strided
from anyattn.kernels.hopper.pipeline import release, signal, wait
from anyattn.kernels.hopper.primitives import arrive_at
from anyattn.kernels.hopper.short import backward_helpers, backward_producer, backward_shared, biases, keys
from anyattn.kernels.hopper.short.backward_shared import (
    AWAITED,
    FEW,
    FIRST_ONLY,
    MORE,
    SECOND_ONLY,
    STEPPED,
    WARPGROUP_AND_WRITER,
    Round,
    Shared,
    Step,
    next_round,
    next_step,
)
from anyattn.kernels.hopper.short.backward_step import Cursor, Given, request_bias, run_step
from anyattn.kernels.hopper.short.biases import Learned
from anyattn.kernels.hopper.short.keys import Padding
from anyattn.kernels.hopper.tma_copy import Coords
from anyattn.kernels.portable.arguments import Dropout, Slopes, Stats


@gluon.jit
def _send_queries(
    piece: gl.tensor, slots: gl.tensor, n: gl.tensor, scale: gl.tensor, shared: Shared, spec: Config
) -> None:
    """A step's part of dq. The first turn stores it in float32, the next ones add, and the last hands on the sum."""
    step = Step(*pipeline.read_message(shared.steps, n))
    if (step.turn > 0) & (step.flags & AWAITED == 0):
        wait(shared.turn_came, n)
        piece += fragments.load(slots, step.slot, spec.HEAD_WIDTH)
    release(shared.queries, n)
    if step.flags & AWAITED != 0:
        if step.turn == 0:
            fragments.store(slots, step.slot, piece)
        else:
            wait(shared.turn_came, n)
            fragments.add(slots, step.slot, piece)
    else:
        shared.grad_scores.index(1 + pipeline.opaque_zero(n, 0)).store(
            wgmma.widened(piece * scale, ROWS).to(shared.grad_scores.dtype)
        )
        fence_async_shared()
    arrive_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))


@gluon.jit
def _steps(
    slots: gl.tensor,
    message: Round,
    t: gl.tensor,
    n: gl.tensor,
    taken: gl.tensor,
    given: Given,
    shared: Shared,
    spec: Config,
) -> gl.tuple:
    """The keys' and the values' gradients for each of two blocks, and the next `n` and `taken`."""
    accs: gl.tuple = (wgmma.zeros(spec.HEAD_WIDTH), wgmma.zeros(spec.VALUE_WIDTH))
    accs += accs
    more = message.blocks > 0
    while more:
        step = next_step(shared, n)
        at, few = Cursor(t, n, taken, step.gap, step.flags), step.flags & FEW != 0
        if step.flags & FIRST_ONLY != 0:
            if spec.NARROW and few:
                first, grad_q = run_step(accs[:2], at, given, shared, spec, ROWS // 2, 3)
            else:
                first, grad_q = run_step(accs[:2], at, given, shared, spec, ROWS, 1)
            accs = first + accs[2:]
        elif (spec.LEFT and given.bias is None) and step.flags & SECOND_ONLY != 0:
            later = Cursor(t + 1, n, taken, step.gap + ROWS, step.flags)
            second, grad_q = run_step(accs[2:], later, given, shared, spec, ROWS, 2)
            accs = accs[:2] + second
        elif spec.NARROW and few:
            accs, grad_q = run_step(accs, at, given, shared, spec, ROWS // 2, 2)
        else:
            accs, grad_q = run_step(accs, at, given, shared, spec, ROWS, 0)
        _send_queries(grad_q, slots, n, given.scales.gradient, shared, spec)
        n, taken, more = n + 1, taken + gl.where(step.flags & FIRST_ONLY != 0, 1, 2), step.flags & MORE != 0
    return accs, n, taken


@gluon.jit
def _write_keys(grads: gl.tuple, accs: gl.tuple, message: Round, sizes: Sizes, scales: Scales, shared: Shared) -> None:
    spare = shared.grad_scores.index(0)
    for half in gl.static_range(2):
        at = Coords(message.split * sizes.sequences + message.sequence, message.token + half * ROWS, message.head)
        if message.present > half * ROWS:
            for which in gl.static_range(2):
                piece = wgmma.widened(accs[2 * half + which] * (scales.kept if which else scales.gradient), ROWS)
                if grads[which].data.dtype.element_ty == gl.float32:
                    tma_copy.store_floats(grads[which], at, message.present - half * ROWS, piece)
                else:
                    tma_copy.store_now(grads[which], at, message.present - half * ROWS, 0, piece, spare)
    if grads[2] is not None and message.split < 0:  # no step meets these tokens' queries
        for head in range(message.head * sizes.group.to(gl.int32), (message.head + 1) * sizes.group.to(gl.int32)):
            for row in range(0, message.present, ROWS):
                rows = Coords(message.sequence, message.token + row, head)
                tma_copy.store_now(grads[2], rows, message.present - row, 0, wgmma.zeros(ROWS), spare)


@gluon.jit
def _consume(
    grads: gl.tuple,
    slots: gl.tensor,
    padding: Padding,
    given: Given,
    shared: Shared,
    spec: Config,
) -> None:
    """`taken` counts the blocks of a bias."""
    r, t, n, taken = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    message = next_round(shared, r)
    while message.present > 0:
        if given.bias is not None and message.blocks > 0:
            request_bias(given.bias, given.sizes, next_step(shared, n), 0)
        for use in range(t, t + message.blocks):
            wait(shared.keys.pipe.full, use)
            if padding is not None and message.holes != 0:
                for which in gl.static_range(2):
                    keys.clear_hidden(shared.keys, use, which)
        accs, n, taken = _steps(slots, message, t, n, taken, given, shared, spec)
        message = Round(*pipeline.read_message(shared.rounds.messages, r)[:7])  # it would take registers throughout
        for use in range(t, t + message.blocks):
            release(shared.keys.pipe, use)
        signal(shared.rounds.empty, r)
        _write_keys(grads, accs, message, given.sizes, given.scales, shared)
        r, t = r + 1, t + message.blocks
        message = next_round(shared, r)


@gluon.jit
def short_backward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    grad_q: tma.tensor_descriptor,
    grad_k: Strided,
    grad_v: Strided,
    stray: Strided,
    bias_blocks: tma.tensor_descriptor,
    learned: Learned,
    terms: Stats,
    slopes: Slopes,
    gains: Stats,
    lse: Stats,
    grad_lse: Stats,
    sinks: gl.tensor,
    sink_parts: Stats,
    slots: gl.tensor,
    deltas: gl.tensor,
    table: gl.tensor,
    counters: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    splits: gl.tensor,
    scales: Scales,
    spec: Config,
) -> None:
    """`sink_parts`, `deltas` and `counters` are zeros. The counters are the work ids', then the slots'.

    `stray` is `grad_q`, if tiles may be outside every sequence. With `splits`, the keys' and values' gradients are
    float32 parts, one batch after another.
    """
    blocks, grads = (q, k, v, grad_out, out), (grad_k, grad_v, stray)
    shared = backward_shared.allocate(q.dtype)
    given = Given(
        None if bias_blocks is None else (bias_blocks, biases.allocate(bias_blocks)),
        learned,
        terms,
        slopes,
        noise,
        sizes,
        scales,
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (grads, slots, padding, given, shared, spec)),
            (backward_producer.produce, (blocks, table, counters, padding, noise, sizes, splits, learned, shared)),
            (backward_helpers.preprocess, (lse, grad_lse, deltas, sinks, sink_parts, gains, noise, shared)),
            (backward_helpers.write, (grad_q, slots, counters + 1, shared, spec)),
        ],
        [1, 2, 1],
        [24, 24, 24],
    )
