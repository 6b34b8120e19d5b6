"""A forward crew's single warps: one draws tiles and loads them, and the other writes their output.

A tile is one or two halves of 64 queries: the second has the next tokens, or the next head. `r` counts a crew's tiles,
`u` their halves, and `t` its blocks of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
)

from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import copies, pipeline, schedule
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.hopper.copies import SWIZZLED
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.keys import Keys, Padding, Spec
from anyattn.kernels.hopper.pipeline import Queue, Ring, reclaim, release, signal, stage, wait
from anyattn.kernels.portable.arguments import Dropout

_HALF_STAGES, _KEY_STAGES = gl.constexpr(4), gl.constexpr(2)


class Tile(NamedTuple):
    present: Any  # these four are a `Block`
    sequence: Any
    token: Any
    head: Any
    halves: Any
    blocks: Any
    key: Any  # the first block's first


class Crew(NamedTuple):
    tiles: Queue
    halves: Ring  # each holds queries, and then their output
    finished: Any  # it holds the output
    keys: Keys
    block_notes: Any  # (left, right, last, holes): the first query's band, the last live key, and whether any is hidden


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Crew:
    halves = gl.allocate_shared_memory(DTYPE, [_HALF_STAGES, ROWS, ROWS], SWIZZLED)
    ring = Ring(halves, pipeline.barriers(_HALF_STAGES, 1), pipeline.barriers(_HALF_STAGES, 1))
    return Crew(
        pipeline.queue(4, 8, 2),
        ring,
        pipeline.barriers(_HALF_STAGES, 1),
        keys.allocate(DTYPE, _KEY_STAGES),
        pipeline.new_notes(_KEY_STAGES, 4),
    )


@gluon.jit
def next_tile(crew: Crew, r: gl.tensor) -> Tile:
    wait(crew.tiles.full, r)
    return Tile(*pipeline.read_note(crew.tiles.notes, r)[:7])


@gluon.jit
def skipped_by(half: gl.tensor, spec: Spec) -> gl.tuple:
    """The tokens and the heads from a tile's start to one of its halves."""
    return half * ROWS * (2 - spec.FOLD), half * (spec.FOLD - 1)


@gluon.jit
def _feed_half(q: tma.tensor_descriptor, crew: Crew, u: gl.tensor, tile: Work, HALF: gl.constexpr, spec: Spec) -> None:
    tokens, heads = skipped_by(HALF, spec)
    token, head = tile.first // spec.FOLD + tokens, tile.head * spec.FOLD + heads
    reclaim(crew.halves, u + HALF)
    at = copies.place(q, tile.sequence, tile.q_start, tile.q_len, token, head)
    copies.fetch(q, at, stage(crew.halves.full, u + HALF), stage(crew.halves.buffers, u + HALF))


@gluon.jit
def load(
    blocks: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    crew: Crew,
    spec: Spec,
) -> None:
    sizes = schedule.narrowed(sizes)
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile = schedule.draw(table, sizes, gl.program_id(0), spec.FOLD, True)[0]
    while tile.q_len > 0:
        token, shift = tile.first // spec.FOLD, schedule.diagonal(tile.q_len, tile.k_len, sizes)
        halves = gl.where((spec.FOLD > 1) | (tile.q_len - token > ROWS), 2, 1)
        first, count = schedule.key_blocks(token, TILE // spec.FOLD, tile.q_len, tile.k_len, shift, sizes, ROWS)
        low, high = keys.live_range(padding, tile)
        if padding is not None:
            end, first = gl.minimum(first + count, high // ROWS + 1), gl.maximum(first, low // ROWS)
            count = gl.maximum(end - first, 0)
        head = tile.head * spec.FOLD
        where = tile.q_len - token, tile.sequence, tile.q_start + token, head
        pipeline.post(crew.tiles, r, Tile(*where, halves, count, first * ROWS))
        _feed_half(blocks[0], crew, u, tile, 0, spec)
        for step in range(gl.maximum(count, 1)):
            if step < count:
                key = (first + step) * ROWS
                tags = keys.read_tags(padding, noise, tile, key, True)
                diagonal, holes = token + shift - key, 0 if padding is None else keys.has_holes(tags)
                reclaim(crew.keys.ring, t)
                note = diagonal - sizes.left, diagonal + sizes.right, high - key, holes
                pipeline.write_note(crew.block_notes, t, note)
                keys.feed(blocks[1:], crew.keys, t, tile, head // sizes.group, key, tags)
                t += 1
            # Its buffer may be the last to come free.
            if (step == 0) & (halves > 1):
                _feed_half(blocks[0], crew, u, tile, 1, spec)
        r, u = r + 1, u + halves
        ticket = gl.num_programs(0) + pipeline.collect_ticket(pipeline.request_ticket(counter, True))
        tile = schedule.draw(table, sizes, ticket, spec.FOLD, True)[0]
    pipeline.post(crew.tiles, r, (0,))


@gluon.jit
def write(out: tma.tensor_descriptor, crew: Crew, spec: Spec) -> None:
    r, u = gl.to_tensor(0), gl.to_tensor(0)
    tile = next_tile(crew, r)
    while tile.halves > 0:
        signal(crew.tiles.empty, r)
        for half in range(tile.halves):
            wait(crew.finished, u)
            copies.store(out, keys.place(out, tile, *skipped_by(half, spec)), 0, stage(crew.halves.buffers, u))
            tma.store_wait(0)
            release(crew.halves, u)
            u += 1
        r += 1
        tile = next_tile(crew, r)
