"""From `q.k` to weights, and from `grad_out.v` to the scores' gradient. Every option is written here, once.

The same functions serve blocks of `[queries, keys]` and of `[keys, queries]`: `Pairs` holds both positions, each
shaped to broadcast along the other's axis.

A logit is natural and rounded to float32 once, alike in every pass, and its row's maximum or LSE is subtracted before
the change to base 2. A row's largest weight is then exactly 1, however large the logits are.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyattn.core.call import FAINT_LSE
from anyattn.kernels.portable.arguments import Config, Dropout, Features, Ranges, Scalars, Scores
from anyattn.kernels.portable.memory import aligned, untraced

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))
_FAINT_LSE = tl.constexpr(FAINT_LSE)


class Pairs(NamedTuple):
    sequence: tl.tensor
    head: tl.tensor  # a scalar, or shaped like `rows`
    q_start: tl.tensor
    q_len: tl.tensor
    row: tl.tensor  # query positions are `row + rows`: a scalar, and a part that stays the same throughout a loop
    rows: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor
    key: tl.tensor
    keys: tl.tensor
    shift: tl.tensor  # query i has its diagonal at key i + shift


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def rounded(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`x * factor` in a form that is not fused with a later subtraction, which would keep its rounding error."""
    return tl.fma(x, factor, 0.0)


