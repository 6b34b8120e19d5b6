"""Online softmax over blocks of keys, and the backward's recomputation of its exponent.

A logit is `x * scale`, rounded once to float32. `row_max` is in the units of `x`, so the largest weight is exactly 1,
and the backward, which rounds the logit likewise, finds that again from the natural LSE at any size of logit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.primitives import log2
from anyattn.kernels.portable.scores import LOG2E, LOWEST


@gluon.jit
def _lane_sums(x: gl.tensor) -> gl.tensor:
    """Row sums, left as four partial sums, one a lane, so that the loop needs no shuffle for them."""
    return gl.sum(gl.sum(x.reshape(ROWS, x.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def begin(COLUMNS: gl.constexpr) -> gl.tuple:
    """`row_max` and `row_sum` of no keys."""
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, wgmma.layout(COLUMNS)))
    return row_max, gl.zeros_like(_lane_sums(wgmma.zeros(COLUMNS)))


@gluon.jit
def _exp(x: gl.tensor, scale: gl.tensor) -> gl.tensor:
    return gl.exp2(x * (scale * LOG2E))


@gluon.jit
def _logit(x: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """A plain matmul would be fused with the sum that follows it, and so not rounded."""
    return gl.fma(x, scale, 0.0)


@gluon.jit
def weigh(x: gl.tensor, row_max: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """A block's weights, the new `row_max`, and the block's own `row_sum`."""
    row_max = gl.maximum(row_max, gl.convert_layout(gl.max(x, 1), row_max.type.layout, assert_trivial=True))
    weights = _exp(x - wgmma.by_row(row_max, x), scale)
    return weights, row_max, _lane_sums(weights)


@gluon.jit
def times(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * wgmma.by_row(factor, x)


@gluon.jit
def advance(x: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """A block's weights, the new `row_max` and `row_sum`, and what the earlier weights are multiplied by."""
    weights, new_max, block_sum = weigh(x, row_max, scale)
    rescale = _exp(row_max - new_max, scale)
    return weights, new_max, times(row_sum, rescale) + gl.convert_layout(block_sum, row_sum.type.layout, True), rescale


@gluon.jit
def finish(row_max: gl.tensor, row_sum: gl.tensor, sinks: gl.tensor, head: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """What the rows' accumulators are multiplied by, and their LSE."""
    row_sum, row_max, rescale = gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), _logit(row_max, scale), 1.0
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32)
        new_max = gl.maximum(gl.maximum(row_max, sink), LOWEST)
        rescale, row_max = _exp(row_max - new_max, 1.0), new_max
        row_sum = row_sum * rescale + _exp(sink - row_max, 1.0)
    return gl.where(row_sum == 0, 0.0, rescale / row_sum), row_max + log2(row_sum) * (1.0 / LOG2E)


@gluon.jit
def exponent(x: gl.tensor, scale: gl.tensor, lse: gl.tensor, EXACT_SCALE: gl.constexpr) -> gl.tensor:
    """The base-2 log of the weights."""
    return ((x * scale if EXACT_SCALE else _logit(x, scale)) - lse) * LOG2E
