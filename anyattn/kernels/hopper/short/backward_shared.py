"""What the warps of a short-sequence backward program share.

A work id is a tile of 128 keys, and the tiles that meet a block of queries take turns to add to its dq. A tile is one
round, or two if a mask hides its first half. Each step of a round is a block of one head's queries.

`r` counts a program's rounds, `t` its blocks of keys, and `n` its steps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import pipeline
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.pipeline import PLAIN, Pipeline, Queue, wait
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER
from anyattn.kernels.hopper.short import keys
from anyattn.kernels.hopper.short.keys import Keys
from anyattn.kernels.hopper.tma_copy import SWIZZLED

STEPPED, WARPGROUP_AND_WRITER = gl.constexpr(FIRST_FREE_BARRIER.value), gl.constexpr(128 + 32)
# A step's flags: another tile has the next turn; the round has another step; it has `holes`; the step meets only its
# first block of keys, or only its second; at most half of the queries exist.
AWAITED, MORE, HOLES, FIRST_ONLY, SECOND_ONLY, FEW = (gl.constexpr(1 << bit) for bit in range(6))
_STAGES = gl.constexpr(2)
_MESSAGES = gl.constexpr(4)  # one is written before its stage is free, and the writer may be a step behind


class Round(NamedTuple):
    present: Any  # keys whose gradients it writes; 0 once the work has run out
    sequence: Any
    token: Any
    head: Any
    blocks: Any  # of keys that its steps meet
    holes: Any  # some keys in those blocks are hidden, or past the end
    split: Any  # of the queries; -1 for tokens outside every sequence


class Step(NamedTuple):
    present: Any  # these four are a `Block`
    sequence: Any
    token: Any
    head: Any
    slot: Any  # of the block's counter, deltas and float32 sum
    turn: Any  # 0 for the first to give the block a gradient
    flags: Any
    gap: Any  # the round's first key is on the diagonal of this row


class Shared(NamedTuple):
    rounds: Queue
    keys: Keys
    queries: Pipeline  # a stage is two buffers: queries, then the output's gradient
    outs: Any  # these travel with the queries, on their first turn
    steps: Any
    posted: Any  # a step's message is written
    lse: Any
    deltas: Any
    noise: Any
    gains: Any  # with a bias
    measured: Any  # those four are written
    grad_scores: Any  # one for each block of keys; the second then takes the queries' gradient
    sent: Any  # that has left it
    turn_came: Any  # the earlier turns' parts of dq are in its slot


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Shared:
    queries = gl.allocate_shared_memory(DTYPE, [2 * _STAGES, ROWS, ROWS], SWIZZLED)
    return Shared(
        pipeline.queue(4, 8, 1),
        keys.allocate(DTYPE, _STAGES),
        Pipeline(queries, pipeline.barriers(_STAGES, 1), pipeline.barriers(_STAGES, 1)),
        gl.allocate_shared_memory(DTYPE, [_STAGES, ROWS, ROWS], SWIZZLED),
        pipeline.new_messages(_MESSAGES, 8),
        pipeline.barriers(_MESSAGES, 1),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        pipeline.barriers(_STAGES, 1),
        gl.allocate_shared_memory(DTYPE, [2, ROWS, ROWS], SWIZZLED),
        pipeline.barriers(1, 1),
        pipeline.barriers(1, 1),
    )


@gluon.jit
def next_round(shared: Shared, r: gl.tensor) -> Round:
    wait(shared.rounds.full, r)
    return Round(*pipeline.read_message(shared.rounds.messages, r)[:7])


@gluon.jit
def next_step(shared: Shared, n: gl.tensor) -> Step:
    wait(shared.posted, n)
    return Step(*pipeline.read_message(shared.steps, n))
