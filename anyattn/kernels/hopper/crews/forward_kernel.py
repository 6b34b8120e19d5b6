"""A forward crew's warpgroup. Both halves of a tile meet each block of keys, which halves the traffic from L2."""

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
from anyattn.kernels.hopper import pipeline, products, softmax
from anyattn.kernels.hopper.arguments import ROWS, Scales, Sizes
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.crews import forward_loader, keys
from anyattn.kernels.hopper.crews.forward_loader import Crew, Tile, next_tile, skipped_by
from anyattn.kernels.hopper.crews.keys import Spec
from anyattn.kernels.hopper.pipeline import paired, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import if_kept, sync_warps, tanh
from anyattn.kernels.hopper.weights import COLUMNS


@gluon.jit
def _masked(
    x: gl.tensor, note: gl.tuple, skipped: gl.tensor, mask: Scores, crew: Crew, t: gl.tensor, spec: Spec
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
def _row_noise(noise: Dropout, tile: Tile, HALF: gl.constexpr, spec: Spec) -> gl.tensor:
    tokens, heads = skipped_by(HALF, spec)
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
    crew: Crew,
    spec: Spec,
    HALVES: gl.constexpr,
) -> None:
    tile = Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])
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
            x = _masked(x, note, skipped_by(half, spec)[0], mask, crew, t, spec)
            x, top, mass, shrink = softmax.advance(x, states[half][1], states[half][2], scales)
            if noise is not None:
                tags = stage(crew.keys.tags, t).load(COLUMNS)[None, :]
                x = if_kept(x, drawn[half][:, None], tags, noise.threshold)
            weights = products.operand(x, k.dtype, ROWS)
            values = warpgroup_mma(weights, v, softmax.times(states[half][0], shrink), is_async=True)
            # Starting the next half's scores before this wait would take more registers than three crews have.
            advanced += ((warpgroup_mma_wait(0, deps=[values, weights])[0], top, mass),)
        states = advanced
        release(crew.keys.ring, t)
    tile = Tile(*pipeline.read_note(crew.tiles.notes, r)[:6])
    sync_warps()
    for half in gl.static_range(HALVES):
        tokens, heads = skipped_by(half, spec)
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
    lse: Stats, sinks: gl.tensor, mask: Scores, noise: Dropout, scales: Scales, crew: Crew, spec: Spec
) -> None:
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    halves, blocks = next_tile(crew, r)[4:]
    while halves > 0:
        if spec.FOLD > 1 or halves > 1:
            _tile(r, u, t, lse, sinks, mask, noise, scales, crew, spec, 2)
        else:
            _tile(r, u, t, lse, sinks, mask, noise, scales, crew, spec, 1)
        r, u, t = r + 1, u + halves, t + blocks
        halves, blocks = next_tile(crew, r)[4:]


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
    crew = forward_loader.allocate(q.dtype)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (lse, sinks, mask, noise, scales, crew, spec)),
            (forward_loader.load, ((q, k, v), table, counter, mask, noise, sizes, crew, spec)),
            (forward_loader.write, (out, crew, spec)),
        ],
        [1, 1],
        [24, 24],
    )
