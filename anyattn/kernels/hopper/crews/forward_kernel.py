"""A forward crew's warpgroup. Both halves of a tile meet each block of keys, which halves the traffic from L2."""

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

from anyattn.kernels.hopper import pipeline, products, softmax
from anyattn.kernels.hopper.arguments import ROWS, Scales, Sizes
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.crews import biases, forward_loader, keys
from anyattn.kernels.hopper.crews.forward_loader import Crew, Tile, next_tile, skipped_by
from anyattn.kernels.hopper.crews.keys import Padding, Spec
from anyattn.kernels.hopper.pipeline import paired, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import if_kept, sync_warps, tanh
from anyattn.kernels.portable.arguments import Dropout, Stats
from anyattn.kernels.portable.scores import INFINITY


class _Cursor(NamedTuple):
    r: Any
    u: Any
    t: Any
    block: Any  # of the tile
    taken: Any  # squares of a bias


@gluon.jit
def _masked(
    x: gl.tensor, note: gl.tuple, skipped: gl.tensor, padding: Padding, crew: Crew, t: gl.tensor, spec: Spec
) -> gl.tensor:
    N: gl.constexpr = x.shape[1]
    left, right, last, holes = note
    row = skipped + products.row_index(N)
    if spec.RIGHT:
        if gl.minimum(right + skipped, last) < N - 1:
            x = gl.where(products.between(None, gl.minimum(right + row, last), N), x, -INFINITY)
    elif padding is None and last < N - 1:
        x = gl.where(products.between(None, row * 0 + last, N), x, -INFINITY)
    if spec.LEFT and left + skipped + ROWS - 1 > 0:
        x = gl.where(products.between(left + row, None, N), x, -INFINITY)
    if padding is not None and holes != 0:
        x = gl.where(products.by_column(stage(crew.keys.tags, t), N) != 0, x, -INFINITY)
    return x


@gluon.jit
def _row_noise(noise: Dropout, tile: Tile, HALF: gl.constexpr, spec: Spec) -> gl.tensor:
    tokens, heads = skipped_by(HALF, spec)
    row = tokens + products.row_index(ROWS)
    drawn = gl.load(noise.queries + (tile.sequence * noise.q_batch_stride + tile.token) + row, row < tile.present, 0)
    return (drawn | 1) * (gl.load(noise.heads + tile.head + heads) | 1)


@gluon.jit
def _request_bias(bias: gl.tuple, crew: Crew, r: gl.tensor, block: gl.tensor, HALF: gl.constexpr, spec: Spec) -> None:
    tile = Tile(*pipeline.read_note(crew.tiles.notes, r)[:7])
    tokens, heads = skipped_by(HALF, spec)
    if block < tile.blocks:
        biases.request(*bias, Place(tile.sequence, tile.token + tokens, tile.head + heads), tile.key + block * ROWS)


