"""Rings of shared memory, through which the warps of a program hand each other blocks and notes."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anyattn.kernels.hopper.primitives import pinned, sync_warps

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


class Ring(NamedTuple):
    """Uses are counted from 0 for the program's whole life; use `n` takes stage `n % stages`."""

    buffers: Any
    full: Any
    empty: Any


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """They must be used: the memory of one that is not goes to a buffer, where its state later turns up."""
    made = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def ring(
    buffers: gl.shared_memory_descriptor, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> Ring:
    return Ring(buffers, barriers(STAGES, WRITERS), barriers(STAGES, READERS))


@gluon.jit
def stage(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index((n.to(gl.uint32) % stages.shape[0]).to(gl.int32))


@gluon.jit
def paired(ring: Ring, n: gl.tensor, SECOND: gl.constexpr) -> gl.shared_memory_descriptor:
    """One buffer of a stage that has two."""
    return ring.buffers.index(2 * (n.to(gl.uint32) % ring.full.shape[0]).to(gl.int32) + SECOND)


@gluon.jit
def _phase(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // stages.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait(stages: gl.shared_memory_descriptor, n: gl.tensor) -> None:
    """Until use `n` of these barriers is complete."""
    mbarrier.wait(stage(stages, n), _phase(stages, n))


@gluon.jit
def settled(x: gl.tensor, stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tensor:
    """`x`, computed before the next wait for a product, which ptxas would move up ahead of it.

    It moves nothing across a loop, such as a wait for barriers that are already complete.
    """
    x = pinned(x)
    wait(stages, n)
    return x


@gluon.jit
def wait_empty(ring: Ring, n: gl.tensor) -> None:
    """Until the use before `n` in its stage is over. A new barrier counts as having completed an odd phase."""
    mbarrier.wait(stage(ring.empty, n), _phase(ring.empty, n) ^ 1)


@gluon.jit
def signal(stages: gl.shared_memory_descriptor, n: gl.tensor) -> None:
    """One thread arrives for all of its partition's, so they must be done first; the compiler does not see to that."""
    sync_warps()
    mbarrier.arrive(stage(stages, n))


@gluon.jit
def new_notes(STAGES: gl.constexpr, FIELDS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [STAGES, FIELDS], PLAIN)


@gluon.jit
def write_note(notes: gl.shared_memory_descriptor, n: gl.tensor, fields: gl.tuple) -> None:
    """By a single warp."""
    index = gl.arange(0, notes.shape[1], gl.BlockedLayout([notes.shape[1]], [32], [1], [0]))
    note = gl.zeros_like(index)
    for field in gl.static_range(gl.constexpr(len(fields))):
        note = gl.where(index == field, fields[field], note)
    stage(notes, n).store(note)
    sync_warps()


@gluon.jit
def post(notes: Ring, n: gl.tensor, fields: gl.tuple) -> None:
    wait_empty(notes, n)
    write_note(notes.buffers, n, fields)
    mbarrier.arrive(stage(notes.full, n))


@gluon.jit
def read_note(notes: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tuple:
    """A tuple of scalars. Every thread reads the whole note, so the sums that pick a field compile to nothing."""
    note = stage(notes, n).load(gl.BlockedLayout([notes.shape[1]], [32], [gl.num_warps()], [0]))
    index = gl.arange(0, notes.shape[1], note.type.layout)
    fields: gl.tuple = ()
    for field in gl.static_range(index.shape[0]):
        fields = fields + (gl.sum(note * (index == field), 0),)  # noqa: RUF005
    return fields


@gluon.jit
def request_ticket(counter: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """By a single warp, which does not stall until it calls `collect_ticket`."""
    lane = gl.arange(0, 32, LANES)
    return gl.atomic_add(counter + lane * 0, lane * 0 + 1, (lane == 0) & wanted, sem="relaxed")


@gluon.jit
def collect_ticket(request: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 32, LANES) == 0, request, 0), 0)
