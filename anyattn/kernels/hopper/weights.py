"""The backward's weights, for blocks of 64 by 64 whose rows are keys or queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import additive, masks, softmax, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, MaskBlocks, Scales
from anyattn.kernels.hopper.primitives import tanh

COLUMNS = gl.constexpr(gl.SliceLayout(0, wgmma.layout(ROWS.value)))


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
    terms: gl.tuple,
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
    `terms` is None, or ALiBi's (slopes, position), or the keys' (biases, shift).
    """
    if spec.SOFTCAP:
        x = tanh(x * scales.tanh)
    logits = x
    if spec.ALIBI:
        logits = additive.with_alibi(x, terms[0], terms[1], scales, spec)
    elif terms is not None:
        logits = gl.fma(x, scales.gradient, terms[0]) - terms[1]
    exponent = softmax.exponent(logits, scales.logits, row_lse, spec.EXACT_SCALE)
    # Queries past the end have an LSE of 0, so a negative slope could give them weights that overflow.
    weights = gl.exp2(gl.minimum(exponent, 1.0) if spec.ALIBI else exponent)
    results = (weights.to(DTYPE), weights * (1.0 - x * x)) if spec.SOFTCAP else (weights,)
    if edges is not None:
        results = _masked(results, edges, mask_blocks, words, partial, spec)
    return results[0], results[len(results) - 1]
