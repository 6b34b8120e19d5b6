"""Rotary position embedding in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of

_VECTOR = 8
_PAIRS = 1024  # in a tile


@triton.jit
def _rotate(
    out: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    starts: tl.tensor,
    start: tl.tensor,
    sign: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    out_b: tl.int64,
    out_s: tl.int64,
    out_h: tl.int64,
    out_d: tl.int64,
    x_b: tl.int64,
    x_s: tl.int64,
    x_h: tl.int64,
    x_d: tl.int64,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VECTOR: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The batch, token and head strides count vectors. `REST` features after the pairs are copied."""
    strips = tl.cdiv(heads, HEADS)
    token = (tl.program_id(0) // strips * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    head = (tl.program_id(0) % strips * HEADS + tl.arange(0, HEADS))[None, :, None]
    row, step, real = token // length, token % length, token < tokens
    position = step + (start if starts is None else tl.load(starts + row, real, 0))
    x += (row * x_b + step * x_s + head * x_h) * VECTOR
    out += (row * out_b + step * out_s + head * out_h) * VECTOR
    if VECTOR > 1:
        x_d, out_d = 1, 1
    pair = tl.arange(0, PAIRS)[None, None, :]
    entry = position.to(tl.int64) * HALF + pair
    cosine = tl.load(cos + entry, real & (pair < HALF)).to(tl.float32)
    sine = tl.load(sin + entry, real & (pair < HALF)).to(tl.float32) * sign
    real &= head < heads
    if INTERLEAVED:
        feature = tl.arange(0, 2 * PAIRS)[None, None, :]
        inside = real & (feature < 2 * HALF)
        a, b = tl.split(tl.load(x + feature * x_d, inside).to(tl.float32).reshape(TOKENS, HEADS, PAIRS, 2))
        turned = tl.join(a * cosine - b * sine, a * sine + b * cosine)
        tl.store(out + feature * out_d, turned.reshape(TOKENS, HEADS, 2 * PAIRS), inside)
    else:
        inside = real & (pair < HALF)
        a = tl.load(x + pair * x_d, inside).to(tl.float32)
        b = tl.load(x + (pair + HALF) * x_d, inside).to(tl.float32)
        tl.store(out + pair * out_d, a * cosine - b * sine, inside)
        tl.store(out + (pair + HALF) * out_d, a * sine + b * cosine, inside)
    for first in range(0, REST, PAIRS):
        at, left = 2 * HALF + first + pair, real & (first + pair < REST)
        tl.store(out + at * out_d, tl.load(x + at * x_d, left), left)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, starts: int | Tensor, interleaved: bool) -> Tensor:
    out = x.new_empty(x.shape)
    rotate_into(x, out, cos, sin, starts, interleaved, False)
    return out


def rotate_into(
    x: Tensor, out: Tensor | None, cos: Tensor, sin: Tensor, starts: int | Tensor, interleaved: bool, inverse: bool
) -> None:
    """x, out: `[B, S, H, D]`; None is in place. The rest is an `ops.rotary.Rotation`."""
    out = x if out is None else out
    (batch, length, heads, size), half = x.shape, cos.shape[1]
    (out_b, out_s, out_h, out_d), (x_b, x_s, x_h, x_d) = out.stride(), x.stride()
    vector = 1 if out_d != 1 or x_d != 1 or (out_b | out_s | out_h | x_b | x_s | x_h) % _VECTOR else _VECTOR
    pairs = 1 << max(half - 1, 1).bit_length()
    tile_heads = 4 if heads % 4 == 0 else 1
    tile_tokens = max(1, _PAIRS // pairs // tile_heads)
    per_row, start = (starts, 0) if hasattr(starts, "shape") else (None, starts)
    plan_of(x).launch(
        _rotate, (cdiv(batch * length, tile_tokens) * cdiv(heads, tile_heads),),
        out=out, x=x, cos=cos.contiguous(), sin=sin.contiguous(), starts=per_row, start=start,
        sign=-1.0 if inverse else 1.0, tokens=batch * length, length=length, heads=heads,
        out_b=out_b // vector, out_s=out_s // vector, out_h=out_h // vector, out_d=out_d,
        x_b=x_b // vector, x_s=x_s // vector, x_h=x_h // vector, x_d=x_d,
        HALF=half, REST=0 if out is x else size - 2 * half, INTERLEAVED=interleaved, VECTOR=vector,
        TOKENS=tile_tokens, HEADS=tile_heads, PAIRS=pairs,
    )  # fmt: skip
