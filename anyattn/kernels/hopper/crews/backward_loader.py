"""A backward crew's two single warps: one draws work and loads it, and the other measures each block of queries.

A crew takes all of one sequence's key head, so it reads and writes each tensor once, and adds to no other's sums. A
round is 64 or 128 keys, and each of its steps is a block of one head's queries. `r` counts a crew's rounds, `t` its
blocks of keys, and `n` its steps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anyattn.kernels.attention.arguments import UNBOUNDED, Dropout, Scores, Stats
from anyattn.kernels.attention.scores import INFINITY, LOG2E
from anyattn.kernels.hopper import copies, pipeline, schedule
from anyattn.kernels.hopper.arguments import ROWS, Sizes
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.keys import Keys
from anyattn.kernels.hopper.pipeline import PLAIN, Queue, Ring, paired, reclaim, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER, meet_at, sync_warps, view, wait_written
from anyattn.kernels.tiles import Work, work

SLOTS = gl.constexpr(16)  # the most steps in a round, if the sequence has several rounds
_KEY_STAGES, _STAGES, _OUT_STAGES = gl.constexpr(3), gl.constexpr(2), gl.constexpr(1)
STEPPED, WARPGROUP_AND_WRITER = gl.constexpr(FIRST_FREE_BARRIER.value), gl.constexpr(128 + 32)
_ROW_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0]))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_ALL = gl.constexpr(UNBOUNDED)


class Round(NamedTuple):
    present: Any  # these four are a `Block`
    sequence: Any
    token: Any
    head: Any
    width: Any
    steps: Any
    holes: Any  # the mask hides some of its keys
    share: Any


class Step(NamedTuple):
    present: Any  # likewise
    sequence: Any
    token: Any
    head: Any
    slot: Any  # where the block's delta is kept between rounds
    first: Any  # no earlier round has met the block
    gap: Any  # the round's first key is on the diagonal of this row


class Crew(NamedTuple):
    rounds: Queue
    keys: Keys
    queries: Ring  # a stage is two buffers: queries, then the output's gradient
    outs: Any
    steps: Any  # notes, which travel with the queries
    posted: Any  # a step's note is written
    levels: Any
    deltas: Any
    noise: Any
    measured: Any  # those three are written
    kept_deltas: Any
    grad_scores: Any  # one for each half of a round; the second then takes the queries' gradient
    sent: Any  # that has left it
    finished: Any  # a stage of keys holds their gradients


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Crew:
    queries = gl.allocate_shared_memory(DTYPE, [2 * _STAGES, ROWS, ROWS], SWIZZLED)
    return Crew(
        pipeline.queue(4, 8, 1),
        keys.allocate(DTYPE, _KEY_STAGES),
        Ring(queries, pipeline.barriers(_STAGES, 1), pipeline.barriers(_STAGES, 1)),
        gl.allocate_shared_memory(DTYPE, [_OUT_STAGES, ROWS, ROWS], SWIZZLED),
        pipeline.new_notes(_STAGES, 8),
        pipeline.barriers(_STAGES, 1),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.float32, [_STAGES, ROWS], PLAIN),
        gl.allocate_shared_memory(gl.int32, [_STAGES, ROWS], PLAIN),
        pipeline.barriers(_STAGES, 1),
        gl.allocate_shared_memory(gl.float32, [SLOTS, ROWS], PLAIN),
        gl.allocate_shared_memory(DTYPE, [2, ROWS, ROWS], SWIZZLED),
        pipeline.barriers(1, 1),
        pipeline.barriers(_KEY_STAGES, 1),
    )


@gluon.jit
def _announce(crew: Crew, n: gl.tensor, fields: gl.tuple) -> None:
    reclaim(crew.queries, n)
    pipeline.write_note(crew.steps, n, fields)
    mbarrier.arrive(stage(crew.posted, n))


@gluon.jit
def _feed_queries(blocks: gl.tuple, crew: Crew, n: gl.tensor, step: Step) -> None:
    q, _, _, grad_out, out = blocks
    at, full = keys.place(q, step, 0, 0), stage(crew.queries.full, n)
    _announce(crew, n, step)
    mbarrier.expect(full, 2 * q.block_type.nbytes, step.first == 0)
    mbarrier.expect(full, 3 * q.block_type.nbytes, step.first != 0)
    copies.load(grad_out, at, full, paired(crew.queries, n, 1))
    copies.load(q, at, full, paired(crew.queries, n, 0))
    if step.first != 0:
        if crew.outs.shape[0] < crew.posted.shape[0] and n >= crew.outs.shape[0]:
            wait(crew.measured, n - crew.outs.shape[0])
        copies.load(out, at, full, stage(crew.outs, n))


@gluon.jit
def _blocks(tile: Work, sizes: Sizes, key: gl.tensor, end: gl.tensor, low: gl.tensor, high: gl.tensor) -> gl.tuple:
    """The first block of queries that no earlier round was the last to meet, and the end of those met so far."""
    shift = schedule.diagonal(tile.q_len, tile.k_len, sizes)
    first = gl.where(key <= low, 0, gl.where(key > high, _ALL, gl.maximum(key - shift - sizes.right, 0) // ROWS))
    met = gl.where(end <= low, 0, gl.where(end > high, _ALL, gl.cdiv(gl.maximum(end - shift + sizes.left, 0), ROWS)))
    return first, met


@gluon.jit
def load(
    blocks: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    mask: Scores,
    noise: Dropout,
    sizes: Sizes,
    shares: gl.tensor,
    crew: Crew,
) -> None:
    """A ticket is a share of the queries of one sequence and key head."""
    sizes = schedule.narrowed(sizes)
    r, t, n = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    ticket = gl.program_id(0)
    while ticket < sizes.tickets:
        index, kv_head, share = ticket // sizes.units, ticket % sizes.units, ticket * 0
        if shares is not None:
            index, share = index // shares, index % shares
        tile = Work(*work(table, sizes.q_len, sizes.k_len, 1, index, 1, 1, False, _ALL)[:8], kv_head)
        begin, finish = share, gl.cdiv(tile.q_len, ROWS)
        if shares is not None:
            begin, finish = finish * share // shares, finish * (share + 1) // shares
        low, high = keys.live_range(mask, tile)
        key = ticket * 0
        while key < tile.k_len:
            end = key + gl.where((key + ROWS > low) & (key + ROWS <= high), 2 * ROWS, ROWS)
            first, met = _blocks(tile, sizes, key, end, low, high)
            met_before = _blocks(tile, sizes, key, key, low, high)[1]
            first = gl.maximum(first, begin)
            count = gl.maximum(gl.minimum(met, finish) - first, 0)
            tags, holes = (
                (keys.read_tags(mask, noise, tile, key), keys.read_tags(mask, noise, tile, key + ROWS)),
                key * 0,
            )
            if mask is not None:
                holes = keys.has_holes(gl.where(end - key > ROWS, tags[1], 1) & tags[0]) * count
            where = tile.k_len - key, tile.sequence, tile.k_start + key, kv_head
            pipeline.post(crew.rounds, r, Round(*where, end - key, count * sizes.group, holes, share))
            gap, taken, member = key - schedule.diagonal(tile.q_len, tile.k_len, sizes), key * 0, key * 0
            for done in range(count * sizes.group):
                # Back and forth, so that a round starts on the blocks that are most likely still in L2.
                block = first + gl.where(key & 2 * ROWS == 0, taken, count - 1 - taken)
                row, slot = block * ROWS, ((block - begin) * sizes.group + member) % SLOTS
                where = tile.q_len - row, tile.sequence, tile.q_start + row, kv_head * sizes.group + member
                step = Step(*where, slot, (block >= met_before).to(gl.int32), gap - row)
                _feed_queries(blocks, crew, n, step)
                if done == 0:
                    for half in gl.static_range(2):
                        if key + half * ROWS < end:
                            reclaim(crew.keys.ring, t)
                            keys.feed(blocks[1:3], crew.keys, t, tile, key + half * ROWS, tags[half])
                            t += 1
                member, taken = pipeline.advance(member, taken, sizes.group)
                n += 1
            if count == 0:  # their gradients, which are zeros, still need the room
                for _ in range((end - key) // ROWS):
                    reclaim(crew.keys.ring, t)
                    mbarrier.arrive(stage(crew.keys.ring.full, t))
                    t += 1
            key, r = end, r + 1
        if tile.k_len > 0:
            ticket = gl.num_programs(0) + pipeline.collect_ticket(pipeline.request_ticket(counter, True))
        else:
            ticket = sizes.tickets
    pipeline.post(crew.rounds, r, (0,))
    _announce(crew, n, (0,))


@gluon.jit
def _of_rows(x: Stats, step: Step, row: gl.tensor, other: gl.tensor) -> gl.tensor:
    start = step.sequence * x.batch_stride + step.head * x.head_stride + step.token
    return gl.load(x.data + start + row, row < step.present, other)


@gluon.jit
def _by_line(block: gl.shared_memory_descriptor, half: gl.tensor) -> gl.tensor:
    """Rows in the order of memory, which is the same for all blocks and needs no address but the first."""
    return view(block, block.dtype, [2, ROWS // 2, ROWS], _UNSWIZZLED).index(half).load(_LINES).to(gl.float32)


@gluon.jit
def measure(lse: Stats, grad_lse: Stats, noise: Dropout, crew: Crew) -> None:
    """Each query's base-2 LSE, `delta = out . grad_out`, and dropout noise."""
    n, row = gl.to_tensor(0), gl.arange(0, ROWS, _ROW_EACH)
    wait(crew.posted, n)
    step = Step(*pipeline.read_note(crew.steps, n)[:7])
    while step.present > 0:
        natural, kept = _of_rows(lse, step, row, -INFINITY), crew.kept_deltas.index(step.slot)
        if noise is not None:
            drawn = _of_rows(Stats(noise.queries, noise.q_batch_stride, 0), step, row, 0)
            stage(crew.noise, n).store(drawn * gl.load(noise.heads + step.head))
        stage(crew.levels, n).store(gl.where(natural == -INFINITY, INFINITY, natural * LOG2E))
        if step.first != 0:
            wait(crew.queries.full, n)
            for half in range(gl.where(step.present > ROWS // 2, 2, 1)):
                pairs = _by_line(stage(crew.outs, n), half) * _by_line(paired(crew.queries, n, 1), half)
                view(kept, gl.float32, [2, ROWS // 2], PLAIN).index(half).store(gl.sum(pairs, 1))
            sync_warps()
        delta = gl.where(row < step.present, kept.load(_ROW_EACH), 0.0)
        if grad_lse is not None:
            delta -= _of_rows(grad_lse, step, row, 0.0)
        stage(crew.deltas, n).store(delta if noise is None else delta / noise.scale)
        signal(crew.measured, n)
        n += 1
        wait(crew.posted, n)
        step = Step(*pipeline.read_note(crew.steps, n)[:7])


@gluon.jit
def write(grads: gl.tuple, crew: Crew) -> None:
    """Sends gradients out, and hands the buffers back. Later rounds add to the queries' in their own precision."""
    r, t, n = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    wait(crew.rounds.full, r)
    note = Round(*pipeline.read_note(crew.rounds.notes, r))
    while note.present > 0:
        for _ in range(note.steps):
            meet_at(gl.to_tensor(STEPPED), gl.to_tensor(WARPGROUP_AND_WRITER))
            step = Step(*pipeline.read_note(crew.steps, n)[:7])
            release(crew.queries, n)
            if step.first != 0:
                copies.store(grads[0], keys.place(grads[0], step, 0, 0), 0, crew.grad_scores.index(1))
            else:
                wait_written()
                copies.add(grads[0], keys.place(grads[0], step, 0, 0), crew.grad_scores.index(1))
            tma.store_wait(0)
            signal(crew.sent, n)
            n += 1
        for half in range(note.width // ROWS):
            wait(crew.finished, t)
            if isinstance(grads[1], tma.tensor_descriptor):
                for which in gl.static_range(2):
                    at = keys.place(grads[1], note, half * ROWS, 0)
                    copies.store(grads[1 + which], at, 0, paired(crew.keys.ring, t, which))
                tma.store_wait(0)
            release(crew.keys.ring, t)
            t += 1
        signal(crew.rounds.empty, r)
        r += 1
        wait(crew.rounds.full, r)
        note = Round(*pipeline.read_note(crew.rounds.notes, r))
