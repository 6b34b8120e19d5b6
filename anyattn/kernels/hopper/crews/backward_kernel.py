"""A backward crew's warpgroup. Scores are `[keys, queries]`, so that they feed the keys' products from registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from anyattn.kernels.attention.arguments import Dropout, Scores, Stats
from anyattn.kernels.attention.scores import INFINITY
from anyattn.kernels.hopper import copies, pipeline, products
from anyattn.kernels.hopper.arguments import ROWS, Scales, Sizes
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.crews import backward_crew, backward_loader, backward_rows, keys
from anyattn.kernels.hopper.crews.backward_crew import STEPPED, WARPGROUP_AND_WRITER, Crew, Round, Step, next_round
from anyattn.kernels.hopper.crews.keys import Spec
from anyattn.kernels.hopper.pipeline import paired, signal, stage, wait
from anyattn.kernels.hopper.primitives import arrive_at, if_kept, sync_warps, tanh
from anyattn.kernels.hopper.weights import COLUMNS

_KEYS = gl.constexpr(gl.SliceLayout(1, products.layout(ROWS.value)))


@gluon.jit
def _weigh(
    x: gl.tensor,
    grad_weights: gl.tensor,
    tags: gl.tensor,
    gap: gl.tensor,
    crew: Crew,
    n: gl.tensor,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    spec: Spec,
) -> gl.tuple:
    """The weights that dropout keeps, and the scores' gradient, both before dropout's scale."""
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    visible, diagonal = (tags != 0)[:, None], gap + products.row_index(ROWS)
    if spec.LEFT or spec.RIGHT:
        low = gl.where(tags != 0, diagonal - sizes.right.to(gl.int32), ROWS)
        visible = products.between(low, diagonal + sizes.left.to(gl.int32) if spec.LEFT else None, ROWS)
    exponent = x * scales.logits - stage(crew.levels, n).load(COLUMNS)[None, :]
    weights = gl.exp2(gl.where(visible, exponent, -INFINITY))
    delta = stage(crew.deltas, n).load(COLUMNS)[None, :]
    if noise is None:
        kept, grad_scores = weights, weights * (grad_weights - delta)
    else:
        drawn = stage(crew.noise, n).load(COLUMNS)[None, :]
        kept = if_kept(weights, tags[:, None], drawn, noise.threshold)
        grad_scores = kept * grad_weights - weights * delta
    return kept, grad_scores * (1.0 - x * x) if spec.SOFTCAP else grad_scores


@gluon.jit
def _gain(noise: Dropout, factor: gl.tensor) -> gl.tensor:
    return factor if noise is None else factor * noise.scale


@gluon.jit
def _step(
    totals: gl.tuple, t: gl.tensor, n: gl.tensor, noise: Dropout, sizes: Sizes, scales: Scales, crew: Crew, spec: Spec
) -> gl.tuple:
    """`totals` are the keys' and the values' gradients for each half of the round."""
    HALVES: gl.constexpr = len(totals) // 2
    zero = n >> 31  # addresses that do not seem to change are computed ahead of the loop, and spill
    q, grad_out = paired(crew.queries, n, 0), paired(crew.queries, n, 1)
    wait(crew.queries.full, n)
    done: gl.tuple = ()
    running: gl.tuple = ()
    for half in gl.static_range(HALVES):
        if half > 0:
            wait(crew.keys.ring.full, t + half + zero)
        scores = products.start(paired(crew.keys.ring, t + half + zero, 0), q.permute((1, 0)))
        if half > 0:
            done = warpgroup_mma_wait(1, deps=running)[:2]
        grad_weights = products.start(paired(crew.keys.ring, t + half + zero, 1), grad_out.permute((1, 0)))
        if half == 0:
            wait(crew.measured, n)
        if half == HALVES - 1:
            pipeline.wait_empty(crew.sent, n)
        gap = Step(*pipeline.read_note(crew.steps, n)).gap + half * ROWS
        tags = stage(crew.keys.tags, t + half + zero).load(_KEYS)
        x, grad_weights = warpgroup_mma_wait(0, deps=[scores, grad_weights])
        kept, grad_scores = _weigh(x, grad_weights, tags, gap, crew, n, noise, sizes, scales, spec)
        kept, grad_scores = products.operand(kept, q.dtype, ROWS), grad_scores.to(q.dtype)
        passed = products.operand(grad_scores, q.dtype, ROWS)
        values = warpgroup_mma(kept, grad_out, totals[2 * half + 1], is_async=True)
        running = warpgroup_mma(passed, q, totals[2 * half], is_async=True), values, kept, passed
        crew.grad_scores.index(half + zero).store(grad_scores)
    fence_async_shared()
    sync_warps()
    total_q = products.zeros(ROWS)
    for half in gl.static_range(HALVES):
        turned, k = crew.grad_scores.index(half + zero).permute((1, 0)), paired(crew.keys.ring, t + half + (n >> 30), 0)
        total_q = warpgroup_mma(turned, k, total_q, use_acc=half > 0, is_async=True)
    total_k, total_v, _, _, total_q = warpgroup_mma_wait(0, deps=running + (total_q,))  # noqa: RUF005
    piece = (total_q * _gain(noise, scales.gradient)).to(q.dtype)
    sync_warps()
    crew.grad_scores.index(1 + zero).store(piece)
    fence_async_shared()
    arrive_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))
    return done + (total_k, total_v)  # noqa: RUF005


@gluon.jit
def _round(
    r: gl.tensor,
    t: gl.tensor,
    n: gl.tensor,
    grads: gl.tuple,
    mask: Scores,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    crew: Crew,
    spec: Spec,
    HALVES: gl.constexpr,
) -> gl.tensor:
    """Gives the next `n`. The gradients of keys and values take their places."""
    note = Round(*pipeline.read_note(crew.rounds.notes, r))
    wait(crew.keys.ring.full, t)
    if mask is not None and note.holes != 0:
        for half in range(HALVES):
            wait(crew.keys.ring.full, t + half)
            for which in gl.static_range(2):
                keys.clear_hidden(crew.keys, t + half, which)
    totals: gl.tuple = ()
    for _ in gl.static_range(2 * HALVES):
        totals += (products.zeros(ROWS),)
    end = n + note.steps
    while n < end:
        totals = _step(totals, t, n, noise, sizes, scales, crew, spec)
        n += 1
    note = Round(*pipeline.read_note(crew.rounds.notes, r))
    for half in gl.static_range(HALVES):
        if half > 0:
            wait(crew.keys.ring.full, t + half)
        for which in gl.static_range(2):
            piece = totals[2 * half + which] * _gain(noise, 1.0 if which else scales.gradient)
            if isinstance(grads[which], tma.tensor_descriptor):
                paired(crew.keys.ring, t + half, which).store(piece.to(grads[which].dtype))
            else:
                at = Place(note.share * sizes.sequences + note.sequence, note.token + half * ROWS, note.head)
                copies.store_floats(grads[which], at, note.present - half * ROWS, piece)
        fence_async_shared()
        signal(crew.finished, t + half)
    return n


@gluon.jit
def _multiply(
    grads: gl.tuple, mask: Scores, noise: Dropout, sizes: Sizes, scales: Scales, crew: Crew, spec: Spec
) -> None:
    r, t, n = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    note = next_round(crew, r)
    while note.present > 0:
        if note.width > ROWS:
            t, n = t + 2, _round(r, t, n, grads, mask, noise, sizes, scales, crew, spec, 2)
        else:
            t, n = t + 1, _round(r, t, n, grads, mask, noise, sizes, scales, crew, spec, 1)
        r += 1
        note = next_round(crew, r)


@gluon.jit
def differentiate_in_crews(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    grad_q: tma.tensor_descriptor,
    grad_k: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    lse: Stats,
    grad_lse: Stats,
    sinks: gl.tensor,
    sink_parts: Stats,
    table: gl.tensor,
    counters: gl.tensor,
    mask: Scores,
    noise: Dropout,
    sizes: Sizes,
    shares: gl.tensor,
    scales: Scales,
    spec: Spec,
    WINDOW: gl.constexpr,
) -> None:
    """`counters` are zeros: the tickets', then under a `WINDOW` the slots'.

    With `shares`, the keys' and values' gradients are `Strided` float32 parts, one batch after another.
    """
    blocks, grads = (q, k, v, grad_out, out), (grad_q, grad_k, grad_v)
    crew = backward_crew.allocate(q.dtype)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (grads[1:], mask, noise, sizes, scales, crew, spec)),
            (backward_loader.load, (blocks, table, counters, mask, noise, sizes, shares, crew, WINDOW)),
            (backward_rows.measure, (lse, grad_lse, sinks, sink_parts, noise, crew)),
            (backward_rows.write, (grads, counters + 1 if WINDOW else None, sizes.group.to(gl.int32), crew)),
        ],
        [1, 2, 1],
        [24, 24, 24],
    )
