"""The backward's weights, for blocks of 64 by 64 whose rows are keys or queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import masks, options, softmax, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, MaskBlocks, Scales
from anyattn.kernels.hopper.options import Place
from anyattn.kernels.hopper.preprocess import NOISE
from anyattn.kernels.hopper.primitives import if_kept, tanh
from anyattn.kernels.portable import scores
from anyattn.kernels.portable.arguments import Stats
from anyattn.kernels.portable.scores import LOG2E

COLUMNS = gl.constexpr(gl.SliceLayout(0, wgmma.layout(ROWS.value)))


@gluon.jit
def statistic(
    statistics: gl.shared_memory_descriptor, PLANE: gl.constexpr, FIRST: gl.constexpr, spec: Config
) -> gl.tensor:
    """One of `preprocess`'s numbers, for the queries of a stage from `FIRST`, as columns."""
    return statistics.slice(PLANE * spec.BLOCK + FIRST, ROWS).load(COLUMNS)[None, :]


@gluon.jit
def noise_of(statistics: gl.shared_memory_descriptor, FIRST: gl.constexpr, keys: gl.tuple, spec: Config) -> gl.tuple:
    """For `primitives.dropped`. `keys` is empty, or the rows' noise and the threshold."""
    noise: gl.tuple = ()
    if len(keys) > 0:
        noise = keys[0], statistic(statistics, NOISE, FIRST, spec).to(gl.int32, bitcast=True), keys[1]
    return noise


@gluon.jit
def unless_dropped(x: gl.tensor) -> gl.tensor:
    return gl.where(x < 0, 0.0, x)


@gluon.jit
def _only(visible: gl.tensor, blocks: gl.tuple) -> gl.tuple:
    return [gl.where(visible, x, 0.0) for x in blocks]


@gluon.jit
def _masked(
    blocks: gl.tuple, edges: gl.tuple, mask_blocks: MaskBlocks, words: gl.tensor, partial: gl.tensor, spec: Config
) -> gl.tuple:
    low, high, rows, columns = edges
    near, far = (low + ROWS - 1 > 0) | (rows < ROWS), (high < ROWS - 1) | (columns < ROWS)
    if near | far | partial:
        row = wgmma.row_index(ROWS)
        if near:
            blocks = _only(wgmma.between(gl.where(row < rows, low + row, ROWS), None, ROWS), blocks)
        if far:
            blocks = _only(wgmma.between(None, gl.minimum(high + row, columns - 1), ROWS), blocks)
        if (spec.BITS or spec.RANGES) and partial:
            if spec.RANGES:
                visible = masks.in_ranges(mask_blocks, words[0], words[1], words[2], spec)
            else:
                visible = wgmma.has_bits(words, ROWS)
            blocks = _only(visible, blocks)
    return blocks


@gluon.jit
def recompute(
    x: gl.tensor,
    row_lse: gl.tensor,
    alibi: gl.tuple,
    noise: gl.tuple,
    gains: Stats,
    at: Place,
    edges: gl.tuple,
    mask_blocks: MaskBlocks,
    words: gl.tensor,
    partial: gl.tensor,
    scales: Scales,
    spec: Config,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """From `q . k` and their LSE: the weights, and the weights times the soft cap's slope.

    `edges` is (low, high, rows, columns): row 0 sees the columns `low` to `high`, and only so many of each exist.
    `words` are a `partial` block's bits, or the last arguments of `masks.in_ranges` or `masks.load_bias`.
    `alibi` is None, or (slope, position). A bias's `gains` are read for the pairs `at`.
    Given `noise`, the results that dropout does not keep are negative, which frees its registers early.
    """
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    if (spec.BIAS_ROWS > 0 and words is not None) and partial:
        logits = gl.fma(x, scales.products, masks.load_bias(mask_blocks, *words, spec))
        row = gains.data + (at.sequence * gains.batch_stride + at.head * gains.head_stride + at.query)
        exponent = (logits - row_lse) * LOG2E + gl.load(row + at.queries, scores.is_soft_masked(row_lse), 0.0)
    else:
        logits = x if alibi is None else options.with_alibi(x, alibi[0], alibi[1], scales, 1)
        exponent = softmax.exponent(
            logits, scales.products if spec.BIAS_ROWS > 0 else scales.logits, row_lse, spec.EXACT_SCALE
        )
    # Queries past the end have an LSE of 0, so a slope or a key's bias could give them weights that overflow.
    weights = gl.exp2(gl.minimum(exponent, 1.0) if alibi is not None or spec.BIAS_ROWS == 1 else exponent)
    results: gl.tuple = (weights.to(DTYPE), weights * (1.0 - x * x)) if spec.SOFTCAP else (weights,)
    if len(noise) > 0:
        results = [if_kept(one.to(gl.float32), *noise, -one.to(gl.float32)) for one in results]
    if edges is not None:
        results = _masked(results, edges, mask_blocks, words, partial if spec.BITS or spec.RANGES else False, spec)
    return results[0], results[len(results) - 1]
