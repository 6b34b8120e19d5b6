"""A backward crew's warps that measure each block of queries, and the one that writes the gradients."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from anyattn.kernels.attention.arguments import Dropout, Stats
from anyattn.kernels.attention.scores import INFINITY, LOG2E
from anyattn.kernels.hopper import copies, primitives
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.backward_crew import (
    SLOTS,
    STEPPED,
    WARPGROUP_AND_WRITER,
    Crew,
    Step,
    next_round,
    next_step,
)
from anyattn.kernels.hopper.pipeline import PLAIN, paired, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import sync_warps, view

_ROW_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _rows_of(x: Stats, step: Step) -> gl.tensor:
    start = step.sequence * x.batch_stride + step.head * x.head_stride + step.token
    return x.data + start + gl.arange(0, ROWS, _ROW_EACH)


@gluon.jit
def _by_line(block: gl.shared_memory_descriptor, half: gl.tensor) -> gl.tensor:
    """Rows in the order of memory, which is the same for all blocks and needs no address but the first."""
    return view(block, block.dtype, [2, ROWS // 2, ROWS], _UNSWIZZLED).index(half).load(_LINES).to(gl.float32)


@gluon.jit
def measure(lse: Stats, grad_lse: Stats, sinks: gl.tensor, sink_parts: Stats, noise: Dropout, crew: Crew) -> None:
    """Each query's base-2 LSE, `delta = out . grad_out`, dropout noise, and part of the sinks' gradient."""
    n = gl.to_tensor(0)
    step = next_step(crew, n)
    while step.present > 0:
        exists, kept = gl.arange(0, ROWS, _ROW_EACH) < step.present, crew.kept_deltas.index(step.slot & (SLOTS - 1))
        natural = gl.load(_rows_of(lse, step), exists, -INFINITY)
        if noise is not None:
            drawn = gl.load(_rows_of(Stats(noise.queries, noise.q_batch_stride, 0), step), exists, 0)
            stage(crew.noise, n).store(drawn * gl.load(noise.heads + step.head))
        level = gl.where(natural == -INFINITY, INFINITY, natural * LOG2E)
        stage(crew.levels, n).store(level)
        if step.fresh != 0:
            wait(crew.queries.full, n)
            for half in range(gl.where(step.present > ROWS // 2, 2, 1)):
                pairs = _by_line(stage(crew.outs, n), half) * _by_line(paired(crew.queries, n, 1), half)
                view(kept, gl.float32, [2, ROWS // 2], PLAIN).index(half).store(gl.sum(pairs, 1))
            sync_warps()
        delta = gl.where(exists, kept.load(_ROW_EACH), 0.0)
        if grad_lse is not None:
            delta -= gl.load(_rows_of(grad_lse, step), exists, 0.0)
        stage(crew.deltas, n).store(delta if noise is None else delta / noise.scale)
        signal(crew.measured, n)
        if sinks is not None and step.turn == 0:
            weight = gl.exp2(gl.load(sinks + step.head).to(gl.float32) * LOG2E - level)
            gl.store(_rows_of(sink_parts, step), -weight * delta, exists)
        n += 1
        step = next_step(crew, n)


@gluon.jit
def _write_queries(grad_q: tma.tensor_descriptor, counters: gl.tensor, crew: Crew, n: gl.tensor) -> None:
    """Later turns add in the gradient's own precision; there are at most four."""
    step, piece = next_step(crew, n), crew.grad_scores.index(1)
    primitives.meet_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))
    release(crew.queries, n)
    if step.turn == 0:
        copies.store(grad_q, keys.place(grad_q, step, 0, 0), 0, piece)
    else:
        if counters is None:
            primitives.wait_written()
        else:
            count = primitives.observe(counters + step.slot)
            while count < step.turn:
                count = primitives.observe(counters + step.slot)
        copies.add(grad_q, keys.place(grad_q, step, 0, 0), piece)
    tma.store_wait(0)
    signal(crew.sent, n)
    if counters is not None:
        primitives.count_when_written(counters + step.slot)


@gluon.jit
def write(grads: gl.tuple, counters: gl.tensor, group: gl.tensor, crew: Crew) -> None:
    """Sends the gradients out, and hands their buffers back. There are `counters` under a window."""
    r, t, n = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    note = next_round(crew, r)
    while note.present > 0:
        for _ in range(note.steps):
            _write_queries(grads[0], counters, crew, n)
            n += 1
        for half in range(note.width // ROWS):
            wait(crew.finished, t)
            if isinstance(grads[1], tma.tensor_descriptor):
                at = keys.place(grads[1], note, half * ROWS, 0)
                for which in gl.static_range(2):
                    copies.store(grads[1 + which], at, 0, paired(crew.keys.ring, t, which))
                if counters is not None and note.share < 0:
                    for member in range(group):  # no step meets these tokens' queries, so they get the keys' zeros
                        queries = Place(at.outer, at.token, at.head * group + member)
                        copies.store(grads[0], queries, 0, paired(crew.keys.ring, t, 0))
                tma.store_wait(0)
            release(crew.keys.ring, t)
            t += 1
        signal(crew.rounds.empty, r)
        r += 1
        note = next_round(crew, r)
