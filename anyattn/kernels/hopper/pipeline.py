"""Pipeline stages in shared memory, through which the warps of a program hand each other blocks and messages."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anyattn.kernels.hopper.primitives import arrive_at, meet_at, sync_warps

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_BOTH_AND_LOADER = gl.constexpr(2 * 128 + 32)


class Pipeline(NamedTuple):
    """From the producer to both warpgroups. Uses count from 0 for the program's life, and `n` takes stage `n % stages`.

    `emptied` is where stages are handed back: mbarriers, or the first of some numbered barriers. Each warp arrives at
    a numbered one by itself, which costs less, but ptxas may put that arrival off until the next branch.
    """

    buffers: Any
    full: Any
    emptied: Any


class Queue(NamedTuple):
    """Notes from one single warp to others."""

    messages: Any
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
def queue(STAGES: gl.constexpr, FIELDS: gl.constexpr, READERS: gl.constexpr) -> Queue:
    return Queue(new_messages(STAGES, FIELDS), barriers(STAGES, 1), barriers(STAGES, READERS))


@gluon.jit
def stage(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index((n.to(gl.uint32) % stages.shape[0]).to(gl.int32))


@gluon.jit
def resident(stages: gl.shared_memory_descriptor, t: gl.tensor, n: gl.tensor) -> gl.shared_memory_descriptor:
    """`stage`, at an address that seems to depend on `n`, which changes in a loop."""
    return stages.index((t & (stages.shape[0] - 1)) + opaque_zero(n, 0))


@gluon.jit
def opaque_zero(n: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """0, as a number that seems to depend on a count and to differ for each `WHICH`.

    Added to an index, it keeps an address from being computed ahead of a loop, where it would spill, or ahead of a
    branch: ptxas 12.8 builds the descriptors that two branches share in only one of them.
    """
    return (n + WHICH) >> 31


@gluon.jit
def paired(pipe: Pipeline, n: gl.tensor, SECOND: gl.constexpr) -> gl.shared_memory_descriptor:
    """One buffer of a stage that has two."""
    return pipe.buffers.index(2 * (n.to(gl.uint32) % pipe.full.shape[0]).to(gl.int32) + SECOND)


@gluon.jit
def _phase(stages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // stages.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait(stages: gl.shared_memory_descriptor, n: gl.tensor) -> None:
    """Until use `n` of these barriers is complete."""
    mbarrier.wait(stage(stages, n), _phase(stages, n))


@gluon.jit
def hand_back(first: gl.tensor, STAGES: gl.constexpr, n: gl.tensor) -> None:
    arrive_at(first + (n.to(gl.uint32) % STAGES).to(gl.int32), gl.to_tensor(_BOTH_AND_LOADER))


@gluon.jit
def take_back(first: gl.tensor, STAGES: gl.constexpr, n: gl.tensor) -> None:
    """Waits, once for every use `n`, until both warpgroups have handed back the use before it in its stage."""
    if n >= STAGES:
        meet_at(first + (n.to(gl.uint32) % STAGES).to(gl.int32), gl.to_tensor(_BOTH_AND_LOADER))


@gluon.jit
def wait_empty(empty: gl.shared_memory_descriptor, n: gl.tensor) -> None:
    """Until the use before `n` in its stage is over. A new barrier counts as having completed an odd phase."""
    mbarrier.wait(stage(empty, n), _phase(empty, n) ^ 1)


@gluon.jit
def release(pipe: Pipeline, n: gl.tensor) -> None:
    if isinstance(pipe.emptied, gl.shared_memory_descriptor):
        signal(pipe.emptied, n)
    else:
        hand_back(pipe.emptied, pipe.full.shape[0], n)


@gluon.jit
def reclaim(pipe: Pipeline, n: gl.tensor) -> None:
    if isinstance(pipe.emptied, gl.shared_memory_descriptor):
        wait_empty(pipe.emptied, n)
    else:
        take_back(pipe.emptied, pipe.full.shape[0], n)


@gluon.jit
def signal(stages: gl.shared_memory_descriptor, n: gl.tensor) -> None:
    """One thread arrives for all of its partition's, so they must be done first; the compiler does not see to that."""
    sync_warps()
    mbarrier.arrive(stage(stages, n))


@gluon.jit
def new_messages(STAGES: gl.constexpr, FIELDS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [STAGES, FIELDS], PLAIN)


@gluon.jit
def write_message(messages: gl.shared_memory_descriptor, n: gl.tensor, fields: gl.tuple) -> None:
    """By a single warp."""
    index = gl.arange(0, messages.shape[1], gl.BlockedLayout([messages.shape[1]], [32], [1], [0]))
    message = gl.zeros_like(index)
    for field in gl.static_range(gl.constexpr(len(fields))):
        message = gl.where(index == field, fields[field], message)
    stage(messages, n).store(message)
    sync_warps()


@gluon.jit
def post(queue: Queue, n: gl.tensor, fields: gl.tuple) -> None:
    wait_empty(queue.empty, n)
    write_message(queue.messages, n, fields)
    mbarrier.arrive(stage(queue.full, n))


@gluon.jit
def read_message(messages: gl.shared_memory_descriptor, n: gl.tensor) -> gl.tuple:
    """A tuple of scalars. Every thread reads the whole message, so the sums that pick a field compile to nothing."""
    message = stage(messages, n).load(gl.BlockedLayout([messages.shape[1]], [32], [gl.num_warps()], [0]))
    index = gl.arange(0, messages.shape[1], message.type.layout)
    fields: gl.tuple = ()
    for field in gl.static_range(index.shape[0]):
        fields = fields + (gl.sum(message * (index == field), 0),)  # noqa: RUF005
    return fields


@gluon.jit
def request_work_id(counter: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """By a single warp, which does not stall until it calls `collect_work_id`."""
    lane = gl.arange(0, 32, LANES)
    return gl.atomic_add(counter + lane * 0, lane * 0 + 1, (lane == 0) & wanted, sem="relaxed")


@gluon.jit
def collect_work_id(request: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 32, LANES) == 0, request, 0), 0)


@gluon.jit
def advance(inner: gl.tensor, outer: gl.tensor, size: gl.tensor) -> gl.tuple:
    """Two nested counters, one step on."""
    wraps = inner + 1 == size
    return gl.where(wraps, 0, inner + 1), outer + wraps.to(gl.int32)
