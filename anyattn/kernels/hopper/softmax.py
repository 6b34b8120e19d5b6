"""A warpgroup's running softmax over blocks of keys: each row's `top`, a base-2 logit, and its `mass` below that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.attention.scores import LOG2E
from anyattn.kernels.hopper import products
from anyattn.kernels.hopper.arguments import ROWS, Scales
from anyattn.kernels.hopper.primitives import log2

LOWEST = gl.constexpr(-1e36)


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
def weigh(x: gl.tensor, top: gl.tensor, scales: Scales) -> gl.tuple:
    """A block's weights, the new top, and the block's own mass."""
    top = gl.maximum(top, gl.max(x, 1) * scales.logits)
    weights = gl.exp2(x * scales.logits - top[:, None])
    return weights, top, _lane_sums(weights)


@gluon.jit
def times(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def advance(x: gl.tensor, top: gl.tensor, mass: gl.tensor, scales: Scales) -> gl.tuple:
    """A block's weights, the new top and mass, and by how much the earlier weights shrink."""
    weights, new_top, new_mass = weigh(x, top, scales)
    shrink = gl.exp2(top - new_top)
    return weights, new_top, times(mass, shrink) + new_mass, shrink


@gluon.jit
def finish(top: gl.tensor, mass: gl.tensor, sinks: gl.tensor, head: gl.tensor) -> gl.tuple:
    """What the rows' totals are multiplied by, and their LSE."""
    whole, share = gl.convert_layout(gl.sum(mass, 1), top.type.layout), 1.0
    if sinks is not None:
        sink = gl.load(sinks + head).to(gl.float32) * LOG2E
        share, top = gl.exp2(top - gl.maximum(top, sink)), gl.maximum(top, sink)
        whole = whole * share + gl.exp2(sink - top)
    return gl.where(whole == 0, 0.0, share / whole), (top + log2(whole)) * (1.0 / LOG2E)
