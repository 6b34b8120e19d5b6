"""Gradients that several programs add to, with no pass to clear or convert them.

A warpgroup sends out 64 by 64 elements at a time, through its staging buffer and a writer warp of its own; `m` counts
the sends. Such a piece has a float32 slot and a counter. Its first sender stores to the slot and the next ones add;
the last reads it back and writes the gradient itself. Senders only ever wait for lower work ids, which are running.

The producer describes each send in a message (action, slot, turn, counted, outer, token, head): it may start once the
slot's counter has reached `turn`, and adds to it if `counted`. The writer stores finished pieces of dq; for those of dk
and dv, `head` is negative.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from anyattn.kernels.hopper import fragments, pipeline, primitives, tma_copy
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.pipeline import Queue, signal, wait
from anyattn.kernels.hopper.tma_copy import SWIZZLED, Coords

START, ADD, FINISH, ALONE, STOP = (gl.constexpr(action) for action in range(5))
BOX = (32, 128)  # a piece in the order of the registers that hold it, which avoids bank conflicts
_ONE_AND_WRITER = gl.constexpr(128 + 32)


class Staging(NamedTuple):
    buffer: Any
    ready: Any  # the warpgroup may fill the staging buffer which, to finish a piece, holds the others' sum
    filled: Any  # a numbered barrier


@gluon.jit
def role(slot: gl.tensor, rank: gl.tensor, last: gl.tensor, ordered: gl.tensor) -> gl.tuple:
    """The first four fields of a sender's message. Unless `ordered`, those in the middle add in any order."""
    action = gl.where(last, gl.where(rank == 0, ALONE, FINISH), gl.where(rank == 0, START, ADD))
    return action, slot, gl.where(last | (ordered != 0), rank, gl.minimum(rank, 1)), (~last).to(gl.int32)


@gluon.jit
def without_waiting(role: gl.tuple, ordered: gl.tensor) -> gl.tuple:
    """Unless `ordered`, every sender of a shared piece only adds to its slot, which `dq_sums` clears and finishes."""
    adds = (ordered == 0) & (role[0] != ALONE)
    return gl.where(adds, ADD, role[0]), role[1], gl.where(adds, 0, role[2]), gl.where(adds, 0, role[3])


@gluon.jit
def with_reuse(role: gl.tuple, slot: gl.tensor, lap: gl.tensor, senders: gl.tensor) -> gl.tuple:
    """A role in a slot that has already served `lap` pieces with as many senders, the last of them counted too."""
    shared = (senders > 1).to(gl.int32)
    return role[0], slot, role[2] + lap * senders * shared, shared


@gluon.jit
def _narrow(staging: Staging, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    return primitives.view(staging.buffer, DTYPE, [2, ROWS, ROWS], SWIZZLED).index(0)


@gluon.jit
def _completed(staging: Staging, piece: gl.tensor) -> gl.tensor:
    return piece + fragments.from_register_order(staging.buffer.load(fragments.in_register_order(piece).type.layout))


@gluon.jit
def fill(
    staging: Staging, m: gl.tensor, action: gl.tensor, piece: gl.tensor, scale: gl.tensor, DTYPE: gl.constexpr
) -> None:
    """With a piece of the queries' gradient, ready for `dispatch`."""
    wait(staging.ready, m)
    if action <= ADD:
        staging.buffer.store(fragments.in_register_order(piece))
    else:
        if action == FINISH:
            piece = _completed(staging, piece)
            primitives.sync_warps()
        _narrow(staging, DTYPE).store((piece * scale).to(DTYPE))


@gluon.jit
def dispatch(staging: Staging) -> None:
    fence_async_shared()
    primitives.arrive_at(gl.to_tensor(staging.filled), gl.to_tensor(_ONE_AND_WRITER))


@gluon.jit
def exchange(staging: Staging, m: gl.tensor, action: gl.tensor, piece: gl.tensor) -> gl.tensor:
    """Sends a piece that the warpgroup will store itself if it is the one to finish it, and then gives the sum."""
    wait(staging.ready, m)
    if action == FINISH:
        piece = _completed(staging, piece)
    else:
        staging.buffer.store(fragments.in_register_order(piece))
    dispatch(staging)
    return piece


@gluon.jit
def _read_back(slots: tma.tensor_descriptor, slot: gl.tensor, staging: Staging) -> None:
    mbarrier.expect(staging.ready.index(0), slots.block_type.nbytes)
    primitives.copy_in(slots, [slot * slots.block_shape[0], 0], staging.ready.index(0), staging.buffer)


@gluon.jit
def write(
    grad_q: tma.tensor_descriptor,
    slots: tma.tensor_descriptor,
    spent: gl.tensor,
    counters: gl.tensor,
    sends: Queue,
    staging: Staging,
    HALF: gl.constexpr,
    SIDE_BY_SIDE: gl.constexpr,
) -> None:
    """The two warpgroups' pieces of the queries' gradient are one below the other, or `SIDE_BY_SIDE`.

    `spent` is the slots' memory, unless they are used again.
    """
    m, uncounted, action = gl.to_tensor(0), gl.to_tensor(-1), gl.to_tensor(START)
    while action != STOP:
        wait(sends.full, m)
        action, slot, turn, counted, outer, token, head, _ = pipeline.read_message(sends.messages, m)
        signal(sends.empty, m)
        slot, count = 2 * slot + HALF, gl.to_tensor(0)
        if turn > 0:
            count = primitives.observe(counters + slot)
        tma.store_wait(0)
        primitives.sync_warps()
        if action != FINISH:
            mbarrier.arrive(staging.ready.index(0))
        elif count >= turn:
            _read_back(slots, slot, staging)
        # Others may be waiting for the previous send, so it is counted before this one waits for them.
        if uncounted >= 0:
            primitives.count_when_written(counters + uncounted)
        if count < turn:
            while count < turn:
                count = primitives.observe(counters + slot)
            if action == FINISH:
                _read_back(slots, slot, staging)
        if action != STOP:
            primitives.meet_at(gl.to_tensor(staging.filled), gl.to_tensor(_ONE_AND_WRITER))
            if action == ADD:
                primitives.add_out(slots, [slot * slots.block_shape[0], 0], staging.buffer)
            elif action == START:
                primitives.copy_out(slots, [slot * slots.block_shape[0], 0], staging.buffer)
            elif head >= 0:
                at = Coords(outer, token if SIDE_BY_SIDE else token + HALF * ROWS, head)
                tma_copy.store(grad_q, at, HALF * ROWS if SIDE_BY_SIDE else 0, _narrow(staging, grad_q.dtype))
            if spent is not None and action == FINISH:
                fragments.forget(spent, slot, ROWS)
        m, uncounted = m + 1, gl.where(counted != 0, slot, -1)
