"""A backward crew's warpgroup: its rounds, and the kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anyattn.kernels.hopper import copies, fragments, pipeline, products
from anyattn.kernels.hopper.arguments import ROWS, Scales, Sizes, Strided
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.crews import backward_crew, backward_loader, backward_rows, biases, keys
from anyattn.kernels.hopper.crews.backward_crew import (
    AWAITED,
    FEW,
    FIRST_ONLY,
    MORE,
    SECOND_ONLY,
    STEPPED,
    WARPGROUP_AND_WRITER,
    Crew,
    Round,
    Step,
    next_round,
    next_step,
)
from anyattn.kernels.hopper.crews.backward_step import Cursor, differentiate, request_bias, with_dropout
from anyattn.kernels.hopper.crews.biases import Learned
from anyattn.kernels.hopper.crews.keys import Padding, Spec
from anyattn.kernels.hopper.pipeline import release, signal, wait
from anyattn.kernels.hopper.primitives import arrive_at
from anyattn.kernels.portable.arguments import Dropout, Stats


@gluon.jit
def _send_queries(piece: gl.tensor, slots: gl.tensor, n: gl.tensor, scale: gl.tensor, crew: Crew) -> None:
    """A step's part of dq. The first turn stores it in float32, the next ones add, and the last hands on the sum."""
    step = Step(*pipeline.read_note(crew.steps, n))
    if step.turn > 0:
        wait(crew.turn_came, n)
    if step.flags & AWAITED != 0:
        if step.turn == 0:
            fragments.store(slots, step.slot, piece)
        else:
            fragments.add(slots, step.slot, piece)
    else:
        if step.turn > 0:
            piece += fragments.load(slots, step.slot)
        crew.grad_scores.index(1 + pipeline.nought(n, 0)).store((piece * scale).to(crew.grad_scores.dtype))
        fence_async_shared()
    arrive_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))


@gluon.jit
def _steps(
    slots: gl.tensor,
    note: Round,
    t: gl.tensor,
    n: gl.tensor,
    taken: gl.tensor,
    bias: gl.tuple,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    crew: Crew,
    spec: Spec,
) -> gl.tuple:
    """The keys' and the values' gradients for each of two blocks, and the next `n` and `taken`."""
    totals: gl.tuple = (products.zeros(ROWS), products.zeros(ROWS), products.zeros(ROWS), products.zeros(ROWS))
    more = note.blocks > 0
    while more:
        step = next_step(crew, n)
        at, few = Cursor(t, n, taken, step.gap, step.flags), step.flags & FEW != 0
        if step.flags & FIRST_ONLY != 0:
            if spec.NARROW and few:
                first, grad_q = differentiate(totals[:2], at, bias, noise, sizes, scales, crew, spec, ROWS // 2, 3)
            else:
                first, grad_q = differentiate(totals[:2], at, bias, noise, sizes, scales, crew, spec, ROWS, 1)
            totals = first + totals[2:]
        elif (spec.LEFT and bias is None) and step.flags & SECOND_ONLY != 0:
            later = Cursor(t + 1, n, taken, step.gap + ROWS, step.flags)
            second, grad_q = differentiate(totals[2:], later, bias, noise, sizes, scales, crew, spec, ROWS, 2)
            totals = totals[:2] + second
        elif spec.NARROW and few:
            totals, grad_q = differentiate(totals, at, bias, noise, sizes, scales, crew, spec, ROWS // 2, 2)
        else:
            totals, grad_q = differentiate(totals, at, bias, noise, sizes, scales, crew, spec, ROWS, 0)
        _send_queries(grad_q, slots, n, with_dropout(scales.gradient, noise), crew)
        n, taken, more = n + 1, taken + gl.where(step.flags & FIRST_ONLY != 0, 1, 2), step.flags & MORE != 0
    return totals, n, taken


@gluon.jit
def _write_keys(
    grads: gl.tuple, totals: gl.tuple, note: Round, noise: Dropout, sizes: Sizes, scales: Scales, crew: Crew
) -> None:
    spare = crew.grad_scores.index(0)
    for half in gl.static_range(2):
        at = Place(note.share * sizes.sequences + note.sequence, note.token + half * ROWS, note.head)
        if note.present > half * ROWS:
            for which in gl.static_range(2):
                piece = totals[2 * half + which] * with_dropout(1.0 if which else scales.gradient, noise)
                if grads[which].data.dtype.element_ty == gl.float32:
                    copies.store_floats(grads[which], at, note.present - half * ROWS, piece)
                else:
                    copies.store_now(grads[which], at, note.present - half * ROWS, 0, piece, spare)
    if grads[2] is not None and note.share < 0:  # no step meets these tokens' queries
        for head in range(note.head * sizes.group.to(gl.int32), (note.head + 1) * sizes.group.to(gl.int32)):
            for row in range(0, note.present, ROWS):
                rows = Place(note.sequence, note.token + row, head)
                copies.store_now(grads[2], rows, note.present - row, 0, products.zeros(ROWS), spare)


@gluon.jit
def _multiply(
    grads: gl.tuple,
    slots: gl.tensor,
    padding: Padding,
    bias: gl.tuple,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    crew: Crew,
    spec: Spec,
) -> None:
    """`taken` counts the squares of a bias."""
    r, t, n, taken = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    note = next_round(crew, r)
    while note.present > 0:
        if bias is not None and note.blocks > 0:
            request_bias(bias, sizes, next_step(crew, n), 0)
        for use in range(t, t + note.blocks):
            wait(crew.keys.ring.full, use)
            if padding is not None and note.holes != 0:
                for which in gl.static_range(2):
                    keys.clear_hidden(crew.keys, use, which)
        totals, n, taken = _steps(slots, note, t, n, taken, bias, noise, sizes, scales, crew, spec)
        note = Round(*pipeline.read_note(crew.rounds.notes, r)[:7])  # it would take registers throughout
        for use in range(t, t + note.blocks):
            release(crew.keys.ring, use)
        signal(crew.rounds.empty, r)
        _write_keys(grads, totals, note, noise, sizes, scales, crew)
        r, t = r + 1, t + note.blocks
        note = next_round(crew, r)


@gluon.jit
def differentiate_in_crews(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    grad_q: tma.tensor_descriptor,
    grad_k: Strided,
    grad_v: Strided,
    stray: Strided,
    squares: tma.tensor_descriptor,
    learned: Learned,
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
    shares: gl.tensor,
    scales: Scales,
    spec: Spec,
) -> None:
    """`sink_parts`, `deltas` and `counters` are zeros. The counters are the tickets', then the slots'.

    `stray` is `grad_q`, if tiles may be outside every sequence. With `shares`, the keys' and values' gradients are
    float32 parts, one batch after another.
    """
    blocks, grads, crew = (q, k, v, grad_out, out), (grad_k, grad_v, stray), backward_crew.allocate(q.dtype)
    bias = None if squares is None else (squares, biases.allocate(squares), learned)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (grads, slots, padding, None if squares is None else bias, noise, sizes, scales, crew, spec)),
            (backward_loader.load, (blocks, table, counters, padding, noise, sizes, shares, crew)),
            (backward_rows.measure, (lse, grad_lse, deltas, sinks, sink_parts, learned, noise, crew)),
            (backward_rows.write, (grad_q, slots, counters + 1, crew)),
        ],
        [1, 2, 1],
        [24, 24, 24],
    )
