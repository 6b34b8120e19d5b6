"""Online softmax over blocks of keys, and the backward's recomputation of its exponent.

A logit is `x * scale`, rounded once to float32, and `row_max` is in the units of `x`. A row with one dominant key gets
exactly that logit as its LSE, so the backward, which rounds likewise, finds a weight of 1 at any size of logit.

A `FUSED` exponent is a single fma, which makes the long forward 5% faster than subtracting `row_max` first. All of a
row's weights are then off by one factor, from the rounding of `row_max * scale`, which `finish` takes out. That costs
short sequences more than it saves, and a bias of `finfo.min` would overflow in it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.primitives import log2
from anyattn.kernels.portable.scores import LOG2E, LOWEST

_HUGE = gl.constexpr(2.0**26)  # below this, rounding moves a base-2 logit by at most 2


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
def _line(row_max: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """A row's exponents are `x * slope - offset`.

    Beside a huge logit any other has no weight, so the slope can be a power of two, which leaves nothing to round.
    """
    slope = scale * LOG2E
    power = ((slope.to(gl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(gl.float32, bitcast=True)
    slope = gl.where(gl.abs(row_max * slope) < _HUGE, slope, power)
    return slope, gl.maximum(row_max * slope, LOWEST)


@gluon.jit
def logit(x: gl.tensor, scale: gl.tensor) -> gl.tensor:
    """A plain product would be fused with the sum that follows it, and so not rounded."""
    return gl.fma(x, scale, 0.0)


@gluon.jit
def weigh(x: gl.tensor, row_max: gl.tensor, scale: gl.tensor, FUSED: gl.constexpr) -> gl.tuple:
    """A block's weights, the new `row_max`, and the block's own `row_sum`."""
    row_max = gl.maximum(row_max, gl.convert_layout(gl.max(x, 1), row_max.type.layout, assert_trivial=True))
    if FUSED:
        slope, offset = _line(row_max, scale)
        weights = gl.exp2(gl.fma(x, wgmma.by_row(slope, x), -wgmma.by_row(offset, x)))
    else:
        weights = _exp(x - wgmma.by_row(row_max, x), scale)
    return weights, row_max, _lane_sums(weights)


@gluon.jit
def advance(x: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, scale: gl.tensor, FUSED: gl.constexpr) -> gl.tuple:
    """A block's weights, the new `row_max` and `row_sum`, and what the earlier weights are multiplied by."""
    weights, new_max, block_sum = weigh(x, row_max, scale, FUSED)
    rescale = gl.exp2(_line(row_max, scale)[1] - _line(new_max, scale)[1]) if FUSED else _exp(row_max - new_max, scale)
    row_sum = row_sum * wgmma.by_row(rescale, row_sum) + gl.convert_layout(block_sum, row_sum.type.layout, True)
    return weights, new_max, row_sum, rescale


@gluon.jit
def finish(
    row_max: gl.tensor,
    row_sum: gl.tensor,
    sinks: gl.tensor,
    head: gl.tensor,
    scale: gl.tensor,
    FUSED: gl.constexpr,
    DTYPE: gl.constexpr,
) -> gl.tuple:
    """What the rows' accumulators are multiplied by, their LSE, and `renormalize`'s gain.

    The weights were multiplied as `DTYPE`.
    """
    row_sum, factor = gl.convert_layout(gl.sum(row_sum, 1), row_max.type.layout), 1.0
    if FUSED:
        slope, offset = _line(row_max, scale)
        largest = gl.where(row_sum == 0, 1.0, gl.exp2(gl.fma(row_max, slope, -offset)))
        # Counted as it was rounded, a lone weight gives exactly its value, and so no gradient to q and k.
        factor = row_sum / (row_sum + (largest.to(DTYPE).to(gl.float32) - largest)) / largest
        row_sum = row_sum / largest
    row_max = logit(row_max, scale)
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32)
        new_max = gl.maximum(gl.maximum(row_max, sink), LOWEST)
        rescale, row_max = _exp(row_max - new_max, 1.0), new_max
        factor, row_sum = gl.where(row_sum == 0, 0.0, factor * rescale), row_sum * rescale + _exp(sink - row_max, 1.0)
    row_lse = row_max + log2(row_sum) * (1.0 / LOG2E)
    return gl.where(row_sum == 0, 0.0, factor / row_sum), row_lse, (row_lse - row_max) * LOG2E - log2(row_sum)


@gluon.jit
def exponent(x: gl.tensor, scale: gl.tensor, lse: gl.tensor, EXACT_SCALE: gl.constexpr) -> gl.tensor:
    """The base-2 log of the weights."""
    return ((x * scale if EXACT_SCALE else logit(x, scale)) - lse) * LOG2E
