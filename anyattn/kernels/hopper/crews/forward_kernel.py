"""A crew's forward. A tile is one or two halves of 64 queries: the next tokens, or the next head.

`r` counts a crew's tiles, `u` their halves, and `t` its blocks of keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from anyattn.kernels.attention.arguments import Dropout, Scores, Stats
from anyattn.kernels.attention.scores import INFINITY
from anyattn.kernels.hopper import copies, pipeline, products, schedule, softmax
from anyattn.kernels.hopper.arguments import ROWS, TILE, Scales, Sizes
from anyattn.kernels.hopper.copies import SWIZZLED, Place
from anyattn.kernels.hopper.crews import keys
from anyattn.kernels.hopper.crews.keys import Keys, Spec
from anyattn.kernels.hopper.pipeline import Queue, Ring, paired, reclaim, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import if_kept, sync_warps, tanh
from anyattn.kernels.hopper.weights import COLUMNS
from anyattn.kernels.tiles import Work

_HALF_STAGES, _KEY_STAGES = gl.constexpr(4), gl.constexpr(2)


class _Tile(NamedTuple):
    present: Any  # these four are a `Block`
    sequence: Any
    token: Any
    head: Any
    halves: Any
    blocks: Any


class _Crew(NamedTuple):
    tiles: Queue
    halves: Ring  # each holds queries, and then their output
    finished: Any  # it holds the output
    keys: Keys
    block_notes: Any  # (left, right, last, holes): the first query's band, the last key, and whether any is hidden


@gluon.jit
def _allocate(DTYPE: gl.constexpr) -> _Crew:
    halves = gl.allocate_shared_memory(DTYPE, [_HALF_STAGES, ROWS, ROWS], SWIZZLED)
    ring = Ring(halves, pipeline.barriers(_HALF_STAGES, 1), pipeline.barriers(_HALF_STAGES, 1))
    return _Crew(
        pipeline.queue(4, 8, 2),
        ring,
        pipeline.barriers(_HALF_STAGES, 1),
        keys.allocate(DTYPE, _KEY_STAGES),
        pipeline.new_notes(_KEY_STAGES, 4),
    )


@gluon.jit
def _skipped(half: gl.tensor, spec: Spec) -> gl.tuple:
    """The tokens and the heads from a tile's start to one of its halves."""
    return half * ROWS * (2 - spec.FOLD), half * (spec.FOLD - 1)


@gluon.jit
def _feed_half(q: tma.tensor_descriptor, crew: _Crew, u: gl.tensor, tile: Work, HALF: gl.constexpr, spec: Spec) -> None:
    tokens, heads = _skipped(HALF, spec)
    token, head = tile.first // spec.FOLD + tokens, tile.head * spec.FOLD + heads
    reclaim(crew.halves, u + HALF)
    at = copies.place(q, tile.sequence, tile.q_start, tile.q_len, token, head)
    copies.fetch(q, at, stage(crew.halves.full, u + HALF), stage(crew.halves.buffers, u + HALF))


