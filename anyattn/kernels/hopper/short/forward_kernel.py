"""The short-sequence forward: online softmax, with three persistent programs on each SM.

A tile is two halves of 64 queries. Both meet each block of 64 keys, which halves the traffic from L2. The consumer
warpgroup is here; its producer warp and the warp that stores the output are in `forward_producer`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)

from anyattn.kernels.hopper import heads, options, pipeline, softmax, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, Scales, Sizes
from anyattn.kernels.hopper.pipeline import paired, release, signal, stage, wait
from anyattn.kernels.hopper.primitives import if_kept, sync_warps, tanh
from anyattn.kernels.hopper.short import biases, forward_producer, key_biases, keys
from anyattn.kernels.hopper.short.forward_producer import Shared, Tile, next_tile, skipped_by
from anyattn.kernels.hopper.short.keys import Padding
from anyattn.kernels.hopper.tma_copy import Coords
from anyattn.kernels.portable.arguments import Dropout, Slopes, Stats
from anyattn.kernels.portable.scores import INFINITY


class _Given(NamedTuple):
    lse: Stats
    gains: Any
    sinks: Any
    padding: Padding
    bias: Any  # its descriptor and its inbox
    terms: Stats  # a bias for each key
    slopes: Slopes
    noise: Dropout
    scales: Scales
    sizes: Sizes


class _Cursor(NamedTuple):
    r: Any
    u: Any
    t: Any
    block: Any  # of the tile
    taken: Any  # blocks of a bias


@gluon.jit
def _masked(
    x: gl.tensor, message: gl.tuple, skipped: gl.tensor, padding: Padding, shared: Shared, t: gl.tensor, spec: Config
) -> gl.tensor:
    N: gl.constexpr = x.shape[1]
    left, right, last, holes = message
    row = skipped + wgmma.row_index(N)
    if spec.RIGHT:
        if gl.minimum(right + skipped, last) < N - 1:
            x = gl.where(wgmma.between(None, gl.minimum(right + row, last), N), x, -INFINITY)
    elif padding is None and last < N - 1:
        x = gl.where(wgmma.between(None, row * 0 + last, N), x, -INFINITY)
    if spec.LEFT and left + skipped + ROWS - 1 > 0:
        x = gl.where(wgmma.between(left + row, None, N), x, -INFINITY)
    if padding is not None and holes != 0:
        x = gl.where(wgmma.by_column(stage(shared.keys.tags, t), N) != 0, x, -INFINITY)
    return x


@gluon.jit
def _row_noise(noise: Dropout, tile: Tile, HALF: gl.constexpr, spec: Config) -> gl.tensor:
    tokens, members = skipped_by(HALF, spec)
    row = tokens + wgmma.row_index(ROWS)
    drawn = gl.load(noise.queries + (tile.sequence * noise.q_batch_stride + tile.token) + row, row < tile.present, 0)
    return (drawn | 1) * (gl.load(noise.queries + noise.head_offset + tile.head + members) | 1)


@gluon.jit
def _request_bias(
    bias: gl.tuple, shared: Shared, r: gl.tensor, block: gl.tensor, HALF: gl.constexpr, spec: Config
) -> None:
    tile = Tile(*pipeline.read_message(shared.tiles.messages, r)[:7])
    tokens, members = skipped_by(HALF, spec)
    if block < tile.blocks:
        biases.request(*bias, Coords(tile.sequence, tile.token + tokens, tile.head + members), tile.key + block * ROWS)


@gluon.jit
def _logit_scale(given: _Given) -> gl.tensor:
    return given.scales.logits if given.bias is None and given.terms is None else 1.0


@gluon.jit
def _block(
    states: gl.tuple,
    drawn: gl.tuple,
    message: gl.tuple,
    at: _Cursor,
    given: _Given,
    shared: Shared,
    spec: Config,
    KEYS: gl.constexpr,
) -> gl.tuple:
    """Each half's accumulator, `row_max` and `row_sum` after one more block. Its keys past `KEYS` must not be live."""
    HALVES: gl.constexpr = len(states)
    scales = given.scales
    zero = pipeline.opaque_zero(at.t, KEYS // ROWS)
    k, v = (
        paired(shared.keys.pipe, at.t + zero, 0).slice(0, KEYS),
        paired(shared.keys.pipe, at.t + zero, 1).slice(0, KEYS),
    )
    advanced: gl.tuple = ()
    for half in gl.static_range(HALVES):
        acc, row_max, row_sum = states[half]
        if given.bias is not None:
            bias_block = biases.take(given.bias[1], at.taken + half, False)
        scores = heads.start_scores(stage(shared.halves.buffers, at.u + half + zero), k, spec.HEAD_WIDTH)
        if given.bias is not None:
            sync_warps()
            _request_bias(given.bias, shared, at.r, at.block + (half + 1) // HALVES, (half + 1) % HALVES, spec)
        if given.terms is not None or given.slopes is not None:
            tile = Tile(*pipeline.read_message(shared.tiles.messages, at.r)[:7])
            head = tile.head + skipped_by(half, spec)[1]
        if given.terms is not None:
            row = options.row_of(given.terms, tile.sequence, head)
            bias_block = key_biases.load_by_column(given.terms, row, tile.key + at.block * ROWS, KEYS)
        if given.slopes is not None:
            slope = options.load_slopes(given.slopes, tile.sequence, head)
        x = warpgroup_mma_wait(0, deps=[scores])
        if given.bias is not None or given.terms is not None:
            x = gl.fma(x, scales.products, bias_block.to(gl.float32))
        if spec.SOFTCAP:
            x = tanh(x * scales.tanh)
        if given.slopes is not None:
            diagonal = message[1] - given.sizes.right.to(gl.int32) + skipped_by(half, spec)[0]
            x = options.with_alibi(x, slope, diagonal, scales, 1)
        x = _masked(x, message, skipped_by(half, spec)[0], given.padding, shared, at.t, spec)
        x, row_max, row_sum, rescale = softmax.advance(x, row_max, row_sum, _logit_scale(given), False)
        if given.noise is not None:
            tags = wgmma.by_column(stage(shared.keys.tags, at.t), KEYS)
            x = if_kept(x, wgmma.by_row(drawn[half], x), tags, given.noise.threshold)
        weights = wgmma.operand(x, k.dtype, spec.VALUE_WIDTH)
        values = heads.accumulate(weights, v, heads.times((acc,), rescale), spec.VALUE_WIDTH)
        # Starting the next half's scores before this wait would take more registers than three programs have.
        advanced += ((heads.finish(values, (weights,))[0], row_max, row_sum),)
    return advanced


@gluon.jit
def _tile(
    r: gl.tensor,
    u: gl.tensor,
    start: gl.tensor,
    taken: gl.tensor,
    given: _Given,
    shared: Shared,
    spec: Config,
    HALVES: gl.constexpr,
) -> None:
    tile = Tile(*pipeline.read_message(shared.tiles.messages, r)[:7])
    lse = given.lse
    if given.bias is not None:
        _request_bias(given.bias, shared, r, r * 0, 0, spec)
    states: gl.tuple = ()
    drawn: gl.tuple = ()
    for half in gl.static_range(HALVES):
        states += ((wgmma.zeros(spec.VALUE_WIDTH),) + softmax.begin(ROWS),)  # noqa: RUF005
        if given.noise is not None:
            drawn += (_row_noise(given.noise, tile, half, spec),)
    for half in gl.static_range(HALVES):
        wait(shared.halves.full, u + half)
    for t in range(start, start + tile.blocks):
        wait(shared.keys.pipe.full, t)
        message = pipeline.read_message(shared.block_messages, t)
        if given.padding is not None and message[3] != 0:
            keys.clear_hidden(shared.keys, t, 1)
        cursor = _Cursor(r, u, t, t - start, taken + (t - start) * HALVES)
        if spec.NARROW and message[2] < ROWS // 2:
            states = _block(states, drawn, message, cursor, given, shared, spec, ROWS // 2)
        else:
            states = _block(states, drawn, message, cursor, given, shared, spec, ROWS)
        release(shared.keys.pipe, t)
    tile = Tile(*pipeline.read_message(shared.tiles.messages, r)[:7])
    sync_warps()
    for half in gl.static_range(HALVES):
        tokens, members = skipped_by(half, spec)
        at, row = Coords(tile.sequence, tile.token + tokens, tile.head + members), wgmma.row_index(ROWS)
        factor, row_lse, gain = softmax.finish(
            *states[half][1:], given.sinks, at.head, _logit_scale(given), False, shared.halves.buffers.dtype
        )
        first = at.outer * lse.batch_stride + at.head * lse.head_stride + at.token
        gl.store(lse.data + first + row, row_lse, row < tile.present - tokens)
        if given.gains is not None:
            gl.store(given.gains + first + row, gain, row < tile.present - tokens)
        piece = heads.joined(heads.times(states[half][:1], factor * given.scales.kept), ROWS)
        stage(shared.halves.buffers, u + half).store(piece.to(shared.halves.buffers.dtype))
        fence_async_shared()
        signal(shared.finished, u + half)
    mbarrier.arrive(stage(shared.tiles.empty, r))


@gluon.jit
def _consume(
    given: _Given,
    shared: Shared,
    spec: Config,
) -> None:
    r, u, t = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    taken = gl.to_tensor(0)
    halves, blocks = next_tile(shared, r)[4:6]
    while halves > 0:
        if spec.PACK_GQA > 1 or halves > 1:
            _tile(r, u, t, taken, given, shared, spec, 2)
        else:
            _tile(r, u, t, taken, given, shared, spec, 1)
        r, u, t, taken = r + 1, u + halves, t + blocks, taken + halves * blocks
        halves, blocks = next_tile(shared, r)[4:6]


@gluon.jit
def short_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    bias_blocks: tma.tensor_descriptor,
    terms: Stats,
    slopes: Slopes,
    lse: Stats,
    gains: gl.tensor,
    sinks: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    padding: Padding,
    noise: Dropout,
    sizes: Sizes,
    scales: Scales,
    spec: Config,
) -> None:
    shared = forward_producer.allocate(q.dtype)
    given = _Given(
        lse,
        gains,
        sinks,
        padding,
        None if bias_blocks is None else (bias_blocks, biases.allocate(bias_blocks)),
        terms,
        slopes,
        noise,
        scales,
        sizes,
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (given, shared, spec)),
            (forward_producer.produce, ((q, k, v), table, counter, padding, noise, sizes, shared, spec)),
            (forward_producer.write, (out, shared, spec)),
        ],
        [1, 1],
        [24, 24],
    )
