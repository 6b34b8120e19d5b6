"""ALiBi and dropout's noise, as the kernels read them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import Scales
from anyattn.kernels.portable.arguments import Dropout, Slopes, Stats


class Terms(NamedTuple):
    slopes: Slopes | None
    noise: Dropout | None  # odd, and with room behind it for whole blocks
    gains: Stats | None = None  # with a bias, in a backward: see `renormalize`


class Place(NamedTuple):
    """A block's pairs. `queries` and `keys` count from `query` and `key` on the token axes, and broadcast."""

    sequence: Any
    head: Any
    query: Any
    queries: Any
    key: Any
    keys: Any


@triton.jit
def row_of(x: Stats, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return sequence * tl.cast(x.batch_stride, tl.int32) + head * tl.cast(x.head_stride, tl.int32)


@triton.jit
def load_slopes(slopes: Slopes, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(slopes.data + row_of(slopes, sequence, head)).to(tl.float32)


@gluon.jit
def with_alibi(
    x: gl.tensor, slopes: gl.tensor, position: gl.tensor, scales: Scales, PACK_GQA: gl.constexpr
) -> gl.tensor:
    """The block's first row is `position` past its first column.

    The result is in the units of `x`, so that it costs two instructions an element.
    """
    column = wgmma.column_index(x.shape[1])
    token = position + wgmma.row_index(x.shape[1]) // PACK_GQA
    # Taking a lane's own offset from the rows leaves constants for the columns.
    distance = (token[:, None] - (column & 6)[None, :]).to(gl.float32) - (column & ~6).to(gl.float32)[None, :]
    return gl.fma(gl.abs(distance), -slopes / scales.logits, x)


@triton.jit
def query_noise(noise: Dropout, sequence: tl.tensor, query: tl.tensor, head: tl.tensor) -> tl.tensor:
    own = tl.load(noise.queries + sequence * noise.q_batch_stride + query)
    return own * tl.load(noise.queries + noise.head_offset + head)


@triton.jit
def key_noise(noise: Dropout, sequence: tl.tensor, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(noise.queries + (noise.key_offset + sequence * noise.k_batch_stride + key) + keys)
