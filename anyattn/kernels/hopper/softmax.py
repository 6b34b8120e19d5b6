"""A warpgroup's running softmax over blocks of keys: each row's `top`, a base-2 logit, and its `mass` below that.

Where `scales` is None, the scores are natural logits already, and so is `top`: a bias of `finfo.min` has no base-2 one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import products
from anyattn.kernels.hopper.arguments import ROWS, Scales
from anyattn.kernels.hopper.primitives import log2
from anyattn.kernels.portable.scores import LOG2E, LOWEST


@gluon.jit
def _lane_sums(x: gl.tensor) -> gl.tensor:
    """Row sums, left as four partial sums, one a lane, so that the loop needs no shuffle for them."""
    return gl.sum(gl.sum(x.reshape(ROWS, x.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def begin(COLUMNS: gl.constexpr) -> gl.tuple:
    """The top and the mass of no keys."""
    top = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, products.layout(COLUMNS)))
    return top, gl.zeros_like(_lane_sums(products.zeros(COLUMNS)))


@gluon.jit
def _power(x: gl.tensor, scales: Scales) -> gl.tensor:
    return gl.exp2(x * LOG2E if scales is None else x)


@gluon.jit
def weigh(x: gl.tensor, top: gl.tensor, scales: Scales) -> gl.tuple:
    """A block's weights, the new top, and the block's own mass."""
    factor = 1.0 if scales is None else scales.logits
    top = gl.maximum(top, gl.convert_layout(gl.max(x, 1) * factor, top.type.layout, assert_trivial=True))
    weights = _power(x * factor - products.by_row(top, x), scales)
    return weights, top, _lane_sums(weights)


@gluon.jit
def times(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * products.by_row(factor, x)


@gluon.jit
def advance(x: gl.tensor, top: gl.tensor, mass: gl.tensor, scales: Scales) -> gl.tuple:
    """A block's weights, the new top and mass, and by how much the earlier weights shrink."""
    weights, new_top, new_mass = weigh(x, top, scales)
    shrink = _power(top - new_top, scales)
    return weights, new_top, times(mass, shrink) + gl.convert_layout(new_mass, mass.type.layout, True), shrink


@gluon.jit
def finish(top: gl.tensor, mass: gl.tensor, sinks: gl.tensor, head: gl.tensor, scales: Scales) -> gl.tuple:
    """What the rows' totals are multiplied by, and their LSE."""
    whole, share = gl.convert_layout(gl.sum(mass, 1), top.type.layout), 1.0
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32) * (1.0 if scales is None else LOG2E)
        share, top = _power(top - gl.maximum(top, sink), scales), gl.maximum(top, sink)
        whole = whole * share + _power(sink - top, scales)
    natural = top + log2(whole) * (1.0 / LOG2E) if scales is None else (top + log2(whole)) * (1.0 / LOG2E)
    return gl.where(whole == 0, 0.0, share / whole), natural