@gluon.jit
def _load(
    blocks: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    mask: Scores,
    noise: Dropout,
    sizes: Sizes,
    crew: _Crew,
    spec: Spec,
) -> None:
    sizes = schedule.narrowed(sizes)
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile = schedule.draw(table, sizes, gl.program_id(0), spec.FOLD, True)[0]
    while tile.q_len > 0:
        token, shift = tile.first // spec.FOLD, schedule.diagonal(tile.q_len, tile.k_len, sizes)
        halves = gl.where((spec.FOLD > 1) | (tile.q_len - token > ROWS), 2, 1)
        first, count = schedule.key_blocks(token, TILE // spec.FOLD, tile.q_len, tile.k_len, shift, sizes, ROWS)
        if mask is not None:
            low, high = keys.live_range(mask, tile)
            end, first = gl.minimum(first + count, high // ROWS + 1), gl.maximum(first, low // ROWS)
            count = gl.maximum(end - first, 0)
        head = tile.head * spec.FOLD
        pipeline.post(
            crew.tiles, r, _Tile(tile.q_len - token, tile.sequence, tile.q_start + token, head, halves, count)
        )
        _feed_half(blocks[0], crew, u, tile, 0, spec)
        owner = Work(*tile[:8], head // sizes.group)
        for step in range(gl.maximum(count, 1)):
            if step < count:
                key = (first + step) * ROWS
                tags = keys.read_tags(mask, noise, tile, key)
                diagonal, holes = token + shift - key, 0 if mask is None else keys.has_holes(tags)
                reclaim(crew.keys.ring, t)
                pipeline.write_note(
                    crew.block_notes, t, (diagonal - sizes.left, diagonal + sizes.right, tile.k_len - 1 - key, holes)
                )
                keys.feed(blocks[1:], crew.keys, t, owner, key, tags)
                t += 1
            # Its buffer may be the last to come free.
            if (step == 0) & (halves > 1):
                _feed_half(blocks[0], crew, u, tile, 1, spec)
        r, u = r + 1, u + halves
        ticket = gl.num_programs(0) + pipeline.collect_ticket(pipeline.request_ticket(counter, True))
        tile = schedule.draw(table, sizes, ticket, spec.FOLD, True)[0]
    pipeline.post(crew.tiles, r, (0,))


@gluon.jit
def _write(out: tma.tensor_descriptor, crew: _Crew, spec: Spec) -> None:
    r, u = gl.to_tensor(0), gl.to_tensor(0)
    wait(crew.tiles.full, r)
    tile = _Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])
    while tile.halves > 0:
        signal(crew.tiles.empty, r)
        for half in range(tile.halves):
            wait(crew.finished, u)
            copies.store(out, keys.place(out, tile, *_skipped(half, spec)), 0, stage(crew.halves.buffers, u))
            tma.store_wait(0)
            release(crew.halves, u)
            u += 1
        r += 1
        wait(crew.tiles.full, r)
        tile = _Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])


@gluon.jit
def _masked(
    x: gl.tensor, note: gl.tuple, skipped: gl.tensor, mask: Scores, crew: _Crew, t: gl.tensor, spec: Spec
) -> gl.tensor:
    left, right, last, holes = note
    row = skipped + products.row_index(ROWS)
    if spec.RIGHT:
        if gl.minimum(right + skipped, last) < ROWS - 1:
            x = gl.where(products.between(None, gl.minimum(right + row, last), ROWS), x, -INFINITY)
    elif mask is None and last < ROWS - 1:
        x = gl.where(products.between(None, row * 0 + last, ROWS), x, -INFINITY)
    if spec.LEFT and left + skipped + ROWS - 1 > 0:
        x = gl.where(products.between(left + row, None, ROWS), x, -INFINITY)
    if mask is not None and holes != 0:
        x = gl.where(stage(crew.keys.tags, t).load(COLUMNS)[None, :] != 0, x, -INFINITY)
    return x


@gluon.jit
def _row_noise(noise: Dropout, tile: _Tile, HALF: gl.constexpr, spec: Spec) -> gl.tensor:
    tokens, heads = _skipped(HALF, spec)
    row = tokens + products.row_index(ROWS)
    drawn = gl.load(noise.queries + (tile.sequence * noise.q_batch_stride + tile.token) + row, row < tile.present, 0)
    return drawn * gl.load(noise.heads + tile.head + heads)