@gluon.jit
def _block(
    states: gl.tuple,
    drawn: gl.tuple,
    note: gl.tuple,
    at: _Cursor,
    padding: Padding,
    bias: gl.tuple,
    noise: Dropout,
    scales: Scales,
    crew: Crew,
    spec: Spec,
    KEYS: gl.constexpr,
) -> gl.tuple:
    """Each half's total, top and mass after one more block. Its keys past `KEYS` must not be live."""
    HALVES: gl.constexpr = len(states)
    zero = pipeline.nought(at.t, KEYS // ROWS)
    k, v = paired(crew.keys.ring, at.t + zero, 0).slice(0, KEYS), paired(crew.keys.ring, at.t + zero, 1).slice(0, KEYS)
    advanced: gl.tuple = ()
    for half in gl.static_range(HALVES):
        total, top, mass = states[half]
        if bias is not None:
            square = biases.take(bias[1], at.taken + half, False)
        scores = products.start(stage(crew.halves.buffers, at.u + half + zero), k.permute((1, 0)))
        if bias is not None:
            sync_warps()
            _request_bias(bias, crew, at.r, at.block + (half + 1) // HALVES, (half + 1) % HALVES, spec)
        x = warpgroup_mma_wait(0, deps=[scores])
        if bias is not None:
            x = gl.fma(x, scales.gradient, square.to(gl.float32))
        if spec.SOFTCAP:
            x = tanh(x * scales.tanh)
        x = _masked(x, note, skipped_by(half, spec)[0], padding, crew, at.t, spec)
        x, top, mass, shrink = softmax.advance(x, top, mass, scales.logits if bias is None else 1.0)
        if noise is not None:
            tags = products.by_column(stage(crew.keys.tags, at.t), KEYS)
            x = if_kept(x, products.by_row(drawn[half], x), tags, noise.threshold)
        weights = products.operand(x, k.dtype, ROWS)
        values = warpgroup_mma(weights, v, softmax.times(total, shrink), is_async=True)
        # Starting the next half's scores before this wait would take more registers than three crews have.
        advanced += ((warpgroup_mma_wait(0, deps=[values, weights])[0], top, mass),)
    return advanced


@gluon.jit
def _tile(
    r: gl.tensor,
    u: gl.tensor,
    start: gl.tensor,
    taken: gl.tensor,
    lse: Stats,
    sinks: gl.tensor,
    padding: Padding,
    bias: gl.tuple,
    noise: Dropout,
    scales: Scales,
    crew: Crew,
    spec: Spec,
    HALVES: gl.constexpr,
) -> None:
    tile = Tile(*pipeline.read_note(crew.tiles.notes, r)[:7])
    if bias is not None:
        _request_bias(bias, crew, r, r * 0, 0, spec)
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
        if padding is not None and note[3] != 0:
            keys.clear_hidden(crew.keys, t, 1)
        cursor = _Cursor(r, u, t, t - start, taken + (t - start) * HALVES)
        if spec.NARROW and note[2] < ROWS // 2:
            states = _block(states, drawn, note, cursor, padding, bias, noise, scales, crew, spec, ROWS // 2)
        else:
            states = _block(states, drawn, note, cursor, padding, bias, noise, scales, crew, spec, ROWS)
        release(crew.keys.ring, t)
    tile = Tile(*pipeline.read_note(crew.tiles.notes, r)[:7])
    sync_warps()
    for half in gl.static_range(HALVES):
        tokens, heads = skipped_by(half, spec)
        at, row = Place(tile.sequence, tile.token + tokens, tile.head + heads), products.row_index(ROWS)
        factor, natural = softmax.finish(
            states[half][1], states[half][2], sinks, at.head, scales.logits if bias is None else 1.0
        )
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
    padding: Padding,
    bias: gl.tuple,
    noise: Dropout,
    scales: Scales,
    crew: Crew,
    spec: Spec,
) -> None:
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    taken = gl.to_tensor(0)
    halves, blocks = next_tile(crew, r)[4:6]
    while halves > 0:
        if spec.FOLD > 1 or halves > 1:
            _tile(r, u, t, taken, lse, sinks, padding, bias, noise, scales, crew, spec, 2)
        else:
            _tile(r, u, t, taken, lse, sinks, padding, bias, noise, scales, crew, spec, 1)
        r, u, t, taken = r + 1, u + halves, t + blocks, taken + halves * blocks
        halves, blocks = next_tile(crew, r)[4:6]


@gluon.jit
def attend_in_crews(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    squares: tma.tensor_descriptor,
    lse: Stats,
    sinks: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    spec: Spec,
) -> None:
    crew = forward_loader.allocate(q.dtype)
    bias = None if squares is None else (squares, biases.allocate(squares))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (lse, sinks, padding, None if squares is None else bias, noise, scales, crew, spec)),
            (forward_loader.load, ((q, k, v), table, counter, padding, noise, sizes, crew, spec)),
            (forward_loader.write, (out, crew, spec)),
        ],
        [1, 1],
        [24, 24],
    )
