"""A backward crew's loader warp. It alone knows the schedule: the other warps follow its notes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anyattn.kernels.attention.arguments import UNBOUNDED, Dropout, Scores
from anyattn.kernels.hopper import copies, pipeline, schedule
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.backward_crew import Crew, Round, Step
from anyattn.kernels.hopper.pipeline import paired, reclaim, stage
from anyattn.kernels.tiles import Work, work

_ALL = gl.constexpr(UNBOUNDED)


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
    if step.fresh != 0:
        mbarrier.expect(full, 3 * q.block_type.nbytes)
        copies.load(out, at, full, stage(crew.outs, n))
    else:
        mbarrier.expect(full, 2 * q.block_type.nbytes)
    copies.load(grad_out, at, full, paired(crew.queries, n, 1))
    copies.load(q, at, full, paired(crew.queries, n, 0))


@gluon.jit
def _blocks(tile: Work, sizes: Sizes, key: gl.tensor, end: gl.tensor, low: gl.tensor, high: gl.tensor) -> gl.tuple:
    """The first block of queries that meets the keys from `key` to `end`, and the end of those that do.

    A block that sees none of the keys `low` to `high` meets the nearest, and so gets its gradient of zeros.
    """
    shift = schedule.diagonal(tile.q_len, tile.k_len, sizes)
    first = gl.where(key <= low, 0, gl.where(key > high, _ALL, gl.maximum(key - shift - sizes.right, 0) // ROWS))
    met = gl.where(end <= low, 0, gl.where(end > high, _ALL, gl.cdiv(gl.maximum(end - shift + sizes.left, 0), ROWS)))
    return first, met


@gluon.jit
def _tile(table: gl.tensor, sizes: Sizes, ticket: gl.tensor, WINDOW: gl.constexpr) -> Work:
    if WINDOW:
        tile = schedule.draw(table, sizes, ticket, 1, False)[0]
    else:
        index, head = gl.minimum(ticket, sizes.tickets - 1) // sizes.units, ticket % sizes.units
        row, zero = work(table, sizes.q_len, sizes.k_len, 1, index, 1, 1, False, _ALL), ticket * 0
        k_len = gl.where(ticket < sizes.tickets, row.k_len, 0)
        tile = Work(row.q_start, row.q_len, row.k_start, k_len, row.sequence, zero, zero, zero, head)
    return tile


@gluon.jit
def _step(
    table: gl.tensor,
    sizes: Sizes,
    tile: Work,
    key: gl.tensor,
    block: gl.tensor,
    begin: gl.tensor,
    member: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    WINDOW: gl.constexpr,
) -> Step:
    """The round from `key` meets a block of queries of one member of the group; the ticket starts at `begin`."""
    row, head = block * ROWS, tile.head * sizes.group + member
    diagonal = row + schedule.diagonal(tile.q_len, tile.k_len, sizes)
    earliest = gl.minimum(gl.maximum(diagonal - sizes.left, low), high)
    if WINDOW:
        slot = schedule.query_slot(table, sizes, tile.sequence, tile.q_start, row, head, ROWS)
        fresh, turn = 1, key // TILE - earliest // TILE
    else:
        slot, turn = (block - begin) * sizes.group + member, (earliest < key).to(gl.int32)
        fresh = 1 - turn
    return Step(tile.q_len - row, tile.sequence, tile.q_start + row, head, slot, fresh, turn, key - diagonal)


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
    WINDOW: gl.constexpr,
) -> None:
    sizes = schedule.narrowed(sizes)
    r, t, n, working = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    while working:
        # Even the first ticket is drawn: a program that has not started must hold none that others wait for.
        ticket, share = pipeline.collect_ticket(pipeline.request_ticket(counter, True)), n * 0
        if shares is not None:
            ticket, share = ticket // shares, ticket % shares
        tile = _tile(table, sizes, ticket, WINDOW)
        begin, finish = share, gl.cdiv(tile.q_len, ROWS)
        if shares is not None:
            begin, finish = finish * share // shares, finish * (share + 1) // shares
        low, high = keys.live_range(mask, tile)
        key, working = tile.first, tile.k_len > 0
        while key < (gl.minimum(tile.first + TILE, tile.k_len) if WINDOW else tile.k_len):
            whole = (key + ROWS > low) & (key + ROWS <= high)
            end = key + gl.where(whole & (key == tile.first) if WINDOW else whole, TILE, ROWS)
            first, met = _blocks(tile, sizes, key, end, low, high)
            first = gl.maximum(first, begin)
            count = gl.maximum(gl.minimum(met, finish) - first, 0)
            tags = keys.read_tags(mask, noise, tile, key), keys.read_tags(mask, noise, tile, key + ROWS)
            holes = 0 if mask is None else keys.has_holes(gl.where(end - key > ROWS, tags[1], 1) & tags[0]) * count
            where, steps = (tile.k_len - key, tile.sequence, tile.k_start + key, tile.head), count * sizes.group
            pipeline.post(crew.rounds, r, Round(*where, end - key, steps, holes, gl.where(tile.q_len > 0, share, -1)))
            # Rounds go back and forth, to start on what is still in L2. Under a window all go back, so that a tile
            # is first done with the blocks that the next one waits for.
            back = gl.to_tensor(True) if WINDOW else key & TILE != 0
            taken, heads = n * 0, n * 0
            for done in range(steps):
                block = first + gl.where(back, count - 1 - taken, taken)
                member = gl.where(back, sizes.group - 1 - heads, heads)
                _feed_queries(blocks, crew, n, _step(table, sizes, tile, key, block, begin, member, low, high, WINDOW))
                if done == 0:
                    for half in gl.static_range(2):
                        if key + half * ROWS < end:
                            reclaim(crew.keys.ring, t)
                            keys.feed(blocks[1:3], crew.keys, t, tile, tile.head, key + half * ROWS, tags[half])
                            t += 1
                taken, heads = pipeline.advance(taken, heads, count)
                n += 1
            if steps == 0:  # their gradients, which are zeros, still need the room
                for _ in range((end - key) // ROWS):
                    reclaim(crew.keys.ring, t)
                    mbarrier.arrive(stage(crew.keys.ring.full, t))
                    t += 1
            key, r = end, r + 1
    pipeline.post(crew.rounds, r, (0,))
    _announce(crew, n, (0,))