@triton.jit
def offsets(x: Scores, at: Pairs) -> tl.tuple:
    """Where each pair's element is, and whether it has memory, as a row's padding does."""
    base, exists = at.sequence.to(tl.int64) * aligned(x.batch_stride, x.ALIGN), tl.zeros([1, 1], tl.int32) == 0
    if x.HEADED:
        base += at.head.to(tl.int64) * aligned(x.head_stride, x.ALIGN)
    if x.ROWS > 0:
        base += ((at.row + at.rows) // x.ROWS).to(tl.int64) * aligned(x.row_stride, x.ALIGN)
        exists &= at.rows < at.q_len - at.row
    base += tl.zeros([1, 1], tl.int64)
    if x.KEYS > 0:
        # Where there is a mask or a bias, the walks start their blocks on multiples of 16.
        key = aligned(at.key, x.ALIGN)
        column = key + at.keys if x.KEYS == 1 else (key + at.keys) // x.KEYS
        base += column if x.CONTIGUOUS else column.to(tl.int64) * x.key_stride
        exists &= key + at.keys < aligned(at.k_len + (x.ALIGN - 1), x.ALIGN)
    return base, exists


@triton.jit
def element(x: Scores, at: Pairs) -> tl.tensor:
    """Without a transposed copy, a block of `[keys, queries]` is read in memory's order and turned afterwards."""
    TURNED: tl.constexpr = at.rows.shape[1] > 1 and (x.ROWS > 0 and x.KEYS > 0)
    if x.TRANSPOSED:
        swapped = Pairs(
            at.sequence, at.head, at.k_start, at.k_len, at.key, at.keys, at.q_start, at.q_len, at.row, at.rows, at.shift
        )
        base, exists = offsets(x, swapped)
        values = tl.load(x.data + base, exists, 0)
    elif TURNED:
        rows, keys = tl.arange(0, at.rows.shape[1])[:, None], tl.arange(0, at.keys.shape[0])[None, :]
        turned = Pairs(
            at.sequence, at.head, at.q_start, at.q_len, at.row, rows, at.k_start, at.k_len, at.key, keys, at.shift
        )
        base, exists = offsets(x, turned)
        values = tl.load(x.data + base, exists, 0).T
    else:
        base, exists = offsets(x, at)
        values = tl.load(x.data + base, exists, 0)
    return values


@triton.jit
def _distance(at: Pairs, features: Features, KEY_TILE: tl.constexpr) -> tl.tensor:
    """A key's position less the query's diagonal."""
    if features.positions is not None:
        queries = tl.load(features.positions.data + at.q_start + at.row + at.rows, at.rows < at.q_len - at.row, 0)
        distance = (
            tl.load(features.positions.data + at.k_start + at.key + at.keys, at.keys < at.k_len - at.key, 0) - queries
        )
    elif KEY_TILE:
        distance = (at.key + at.keys - at.shift - at.row) - at.rows
    else:
        distance = at.keys - (at.row + at.rows + at.shift - at.key)
    return distance


@triton.jit
def in_band(at: Pairs, scalars: Scalars, config: Config, KEY_TILE: tl.constexpr) -> tl.tensor:
    """Costs one comparison a pair for each bounded side. In a key tile, keys past the end may pass."""
    left, right = tl.cast(scalars.left, tl.int32), tl.cast(scalars.right, tl.int32)
    if KEY_TILE:
        diagonal = at.key + at.keys - at.shift - at.row
        visible = tl.zeros([1, 1], tl.int32) == 0
        if config.RIGHT and config.LEFT:
            visible = (at.rows - (diagonal - right)).to(tl.uint32) <= (left + right).to(tl.uint32)
        elif config.RIGHT:
            visible = at.rows >= diagonal - right
        elif config.LEFT:
            visible = at.rows <= diagonal + left
    else:
        diagonal, last = at.row + at.rows + at.shift - at.key, at.k_len - 1 - at.key
        visible = at.keys <= (tl.minimum(diagonal + right, last) if config.RIGHT else last)
        if config.LEFT:
            visible &= at.keys >= diagonal - left
    return visible


@triton.jit
def load_range(ranges: Ranges, at: Pairs, N: tl.constexpr) -> tl.tensor:
    """Each key's range `N` as one int64, and an empty one past the end."""
    first = at.sequence.to(tl.int64) * ranges.batch_stride + (at.k_start + at.key).to(tl.int64) * ranges.COUNT + N
    words = ranges.data.to(tl.pointer_type(tl.int64))
    return tl.load(words + first + at.keys * ranges.COUNT, at.keys < at.k_len - at.key, 0)


@triton.jit
def bounds(ranges: tl.tensor) -> tl.tuple:
    return ranges.to(tl.int32), (ranges >> 32).to(tl.int32)


@triton.jit
def apply_masks(visible: tl.tensor, at: Pairs, features: Features) -> tl.tensor:
    if features.mask is not None:
        visible &= element(features.mask, at) != 0
    if features.grid is not None:
        visible &= element(features.grid, at) != 0
    if features.ranges is not None:
        query, in_ranges = at.q_start + at.row + at.rows, tl.zeros([1, 1], tl.int32) != 0
        for n in tl.static_range(features.ranges.COUNT):
            start, end = bounds(load_range(features.ranges, at, n))
            in_ranges |= (query >= start) & (query < end)
        visible &= in_ranges
    if features.positions is not None:
        visible &= _distance(at, features, False) >= -tl.cast(features.positions.window, tl.int32)
    return visible


@triton.jit
def is_visible(at: Pairs, scalars: Scalars, features: Features, config: Config, KEY_TILE: tl.constexpr) -> tl.tensor:
    if features.neighbors is not None:
        near, row, key = features.neighbors, at.row + at.rows, at.key + at.keys
        code, guard = tl.load(near.code + key), tl.cast(near.guard, tl.int32)
        fields = (code + tl.load(near.lower + row)) & (tl.load(near.upper + row) - code)
        visible = fields & guard == guard
    else:
        visible = apply_masks(in_band(at, scalars, config, KEY_TILE), at, features)
    return visible


@triton.jit
def hide(
    x: tl.tensor,
    fill: tl.tensor,
    masked: tl.tensor,
    at: Pairs,
    scalars: Scalars,
    features: Features,
    config: Config,
    KEY_TILE: tl.constexpr,
) -> tl.tensor:
    """`fill` where a pair is not visible. `masked` is False, or a false scalar, for a block where all are."""
    if masked:
        visible = is_visible(at, scalars, features, config, KEY_TILE)
        if not config.BRANCH and (features.mask is not None or features.grid is not None):
            visible = untraced(visible)
        x = tl.where(visible, x, fill)
    return x


@triton.jit
def _tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        square = x * x
        series = x + x * square * (square * (2.0 / 15.0 - square * (17.0 / 315.0)) - 1.0 / 3.0)
        y = tl.where(square < 0.04, series, 1.0 - 2.0 / (tl.exp2(tl.minimum(x, 20.0) * (2.0 * LOG2E)) + 1.0))
    return y


@triton.jit
def logits(
    products: tl.tensor,
    at: Pairs,
    scalars: Scalars,
    features: Features,
    config: Config,
    BIASED: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    """(x, slope): the logits are `x` times `logit_factor`, and `slope` is the cap's derivative."""
    x, factor, slope = products, scalars.scale, 1.0
    if scalars.softcap is not None:
        x = _tanh(products * (scalars.scale / scalars.softcap), config.FAST_TANH)
        factor, slope = scalars.softcap, 1.0 - x * x
    if BIASED and features.bias is not None:
        x = tl.fma(x, factor, element(features.bias, at).to(tl.float32))
    elif (features.bias is not None or features.slopes is not None) or not config.POSITIVE:
        x = rounded(x, factor)
    if features.slopes is not None:
        slopes = features.slopes
        steepness = tl.load(slopes.data + at.sequence * slopes.batch_stride + at.head * slopes.head_stride)
        x = tl.fma(-steepness.to(tl.float32), tl.abs(_distance(at, features, KEY_TILE)).to(tl.float32), x)
    return x, slope


@triton.jit
def logit_factor(scalars: Scalars, features: Features, config: Config) -> tl.tensor:
    """What `logits` leaves to be multiplied in. It is positive, so a row's maximum can be found first."""
    if (features.bias is not None or features.slopes is not None) or not config.POSITIVE:
        factor = 1.0
    elif scalars.softcap is not None:
        factor = scalars.softcap
    else:
        factor = scalars.scale
    return factor


@triton.jit
def is_kept(at: Pairs, noise: Dropout) -> tl.tensor:
    """Dropout, as `core.dropout` defines it."""
    queries = noise.queries + at.sequence * noise.q_batch_stride + (at.q_start + at.row)
    keys = noise.queries + noise.key_offset + at.sequence * noise.k_batch_stride + (at.k_start + at.key)
    rows = tl.load(queries + at.rows) * tl.load(noise.queries + noise.head_offset + at.head)
    return rows * tl.load(keys + at.keys) >= tl.cast(noise.threshold, tl.int32)


@triton.jit
def dropped(weights: tl.tensor, keep: tl.tensor, noise: Dropout) -> tl.tensor:
    # Given a constant 0, the compiler selects among half-precision values instead, at three times the cost.
    return tl.where(keep, weights, noise.scale * 0.0)


@triton.jit
def recompute(
    products: tl.tensor,
    grad_weights: tl.tensor,
    lse: tl.tensor,
    gain: tl.tensor,
    masked: tl.tensor,
    at: Pairs,
    scalars: Scalars,
    features: Features,
    config: Config,
    BIASED: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> tl.tuple:
    """The weights, those that dropout kept (not yet scaled up), the weights' gradient, and the cap's derivative."""
    x, slope = logits(products, at, scalars, features, config, BIASED, KEY_TILE)
    factor = logit_factor(scalars, features, config)
    exponent = ((x * factor if config.EXACT_SCALE else rounded(x, factor)) - lse) * LOG2E
    if features.bias is not None:
        exponent += gain
    if (config.LEFT or config.RIGHT) or (config.MASK_BLOCK > 0 or features.bias is not None):
        exponent = hide(exponent, -INFINITY, masked, at, scalars, features, config, KEY_TILE)
    elif not KEY_TILE:  # noqa: SIM102 (the first test is made when compiling)
        if masked:  # keys past the end are zeros, so any finite weight will do for them
            exponent = tl.minimum(exponent, 1.0)
    weights = tl.exp2(exponent)
    kept = weights
    if features.dropout is not None:
        keep = is_kept(at, features.dropout)
        kept, grad_weights = dropped(weights, keep, features.dropout), tl.where(keep, grad_weights, 0.0)
    return weights, kept, grad_weights * kept_scale(features), slope


@triton.jit
def kept_scale(features: Features) -> tl.tensor:
    scale = 1.0
    if features.dropout is not None:
        scale = features.dropout.scale
    return scale


@triton.jit
def weightless_if_empty(lse: tl.tensor) -> tl.tensor:
    """A saved LSE as the backward subtracts it: a row with no key gets +inf, which makes its weights 0."""
    return tl.where(lse == -INFINITY, INFINITY, lse)


@triton.jit
def is_soft_masked(lse: tl.tensor) -> tl.tensor:
    """Whether a huge finite bias hides the whole row. Its LSE has lost the count of keys to rounding."""
    return (lse < _FAINT_LSE) & (lse > -INFINITY)