@gluon.jit
def _tile(
    r: gl.tensor,
    u: gl.tensor,
    start: gl.tensor,
    lse: Stats,
    sinks: gl.tensor,
    mask: Scores,
    noise: Dropout,
    scales: Scales,
    crew: _Crew,
    spec: Spec,
    HALVES: gl.constexpr,
) -> None:
    tile = _Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])
    states: gl.tuple = ()
    drawn: gl.tuple = ()
    for half in gl.static_range(HALVES):
        states += ((products.zeros(ROWS),) + softmax.begin(ROWS),)  # noqa: RUF005
        if noise is not None:
            drawn += (_row_noise(noise, tile, half, spec),)
    for half in gl.static_range(HALVES):
        wait(crew.halves.full, u + half)
    for t in range(start, start + tile.blocks):
        wait(crew.keys.ring.full, t)
        note = pipeline.read_note(crew.block_notes, t)
        if mask is not None and note[3] != 0:
            keys.clear_hidden(crew.keys, t, 1)
        k, v = paired(crew.keys.ring, t, 0), paired(crew.keys.ring, t, 1)
        advanced: gl.tuple = ()
        for half in gl.static_range(HALVES):
            scores = products.start(stage(crew.halves.buffers, u + half + (t >> 31)), k.permute((1, 0)))
            x = warpgroup_mma_wait(0, deps=[scores])
            if spec.SOFTCAP:
                x = tanh(x * scales.tanh)
            x = _masked(x, note, _skipped(half, spec)[0], mask, crew, t, spec)
            x, top, mass, shrink = softmax.advance(x, states[half][1], states[half][2], scales)
            if noise is not None:
                tags = stage(crew.keys.tags, t).load(COLUMNS)[None, :]
                x = if_kept(x, drawn[half][:, None], tags, noise.threshold.to(gl.int32))
            weights = products.operand(x, k.dtype, ROWS)
            values = warpgroup_mma(weights, v, softmax.times(states[half][0], shrink), is_async=True)
            # Starting the next half's scores before this wait would take more registers than three crews have.
            advanced += ((warpgroup_mma_wait(0, deps=[values, weights])[0], top, mass),)
        states = advanced
        release(crew.keys.ring, t)
    tile = _Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])
    sync_warps()
    for half in gl.static_range(HALVES):
        tokens, heads = _skipped(half, spec)
        at, row = Place(tile.sequence, tile.token + tokens, tile.head + heads), products.row_index(ROWS)
        factor, natural = softmax.finish(states[half][1], states[half][2], sinks, at.head)
        first = at.outer * lse.batch_stride + at.head * lse.head_stride + at.token
        gl.store(lse.data + first + row, natural, row < tile.present - tokens)
        piece = softmax.times(states[half][0], factor if noise is None else factor * noise.scale)
        stage(crew.halves.buffers, u + half).store(piece.to(crew.halves.buffers.dtype))
        fence_async_shared()
        signal(crew.finished, u + half)
    mbarrier.arrive(stage(crew.tiles.empty, r))


@gluon.jit
def _multiply(
    lse: Stats,
    sinks: gl.tensor,
    mask: Scores,
    noise: Dropout,
    scales: Scales,
    crew: _Crew,
    spec: Spec,
) -> None:
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    wait(crew.tiles.full, r)
    halves, blocks = pipeline.read_note(crew.tiles.notes, r)[4:6]
    while halves > 0:
        if spec.FOLD > 1 or halves > 1:
            _tile(r, u, t, lse, sinks, mask, noise, scales, crew, spec, 2)
        else:
            _tile(r, u, t, lse, sinks, mask, noise, scales, crew, spec, 1)
        r, u, t = r + 1, u + halves, t + blocks
        wait(crew.tiles.full, r)
        halves, blocks = pipeline.read_note(crew.tiles.notes, r)[4:6]


@gluon.jit
def attend_in_crews(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: Stats,
    sinks: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    mask: Scores,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    spec: Spec,
) -> None:
    crew = _allocate(q.dtype)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (lse, sinks, mask, noise, scales, crew, spec)),
            (_load, ((q, k, v), table, counter, mask, noise, sizes, crew, spec)),
            (_write, (out, crew, spec)),
        ],
        [1, 1],
        [24, 24],
    )
