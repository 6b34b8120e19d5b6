"""What the warps of a backward crew share.

A round is 64 or 128 keys, and each of its steps is a block of one head's queries. A ticket is all the rounds of a short
sequence's key head, so that its crew waits for no other. Under a narrow window it is one tile of 128 keys of a sequence
of any length, and the few tiles that meet a block of queries take turns to add to its gradient.

`r` counts a crew's rounds, `t` its blocks of keys, and `n` its steps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import pipeline
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.keys import Keys
from anyattn.kernels.hopper.pipeline import PLAIN, Queue, Ring, wait
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER

SLOTS = gl.constexpr(16)  # the most steps in a round, if its ticket has several rounds
STEPPED, WARPGROUP_AND_WRITER = gl.constexpr(FIRST_FREE_BARRIER.value), gl.constexpr(128 + 32)
_STAGES = gl.constexpr(2)


class Round(NamedTuple):
    present: Any  # these four are a `Block`
    sequence: Any
    token: Any
    head: Any
    width: Any
    steps: Any
    holes: Any  # the mask hides some of its keys
    share: Any  # of the queries; -1 for tokens outside every sequence


class Step(NamedTuple):
    present: Any  # likewise
    sequence: Any
    token: Any
    head: Any
    slot: Any  # of the block's delta between rounds or, under a window, of its counter
    fresh: Any  # this crew has not met the block before
    turn: Any  # 0 for the first to give the block a gradient
    gap: Any  # the round's first key is on the diagonal of this row


class Crew(NamedTuple):
    rounds: Queue
    keys: Keys
    finished: Any  # a stage of keys holds their gradients
    queries: Ring  # a stage is two buffers: queries, then the output's gradient
    outs: Any  # these travel with the queries
    steps: Any
    posted: Any  # a step's note is written
    levels: Any
    deltas: Any
    noise: Any
    measured: Any  # those three are written
    kept_deltas: Any
    grad_scores: Any  # one for each half of a round; the second then takes the queries' gradient
    sent: Any  # that has left it


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Crew:
    queries = gl.allocate_shared_memory(DTYPE, [2 * _STAGES, ROWS, ROWS], SWIZZLED)
    return Crew(
        pipeline.queue(4, 8, 1),
        keys.allocate(DTYPE, _STAGES),
        pipeline.barriers(_STAGES, 1),
        Ring(queries, pipeline.barriers(_STAGES, 1), pipeline.barriers(_STAGES, 1)),
        gl.allocate_shared_memory(DTYPE, [_STAGES, ROWS, ROWS], SWIZZLED),
        pipeline.new_notes(_STAGES, 8),
        pipeline.barriers(_STAGES, 1),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [_STAGES, ROWS], PLAIN),
        pipeline.barriers(_STAGES, 1),
        gl.allocate_shared_memory(gl.float32, [SLOTS, ROWS], PLAIN),
        gl.allocate_shared_memory(DTYPE, [2, ROWS, ROWS], SWIZZLED),
        pipeline.barriers(1, 1),
    )


@gluon.jit
def next_round(crew: Crew, r: gl.tensor) -> Round:
    wait(crew.rounds.full, r)
    return Round(*pipeline.read_note(crew.rounds.notes, r))


@gluon.jit
def next_step(crew: Crew, n: gl.tensor) -> Step:
    wait(crew.posted, n)
    return Step(*pipeline.read_note(crew.steps, n))
