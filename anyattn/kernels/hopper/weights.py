"""The backward's weights, for blocks of 64 by 64 whose rows are keys or queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import additive, masks, softmax, wgmma
from anyattn.kernels.hopper.additive import Place, Terms
from anyattn.kernels.hopper.arguments import ROWS, Config, MaskBlocks, Scales
from anyattn.kernels.hopper.preprocess import DELTA, NOISE
from anyattn.kernels.hopper.primitives import if_kept, tanh
from anyattn.kernels.portable import scores
from anyattn.kernels.portable.scores import LOG2E

COLUMNS = gl.constexpr(gl.SliceLayout(0, wgmma.layout(ROWS.value)))


@gluon.jit
def statistic(
    statistics: gl.shared_memory_descriptor, PLANE: gl.constexpr, FIRST: gl.constexpr, spec: Config
) -> gl.tensor:
    """One of `preprocess`'s numbers, for the queries of a stage from `FIRST`, as columns."""
    return statistics.slice(PLANE * spec.BLOCK + FIRST, ROWS).load(COLUMNS)[None, :]


@gluon.jit
def has_large_logits(statistics: gl.shared_memory_descriptor, spec: Config) -> gl.tensor:
    first = statistics.slice(DELTA * spec.BLOCK, 4).load(gl.BlockedLayout([4], [32], [4], [0]))
    return gl.sum(first.to(gl.int32, bitcast=True) * (gl.arange(0, 4, first.type.layout) == 0), 0) & 1 != 0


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
def _biased_exponent(x: gl.tensor, row_lse: gl.tensor, terms: Terms, at: Place, scales: Scales) -> gl.tensor:
    gains = terms.gains.data + (at.sequence * terms.gains.batch_stride + at.head * terms.gains.head_stride + at.query)
    gain = gl.load(gains + at.queries, scores.is_soft_masked(row_lse), 0.0)
    exponent = (gl.fma(x, scales.products, additive.load_bias(terms.bias, terms.lengths, at)) - row_lse) * LOG2E + gain
    # Queries past the end have an LSE of 0, so a bias for each key could give them weights that overflow.
    return exponent if terms.bias.ROWS > 0 else gl.minimum(exponent, 1.0)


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
        if words is not None and partial:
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
    is_large: gl.tensor,
    alibi: gl.tuple,
    noise: gl.tuple,
    terms: Terms,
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
    `words` are a `partial` mask block's bits or, with ranges, the run, keys and queries for `in_ranges`.
    `alibi` is None, or (slope, position). Only a `partial` block reads the bias, for the pairs `at`.
    Given `noise`, those that dropout does not keep are negative, which frees its registers early.
    """
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    if terms.bias is not None and partial:
        exponent = _biased_exponent(x, row_lse, terms, at, scales)
    elif alibi is not None:
        logits = additive.with_alibi(x, alibi[0], alibi[1], scales, 1)
        # Queries past the end have an LSE of 0, so a negative slope could give them weights that overflow.
        exponent = gl.minimum(softmax.exponent(logits, scales.logits, row_lse, spec.EXACT_SCALE), 1.0)
    elif spec.BASE_2:
        logits, factor = x, scales.logits * LOG2E
        if is_large:
            logits = softmax.logit(x, scales.logits) - row_lse
            row_lse, factor = gl.zeros_like(row_lse), factor * 0 + LOG2E
        exponent = gl.fma(logits, factor, -row_lse)
    else:
        exponent = softmax.exponent(
            x, scales.logits if terms.bias is None else scales.products, row_lse, spec.EXACT_SCALE
        )
    weights = gl.exp2(exponent)
    results = (weights.to(DTYPE), weights * (1.0 - x * x)) if spec.SOFTCAP else (weights,)
    if len(noise) > 0:
        results = [if_kept(one.to(gl.float32), *noise, -one.to(gl.float32)) for one in results]
    if edges is not None:
        results = _masked(results, edges, mask_blocks, words, False if words is None else partial, spec)
    return results[0], results[len(results) - 1]
