"""What is added to the logits, ALiBi or a fixed bias, and dropout's noise.

A fixed bias is scanned like a mask. Blocks in which it is 0 are full and those that it hides are skipped, so only the
partial ones read it, straight from global memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.core.call import Call
from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import Scales
from anyattn.kernels.portable.arguments import Dropout, Features, Scores, Slopes, Stats
from anyattn.kernels.portable.scores import INFINITY


class _Lengths(NamedTuple):
    queries: Any
    keys: Any


class Terms(NamedTuple):
    slopes: Slopes | None
    bias: Scores | None
    lengths: _Lengths | None  # the bias's
    gains: Stats | None  # with a bias, in a backward: see `renormalize`
    noise: Dropout | None  # odd, and with room behind it for whole blocks


class Place(NamedTuple):
    """A block's pairs. `queries` and `keys` count from `query` and `key` on the token axes, and broadcast."""

    sequence: Any
    head: Any
    query: Any
    queries: Any
    key: Any
    keys: Any


def terms(call: Call, given: Features, gains: Stats | None = None) -> Terms:
    lengths = None if given.bias is None else _Lengths(call.q.shape[1], call.k.shape[1])
    return Terms(given.slopes, given.bias, lengths, gains, given.dropout)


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


@gluon.jit
def load_bias(x: Scores, lengths: _Lengths, at: Place) -> gl.tensor:
    """It hides the pairs past either end."""
    corner = at.sequence * x.batch_stride + at.head * x.head_stride + at.query * x.row_stride + at.key * x.key_stride
    lines = x.data + corner // x.ALIGN * x.ALIGN + (at.keys if x.CONTIGUOUS else at.keys * x.key_stride)
    exists = at.keys < (lengths.keys.to(gl.int32) - at.key + (x.ALIGN - 1)) // x.ALIGN * x.ALIGN
    if x.ROWS > 0:
        lines += at.queries * (x.row_stride // x.ALIGN * x.ALIGN)
        exists &= at.queries < lengths.queries.to(gl.int32) - at.query
    return gl.load(lines, exists, -INFINITY).to(gl.float32)


@triton.jit
def query_noise(noise: Dropout, sequence: tl.tensor, query: tl.tensor, head: tl.tensor) -> tl.tensor:
    own = tl.load(noise.queries + sequence * noise.q_batch_stride + query)
    return own * tl.load(noise.queries + noise.head_offset + head)


@triton.jit
def key_noise(noise: Dropout, sequence: tl.tensor, key: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.load(noise.queries + (noise.key_offset + sequence * noise.k_batch_stride + key) + keys)
