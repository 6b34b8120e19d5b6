"""The short-sequence backward's producer warp. It alone knows the schedule: the others follow its messages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.hopper import pipeline, scheduler, tma_copy
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.hopper.pipeline import paired, reclaim, stage
from anyattn.kernels.hopper.short import keys
from anyattn.kernels.hopper.short.backward_shared import (
    AWAITED,
    FEW,
    FIRST_ONLY,
    HOLES,
    MORE,
    SECOND_ONLY,
    Round,
    Shared,
    Step,
)
from anyattn.kernels.hopper.short.biases import Learned
from anyattn.kernels.hopper.short.keys import Padding
from anyattn.kernels.portable.arguments import UNBOUNDED, Dropout

_ALL = gl.constexpr(UNBOUNDED)


@gluon.jit
def _announce(shared: Shared, n: gl.tensor, fields: gl.tuple) -> None:
    pipeline.write_message(shared.steps, n, fields)
    mbarrier.arrive(stage(shared.posted, n))


@gluon.jit
def _feed_queries(blocks: gl.tuple, shared: Shared, n: gl.tensor, step: Step) -> None:
    q, _, _, grad_out, out = blocks
    at, full = keys.coords(q, step, 0, 0), stage(shared.queries.full, n)
    _announce(shared, n, step)
    reclaim(shared.queries, n)
    if step.turn == 0:
        mbarrier.expect(full, 3 * q.block_type.nbytes)
        tma_copy.load(out, at, full, stage(shared.outs, n))
    else:
        mbarrier.expect(full, 2 * q.block_type.nbytes)
    tma_copy.load(grad_out, at, full, paired(shared.queries, n, 1))
    tma_copy.load(q, at, full, paired(shared.queries, n, 0))


@gluon.jit
def _blocks(tile: Work, sizes: Sizes, key: gl.tensor, end: gl.tensor, low: gl.tensor, high: gl.tensor) -> gl.tuple:
    """The first block of queries that meets the keys from `key` to `end`, and the end of those that do.

    A block that sees none of the keys `low` to `high` meets the nearest, and so gets its gradient of zeros.
    """
    shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
    first = gl.where(key <= low, 0, gl.where(key > high, _ALL, gl.maximum(key - shift - sizes.right, 0) // ROWS))
    met = gl.where(end <= low, 0, gl.where(end > high, _ALL, gl.cdiv(gl.maximum(end - shift + sizes.left, 0), ROWS)))
    return first, met


@gluon.jit
def _step(
    table: gl.tensor,
    sizes: Sizes,
    tile: Work,
    key: gl.tensor,
    block: gl.tensor,
    member: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    flags: gl.tensor,
) -> Step:
    """The round from `key` meets a block of queries of one member of the group."""
    row, head = block * ROWS, tile.head * sizes.group + member
    diagonal = row + scheduler.diagonal(tile.q_len, tile.k_len, sizes)
    slot = scheduler.sum_slot(table, sizes, tile.sequence, tile.q_start, tile.k_start, row, head, ROWS)
    turn = key // TILE - gl.minimum(gl.maximum(diagonal - sizes.left, low), high) // TILE
    flags |= gl.where(tile.first + TILE <= gl.minimum(diagonal + ROWS - 1 + sizes.right, high), AWAITED, 0)
    flags |= gl.where(key >= diagonal + sizes.right, FIRST_ONLY, 0) | gl.where(tile.q_len - row <= ROWS // 2, FEW, 0)
    flags |= gl.where(key + ROWS <= diagonal - sizes.left, SECOND_ONLY, 0)
    return Step(tile.q_len - row, tile.sequence, tile.q_start + row, head, slot, turn, flags, key - diagonal)


@gluon.jit
def produce(
    blocks: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    splits: gl.tensor,
    learned: Learned,
    shared: Shared,
) -> None:
    """The last queries go first, so that under a window a tile is first done with those that the next waits for."""
    sizes = scheduler.as_int32(sizes)
    r, t, n, working = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    while working:
        # Even the first work id is drawn: a program that has not started must hold none that others wait for.
        work_id, split = pipeline.collect_work_id(pipeline.request_work_id(counter, True)), n * 0
        if splits is not None:
            work_id, split = work_id // splits, work_id % splits
        tile = scheduler.tile_of(table, sizes, work_id, 1, False)[0]
        if learned is not None and learned.by_head != 0:
            unit = tile.sequence * sizes.kv_heads + tile.head
            sequence, head = unit % sizes.sequences, unit // sizes.sequences
            tile = Work(tile.q_start, tile.q_len, tile.k_start, tile.k_len, sequence, tile.first, head)
        begin, finish = split, gl.cdiv(tile.q_len, ROWS)
        if splits is not None:
            begin, finish = part_of(finish, split, splits)
        low, high = keys.live_range(padding, tile)
        key, working = tile.first, tile.k_len > 0
        while key < gl.minimum(tile.first + TILE, tile.k_len):
            end = gl.where(key + ROWS == low // ROWS * ROWS, key + ROWS, tile.first + TILE)
            halves = gl.where((end - key > ROWS) & (key + ROWS <= high), 2, 1)
            first, met = _blocks(tile, sizes, key, key + halves * ROWS, low, high)
            last_block = gl.minimum(met, finish) - 1
            count = gl.maximum(last_block + 1 - gl.maximum(first, begin), 0)
            steps = count * sizes.group
            tags = [keys.read_tags(padding, noise, tile, at, count > 0) for at in (key, key + ROWS)]
            holes = (key + halves * ROWS > tile.k_len).to(gl.int32)
            if padding is not None:
                holes = keys.has_holes(gl.where(halves > 1, tags[1], 1) & tags[0])
            where = gl.minimum(end, tile.k_len) - key, tile.sequence, tile.k_start + key, tile.head
            owner = gl.where(tile.q_len > 0, split, -1)
            pipeline.post(shared.rounds, r, Round(*where, gl.where(count > 0, halves, 0), holes, owner))
            taken, member, round_flags = n * 0, n * 0, holes * HOLES + gl.where(halves == 1, FIRST_ONLY, 0)
            for done in range(steps):
                flags = round_flags + gl.where(done + 1 < steps, MORE, 0)
                _feed_queries(
                    blocks, shared, n, _step(table, sizes, tile, key, last_block - taken, member, low, high, flags)
                )
                if done == 0:
                    for half in gl.static_range(2):
                        if half < halves:
                            reclaim(shared.keys.pipe, t)
                            keys.feed(blocks[1:3], shared.keys, t, tile, tile.head, key + half * ROWS, tags[half])
                            t += 1
                taken, member = pipeline.advance(taken, member, count)
                n += 1
            key, r = end, r + 1
    pipeline.post(shared.rounds, r, (0,))
    _announce(shared, n, (0,))
