"""The forward: FlashAttention's online softmax, in a persistent kernel with one program for each SM.

A tile is 128 rows of queries. A scheduler warp picks the tiles, and a producer warp streams their keys and values
through shared memory by TMA; both are in `forward_producer`. Two consumer warpgroups, here, take 64 rows each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma_wait,
)

from anyattn.kernels.hopper import forward_producer, heads, masks, options, pipeline, softmax, tma_copy, wgmma
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, MaskBlocks, Scales, Sizes, Strided
from anyattn.kernels.hopper.forward_producer import Block, Shared
from anyattn.kernels.hopper.options import Place, Terms
from anyattn.kernels.hopper.pipeline import Pipeline, paired, release, stage, wait
from anyattn.kernels.hopper.primitives import dropped, settle, sync_warps, tanh
from anyattn.kernels.hopper.split_kv import SplitKV
from anyattn.kernels.hopper.tma_copy import FAR, SWIZZLED, Coords
from anyattn.kernels.portable.scores import INFINITY

_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, shared: Shared, n: gl.tensor, spec: Config) -> gl.tensor:
    wait(shared.k.full, n)
    return heads.start_scores(q, stage(shared.k.buffers, n), spec.HEAD_WIDTH)


@gluon.jit
def _start_values(weights: gl.tensor, shared: Shared, n: gl.tensor, acc: gl.tuple, spec: Config) -> gl.tuple:
    wait(shared.v.full, n)
    return heads.accumulate(weights, stage(shared.v.buffers, n), acc, spec.VALUE_WIDTH)


@gluon.jit
def _place(shared: Shared, n: gl.tensor, spec: Config, HALF: gl.constexpr) -> gl.tuple:
    """Of this warpgroup's part of block `n`; each row's head; and its first row's diagonal."""
    block, row = Block(*pipeline.read_message(shared.block_messages, n)[:10]), wgmma.row_index(spec.BLOCK)[:, None]
    skipped, keys = HALF * ROWS // spec.PACK_GQA, wgmma.column_index(spec.BLOCK)[None, :]
    at = Place(block.sequence, block.head, block.query + skipped, row // spec.PACK_GQA, block.key, keys)
    return at, block.head + row % spec.PACK_GQA, block.diagonal + skipped


@gluon.jit
def _scores(
    running: gl.tensor,
    terms: Terms,
    scales: Scales,
    shared: Shared,
    n: gl.tensor,
    spec: Config,
    HALF: gl.constexpr,
    LATER: gl.constexpr,
    MASK: gl.constexpr,
) -> gl.tuple:
    """Waits for block `n`'s `q @ k`, with `LATER` matmuls left running, and applies the soft cap and ALiBi.

    Also gives what dropout needs. A block that may need a `MASK` may have a bias too, and is left unscaled for it.
    """
    noise: gl.tuple = ()
    if terms.slopes is not None or terms.noise is not None:
        at, head, diagonal = _place(shared, n, spec, HALF)
    if terms.slopes is not None:
        slopes = options.load_slopes(terms.slopes, at.sequence, head)
    if terms.noise is not None:
        rows = options.query_noise(terms.noise, at.sequence, at.query + at.queries, head)
        noise = rows, options.key_noise(terms.noise, at.sequence, at.key, at.keys), terms.noise.threshold
    x = warpgroup_mma_wait(LATER, deps=[running])
    release(shared.k, n)
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    if terms.slopes is not None:
        x = options.with_alibi(x, slopes, diagonal, scales, spec.PACK_GQA)
    if spec.BIAS_ROWS > 0 and not MASK:
        x = softmax.logit(x, scales.products)
    return x, noise


@gluon.jit
def _masked_scores(
    scores: gl.tensor,
    mask_blocks: MaskBlocks,
    terms: Terms,
    scales: Scales,
    shared: Shared,
    n: gl.tensor,
    spec: Config,
    HALF: gl.constexpr,
    LATER: gl.constexpr,
) -> gl.tuple:
    """Also gives how many of the next blocks need no mask."""
    N: gl.constexpr = spec.BLOCK
    right, left, last, word, clear = pipeline.read_message(shared.block_messages, n)[:5]
    edge = gl.minimum(right + HALF * ROWS // spec.PACK_GQA, last) < N - 1
    left_edge = left + (HALF * ROWS + ROWS - 1) // spec.PACK_GQA > 0
    partial = word >= 0 if spec.BITS or spec.RANGES else False
    if spec.RANGES:
        at = _place(shared, n, spec, HALF)[0]
        masks.prefetch_ranges(mask_blocks, word, spec, N)
    elif spec.BITS:
        words = wgmma.load_bits(mask_blocks.bits, word, 0, HALF * ROWS, spec.PACK_GQA, N)
    x, noise = _scores(scores, terms, scales, shared, n, spec, HALF, LATER, True)
    if spec.BIAS_ROWS > 0:
        if word >= 0:
            tokens, keys = (HALF * ROWS + wgmma.row_index(N)[:, None]) // spec.PACK_GQA, wgmma.column_index(N)[None, :]
            x = gl.fma(x, scales.products, masks.load_bias(mask_blocks, word, tokens, keys, spec))
        else:
            x = softmax.logit(x, scales.products)
    if edge | left_edge | partial:
        token = (HALF * ROWS + wgmma.row_index(N)) // spec.PACK_GQA
        if edge:
            x = gl.where(wgmma.between(None, gl.minimum(right + token, last), N), x, -INFINITY)
        if left_edge:
            x = gl.where(wgmma.between(left + token, None, N), x, -INFINITY)
        if (spec.BITS or spec.RANGES) and partial:
            if spec.RANGES:
                visible = masks.in_ranges(mask_blocks, word, at.keys, at.query + at.queries, spec)
            else:
                visible = wgmma.has_bits(words, N)
            x = gl.where(visible, x, -INFINITY)
    return x, noise, clear


@gluon.jit
def _advance(
    x: gl.tensor,
    noise: gl.tuple,
    weights: gl.tensor,
    values: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    scale: gl.tensor,
    shared: Shared,
    n: gl.tensor,
    spec: Config,
    SETTLE: gl.constexpr,
) -> gl.tuple:
    """The new weights, accumulator and row statistics, from the next block's scores and block `n`'s running matmul."""
    x, row_max, row_sum, rescale = softmax.advance(x, row_max, row_sum, scale, spec.FUSED)
    if SETTLE:
        settle(row_sum)
    acc = heads.finish(values, (weights,))
    release(shared.v, n)
    return wgmma.operand(dropped(x, noise), weights.dtype, acc[0].shape[1]), heads.times(acc, rescale), row_max, row_sum


@gluon.jit
def _store_lse(
    lse: gl.tensor,
    gains: gl.tensor,
    sinks: gl.tensor,
    split: SplitKV,
    sizes: Sizes,
    at: Coords,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    scale: gl.tensor,
    spec: Config,
    HALF: gl.constexpr,
    PACKED: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tensor:
    """Stores the rows' LSE, and gives what their accumulators are multiplied by."""
    row = wgmma.row_index(spec.BLOCK)
    token, head = at.token + row // spec.PACK_GQA, at.head + row % spec.PACK_GQA
    factor, row_lse, gain = softmax.finish(row_max, row_sum, sinks, head, scale, spec.FUSED, DTYPE)
    if PACKED:
        gl.store(lse + head * sizes.q_len + (token - FAR + at.outer), row_lse, token < FAR)
    elif split is not None and at.outer < 0:
        gl.store(split.lses + ~at.outer * TILE + HALF * ROWS + row, row_lse)
    else:
        index = (at.outer * sizes.heads + head) * sizes.q_len + token
        gl.store(lse + index, row_lse, token < sizes.q_len)
        if gains is not None:
            gl.store(gains + index, gain, token < sizes.q_len)
    return factor


@gluon.jit
def _store(
    out: tma.tensor_descriptor, at: Coords, COLUMN: gl.constexpr, staging: gl.shared_memory_descriptor, x: gl.tensor
) -> None:
    tma.store_wait(0)
    sync_warps()
    staging.store(x.to(out.dtype))
    fence_async_shared()
    sync_warps()
    tma_copy.store(out, at, COLUMN, staging)


@gluon.jit
def _consume(
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    gains: gl.tensor,
    sinks: gl.tensor,
    mask_blocks: MaskBlocks,
    terms: Terms,
    split: SplitKV,
    sizes: Sizes,
    scales: Scales,
    shared: Shared,
    staging: gl.shared_memory_descriptor,
    spec: Config,
    HALF: gl.constexpr,
) -> None:
    """Each step starts `q @ k[n]` and `weights @ v[n - 1]` together, and runs the first's softmax under the second.

    That holds from one tile to the next as well, so the pipeline never drains.
    """
    D: gl.constexpr = shared.v.buffers.shape[2]
    MAIN: gl.constexpr = heads.main_part(spec.VALUE_WIDTH)
    LATER: gl.constexpr = heads.parts(spec.VALUE_WIDTH)
    OVERLAP: gl.constexpr = spec.VALUE_WIDTH == 80  # elsewhere, unmasked steps are faster if the warpgroups take turns
    t, n, scale = gl.to_tensor(0), gl.to_tensor(0), scales.logits if spec.FUSED else 1.0
    wait(shared.q.full, t)
    tile, q = pipeline.read_message(shared.tile_messages, t), paired(shared.q, t, HALF)
    x, noise, clear = _masked_scores(
        _start_scores(q, shared, n, spec), mask_blocks, terms, scales, shared, n, spec, HALF, 0
    )
    x, row_max, row_sum = softmax.weigh(x, softmax.begin(spec.BLOCK)[0], scale, spec.FUSED)
    weights = wgmma.operand(dropped(x, noise), out.dtype, MAIN)
    while tile[0] > 0:
        at, acc = Coords(tile[1], tile[2] + HALF * (ROWS // spec.PACK_GQA), tile[3]), heads.zeros(spec.VALUE_WIDTH)
        last = n + tile[0] - 1
        while n < last:
            if clear == 0:
                scores, values = _start_scores(q, shared, n + 1, spec), _start_values(weights, shared, n, acc, spec)
                x, noise, clear = _masked_scores(scores, mask_blocks, terms, scales, shared, n + 1, spec, HALF, LATER)
                weights, acc, row_max, row_sum = _advance(
                    x, noise, weights, values, row_max, row_sum, scale, shared, n, spec, True
                )
                n += 1
            # Even a branch that is not taken would cost these steps 5%.
            for _ in range(clear):
                scores, values = _start_scores(q, shared, n + 1, spec), _start_values(weights, shared, n, acc, spec)
                x, noise = _scores(scores, terms, scales, shared, n + 1, spec, HALF, LATER, False)
                weights, acc, row_max, row_sum = _advance(
                    x, noise, weights, values, row_max, row_sum, scale, shared, n, spec, OVERLAP
                )
                n += 1
            clear = gl.to_tensor(0)
        release(shared.q, t)
        wait(shared.q.full, t + 1)
        tile, q = pipeline.read_message(shared.tile_messages, t + 1), paired(shared.q, t + 1, HALF)
        scores, values = _start_scores(q, shared, n + 1, spec), _start_values(weights, shared, n, acc, spec)
        factor = _store_lse(
            lse,
            gains,
            sinks,
            split,
            sizes,
            at,
            row_max,
            row_sum,
            scale,
            spec,
            HALF,
            len(out.block_shape) == 5,
            out.dtype,
        )
        x, noise, clear = _masked_scores(scores, mask_blocks, terms, scales, shared, n + 1, spec, HALF, LATER)
        x, row_max, row_sum = softmax.weigh(x, softmax.begin(spec.BLOCK)[0], scale, spec.FUSED)
        settle(row_sum)
        acc = heads.finish(values, (weights,))
        release(shared.v, n)
        weights, result = (
            wgmma.operand(dropped(x, noise), out.dtype, MAIN),
            heads.joined(heads.times(acc, factor * scales.kept), D),
        )
        if split is not None and at.outer < 0:
            tma_copy.store_floats(split.outs, Coords(~at.outer, HALF * ROWS, 0), ROWS, result)
        else:
            pieces = (result,) if staging.shape[1] == D else wgmma.halves(result)
            for index in gl.static_range(gl.constexpr(len(pieces))):
                _store(out, at, index * staging.shape[1], staging, pieces[index])
        t, n = t + 1, n + 1
    tma.store_wait(0)


@gluon.jit
def attention_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    lse: gl.tensor,
    gains: gl.tensor,
    sinks: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    mask_blocks: MaskBlocks,
    terms: Terms,
    out_rows: Strided,
    split: SplitKV,
    sizes: Sizes,
    scales: Scales,
    spec: Config,
) -> None:
    """Given `out_rows`, which is `out`, the scheduler warp writes the tiles that a mask leaves no keys."""
    LAST: gl.constexpr = len(k.block_shape) - 1
    D: gl.constexpr = k.block_shape[LAST]
    Q_STAGES: gl.constexpr = 256 // D
    STAGES: gl.constexpr = 4 if D == 64 else 2
    PLAIN: gl.constexpr = terms.slopes is None and (terms.noise is None and not spec.RANGES)
    queries = gl.allocate_shared_memory(q.dtype, [2 * Q_STAGES, ROWS, D], SWIZZLED)
    keys = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, D], SWIZZLED)
    values = gl.allocate_shared_memory(q.dtype, [STAGES, spec.BLOCK, v.block_shape[LAST]], SWIZZLED)
    shared = Shared(
        Pipeline(queries, pipeline.barriers(Q_STAGES, 1), pipeline.barriers(Q_STAGES, 2)),
        Pipeline(keys, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 2)),
        Pipeline(values, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 2)),
        pipeline.new_messages(Q_STAGES, 4),
        pipeline.new_messages(STAGES, 8 if PLAIN else 16),
        pipeline.barriers(1, 1) if spec.SPOILED else None,
    )
    queue = pipeline.queue(1, 16, 1)
    upper = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    lower = gl.allocate_shared_memory(q.dtype, [ROWS, out.block_shape[LAST]], SWIZZLED)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (out, lse, gains, sinks, mask_blocks, terms, split, sizes, scales, shared, upper, spec, _UPPER)),
            (_consume, (out, lse, gains, sinks, mask_blocks, terms, split, sizes, scales, shared, lower, spec, _LOWER)),
            (forward_producer.produce, (q, k, v, mask_blocks, sizes, shared, queue, spec)),
            (
                forward_producer.schedule,
                ((out_rows, lse, sinks), table, counter, mask_blocks, split, sizes, queue, spec),
            ),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )
