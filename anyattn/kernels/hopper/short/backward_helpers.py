"""The short-sequence backward's warps that preprocess each block of queries, and the one that stores its dq."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from anyattn.kernels.hopper import fragments, primitives, tma_copy
from anyattn.kernels.hopper.arguments import ROWS, Config
from anyattn.kernels.hopper.pipeline import paired, signal, stage, wait
from anyattn.kernels.hopper.short import keys
from anyattn.kernels.hopper.short.backward_shared import AWAITED, STEPPED, WARPGROUP_AND_WRITER, Shared, Step, next_step
from anyattn.kernels.portable import scores
from anyattn.kernels.portable.arguments import Dropout, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E

_WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [32, 1], [2, 1], [1, 0]))  # a thread each, so sums need no shuffle
_ROW_EACH = gl.constexpr(gl.SliceLayout(1, _WHOLE_ROWS.value))


@gluon.jit
def _rows_of(x: Stats, step: Step) -> gl.tensor:
    start = step.sequence * x.batch_stride + step.head * x.head_stride + step.token
    return x.data + start + gl.arange(0, ROWS, _ROW_EACH)


@gluon.jit
def _delta(grad_lse: Stats, deltas: gl.tensor, shared: Shared, step: Step, n: gl.tensor) -> gl.tensor:
    """Waits for the stage. The first turn computes it, and leaves the later ones its bits' complement, never 0."""
    row = gl.arange(0, ROWS, _ROW_EACH)
    if step.turn == 0:
        wait(shared.queries.full, n)
        out, grad_out = stage(shared.outs, n).load(_WHOLE_ROWS), paired(shared.queries, n, 1).load(_WHOLE_ROWS)
        delta = gl.sum(out.to(gl.float32) * grad_out.to(gl.float32), 1)
        if grad_lse is not None:
            delta -= gl.load(_rows_of(grad_lse, step), row < step.present, 0.0)
        if step.flags & AWAITED != 0:
            primitives.publish(deltas + step.slot * ROWS + row, gl.maximum(~delta.to(gl.uint32, bitcast=True), 1))
    else:
        delta = (~primitives.collect(deltas + step.slot * ROWS + row)).to(gl.float32, bitcast=True)
        wait(shared.queries.full, n)
    return delta


@gluon.jit
def preprocess(
    lse: Stats,
    grad_lse: Stats,
    deltas: gl.tensor,
    sinks: gl.tensor,
    sink_parts: Stats,
    gains: Stats,
    noise: Dropout,
    shared: Shared,
) -> None:
    """Each query's LSE, `delta = out . grad_out` and dropout noise, and each warp's part of the sinks' gradient."""
    n = gl.to_tensor(0)
    step = next_step(shared, n)
    while step.present > 0:
        exists = gl.arange(0, ROWS, _ROW_EACH) < step.present
        row_lse = gl.load(_rows_of(lse, step), exists, -INFINITY)
        if noise is not None:
            drawn = gl.load(_rows_of(Stats(noise.queries, noise.q_batch_stride, 0), step), exists, 0)
            drawn = (drawn | 1) * (gl.load(noise.queries + noise.head_offset + step.head) | 1)
        if gains is not None:
            gain = gl.where(scores.is_soft_masked(row_lse), gl.load(_rows_of(gains, step), exists, 0.0), 0.0)
        delta = _delta(grad_lse, deltas, shared, step, n)
        if noise is not None:
            stage(shared.noise, n).store(drawn)
        if gains is not None:
            stage(shared.gains, n).store(gain)
        stage(shared.lse, n).store(scores.weightless_if_empty(row_lse))
        stage(shared.deltas, n).store(delta if noise is None else delta / noise.scale)
        signal(shared.measured, n)
        if sinks is not None and step.turn == 0:
            weight = gl.exp2((gl.load(sinks + step.head).to(gl.float32) - scores.weightless_if_empty(row_lse)) * LOG2E)
            if gains is not None:
                weight *= gl.exp2(gain)
            parts = gl.sum((-weight * delta).reshape(2, ROWS // 2), 1)
            first = step.sequence * sink_parts.batch_stride + step.head * sink_parts.head_stride
            gl.store(sink_parts.data + (first + step.token // ROWS * 2) + gl.arange(0, 2, parts.type.layout), parts)
        n += 1
        step = next_step(shared, n)


@gluon.jit
def write(grad_q: tma.tensor_descriptor, slots: gl.tensor, counters: gl.tensor, shared: Shared, spec: Config) -> None:
    """Waits for each step's turn, and then passes it on, or stores the finished dq."""
    n, piece, storing = gl.to_tensor(0), shared.grad_scores.index(1), gl.to_tensor(False)
    step = next_step(shared, n)
    while step.present > 0:
        count = n * 0
        if step.turn > 0:
            count = primitives.observe(counters + step.slot)
        if storing:  # the step before's, which has had the time of that read
            tma.store_wait(0)
            signal(shared.sent, n - 1)
        while count < step.turn:
            count = primitives.observe(counters + step.slot)
        storing = step.flags & AWAITED == 0
        signal(shared.turn_came, n)
        primitives.meet_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))
        if storing:
            tma_copy.store(grad_q, keys.coords(grad_q, step, 0, 0), 0, piece)
            if step.turn > 0:
                fragments.forget(slots, step.slot, spec.HEAD_WIDTH)
        else:
            signal(shared.sent, n)
            primitives.count_when_written(counters + step.slot)
        n += 1
        step = next_step(shared, n)
    tma.store_wait(0)
