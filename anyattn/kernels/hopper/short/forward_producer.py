"""The short-sequence forward's producer warp, which picks tiles and loads them, and the warp that stores the output.

A tile is one or two halves of 64 queries: the second has the next tokens, or the next head. `r` counts a program's
tiles, `u` their halves, and `t` its blocks of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
)

from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import pipeline, scheduler, tma_copy
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, Sizes
from anyattn.kernels.hopper.pipeline import Pipeline, Queue, reclaim, release, signal, stage, wait
from anyattn.kernels.hopper.short import keys
from anyattn.kernels.hopper.short.keys import Keys, Padding
from anyattn.kernels.hopper.tma_copy import SWIZZLED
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


class Shared(NamedTuple):
    tiles: Queue
    halves: Pipeline  # each holds queries, and then their output
    finished: Any  # it holds the output
    keys: Keys
    block_messages: (
        Any  # (left, right, last, holes): the first query's band, the last live key, and whether any is hidden
    )


@gluon.jit
def allocate(DTYPE: gl.constexpr) -> Shared:
    halves = gl.allocate_shared_memory(DTYPE, [_HALF_STAGES, ROWS, ROWS], SWIZZLED)
    pipe = Pipeline(halves, pipeline.barriers(_HALF_STAGES, 1), pipeline.barriers(_HALF_STAGES, 1))
    return Shared(
        pipeline.queue(4, 8, 2),
        pipe,
        pipeline.barriers(_HALF_STAGES, 1),
        keys.allocate(DTYPE, _KEY_STAGES),
        pipeline.new_messages(_KEY_STAGES, 4),
    )


@gluon.jit
def next_tile(shared: Shared, r: gl.tensor) -> Tile:
    wait(shared.tiles.full, r)
    return Tile(*pipeline.read_message(shared.tiles.messages, r)[:7])


@gluon.jit
def skipped_by(half: gl.tensor, spec: Config) -> gl.tuple:
    """The tokens and the heads from a tile's start to one of its halves."""
    return half * ROWS * (2 - spec.PACK_GQA), half * (spec.PACK_GQA - 1)


@gluon.jit
def _feed_half(
    q: tma.tensor_descriptor, shared: Shared, u: gl.tensor, tile: Work, HALF: gl.constexpr, spec: Config
) -> None:
    tokens, heads = skipped_by(HALF, spec)
    token, head = tile.first // spec.PACK_GQA + tokens, tile.head * spec.PACK_GQA + heads
    reclaim(shared.halves, u + HALF)
    at = tma_copy.coords(q, tile.sequence, tile.q_start, tile.q_len, token, head)
    tma_copy.fetch(q, at, stage(shared.halves.full, u + HALF), stage(shared.halves.buffers, u + HALF))


@gluon.jit
def produce(
    blocks: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    shared: Shared,
    spec: Config,
) -> None:
    sizes = scheduler.as_int32(sizes)
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile = scheduler.tile_of(table, sizes, gl.program_id(0), spec.PACK_GQA, True)[0]
    while tile.q_len > 0:
        token, shift = tile.first // spec.PACK_GQA, scheduler.diagonal(tile.q_len, tile.k_len, sizes)
        halves = gl.where((spec.PACK_GQA > 1) | (tile.q_len - token > ROWS), 2, 1)
        first, count = scheduler.key_blocks(token, TILE // spec.PACK_GQA, tile.q_len, tile.k_len, shift, sizes, ROWS)
        low, high = keys.live_range(padding, tile)
        if padding is not None:
            end, first = gl.minimum(first + count, high // ROWS + 1), gl.maximum(first, low // ROWS)
            count = gl.maximum(end - first, 0)
        head = tile.head * spec.PACK_GQA
        where = tile.q_len - token, tile.sequence, tile.q_start + token, head
        pipeline.post(shared.tiles, r, Tile(*where, halves, count, first * ROWS))
        _feed_half(blocks[0], shared, u, tile, 0, spec)
        for step in range(gl.maximum(count, 1)):
            if step < count:
                key = (first + step) * ROWS
                tags = keys.read_tags(padding, noise, tile, key, True)
                diagonal, holes = token + shift - key, 0 if padding is None else keys.has_holes(tags)
                reclaim(shared.keys.pipe, t)
                message = diagonal - sizes.left, diagonal + sizes.right, high - key, holes
                pipeline.write_message(shared.block_messages, t, message)
                keys.feed(blocks[1:], shared.keys, t, tile, head // sizes.group, key, tags)
                t += 1
            # Its buffer may be the last to come free.
            if (step == 0) & (halves > 1):
                _feed_half(blocks[0], shared, u, tile, 1, spec)
        r, u = r + 1, u + halves
        work_id = gl.num_programs(0) + pipeline.collect_work_id(pipeline.request_work_id(counter, True))
        tile = scheduler.tile_of(table, sizes, work_id, spec.PACK_GQA, True)[0]
    pipeline.post(shared.tiles, r, (0,))


@gluon.jit
def write(out: tma.tensor_descriptor, shared: Shared, spec: Config) -> None:
    r, u = gl.to_tensor(0), gl.to_tensor(0)
    tile = next_tile(shared, r)
    while tile.halves > 0:
        signal(shared.tiles.empty, r)
        for half in range(tile.halves):
            wait(shared.finished, u)
            tma_copy.store(out, keys.coords(out, tile, *skipped_by(half, spec)), 0, stage(shared.halves.buffers, u))
            tma.store_wait(0)
            release(shared.halves, u)
            u += 1
        r += 1
        tile = next_tile(shared, r)
