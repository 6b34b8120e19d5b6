"""Terms that are added to the logits and need no matrix: ALiBi, and a bias for each key, such as a padding mask.

The producer tells the consumers a `row` of the terms, for a sequence and a head, and a `position`: the first key of a
block or, for ALiBi, how far the block's first row is past its first column. The consumers read the terms themselves:
in the forward while the scores' matmul runs, and in the backward, where that is too short, once a tile. There the
producer sends a slope in place of its row.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.core.call import Call
from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import TILE, Config, Scales
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import Scores, Stats, scores
from anyattn.kernels.portable.scores import INFINITY

_HEADER = tl.constexpr(4)  # elements before a row's biases. The first is its `shift`.
_NEGLIGIBLE, _ORDINARY = tl.constexpr(-1e30), tl.constexpr(-1e20)  # beside the second, the first has no weight
_CHUNK = tl.constexpr(2048)


def has_key_bias(call: Call) -> bool:
    """Whether its bias is fixed and alike for all of a key's queries, and no other option hides or changes logits."""
    if call.bias is None or call.bias_grad or scores(call.bias).ROWS or call.bias.element_size() > 4:
        return False
    if scores(call.bias).HEADED and call.q.shape[2] != call.k.shape[2]:
        return False
    others = call.left, call.right, call.mask, call.ranges, call.block_mask, call.softcap, call.alibi_slopes
    return all(x is None for x in others)


def prepare(call: Call) -> tuple[Call, Stats | None]:
    """The call's terms. A bias for each key also gives the call a mask, so that blocks without weight are skipped."""
    if (slopes := call.alibi_slopes) is not None:
        return call, Stats(slopes, slopes.stride(0) if slopes.shape[0] > 1 else 0, slopes.stride(1))
    if call.bias is None or not has_key_bias(call):
        return call, None
    bias, length = scores(call.bias), call.k.shape[1]
    batch, heads = call.q.shape[0] if bias.batch_stride else 1, call.q.shape[2] if bias.HEADED else 1
    width = _HEADER.value + cdiv(length, TILE.value) * TILE.value
    rows = call.q.new_empty((batch, heads, width), dtype=torch.float32)
    mask = call.q.new_zeros((batch, 1, 1, length), dtype=torch.bool)
    plan_of(rows).launch(_read_bias, (batch * heads,), bias=bias, rows=rows, mask=mask, heads=heads, length=length)
    return call._replace(mask=mask), Stats(rows, heads * width if batch > 1 else 0, width if heads > 1 else 0)


@triton.jit
def _read_bias(bias: Scores, rows: tl.tensor, mask: tl.tensor, heads: tl.tensor, length: tl.tensor) -> None:
    """Copies a row to float32, and marks the keys that have any weight.

    Its `shift` is its largest bias. The backward takes that from both the logits and the LSE, so that an LSE beside
    `finfo.min` has room for its row sum again.
    """
    sequence, padded = tl.program_id(0) // heads, tl.cdiv(length, TILE) * TILE
    source = bias.data + sequence * bias.batch_stride + tl.program_id(0) % heads * bias.head_stride
    row, largest = rows + tl.program_id(0) * (_HEADER + padded), tl.full([_CHUNK], -INFINITY, tl.float32)
    for first in range(0, length, _CHUNK):
        key = first + tl.arange(0, _CHUNK)
        x = tl.load(source + key * bias.key_stride, key < length, 0).to(tl.float32)
        tl.store(row + _HEADER + key, x, key < padded)
        largest = tl.maximum(largest, tl.where(key < length, x, -INFINITY))
    best = tl.max(largest, 0)
    tl.store(row, tl.where(best > -INFINITY, best, 0.0))
    for first in range(0, length, _CHUNK):
        key = first + tl.arange(0, _CHUNK)
        x = tl.load(source + key * bias.key_stride, key < length, 0).to(tl.float32)
        hidden = x <= tl.where(best > _ORDINARY, _NEGLIGIBLE, -INFINITY)
        tl.store(mask + sequence * length + key, True, (key < length) & ~hidden)


@triton.jit
def row_of(terms: Stats, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    return sequence * tl.cast(terms.batch_stride, tl.int32) + head * tl.cast(terms.head_stride, tl.int32)


@gluon.jit
def load_slopes(terms: Stats, row: gl.tensor, spec: Config, COLUMNS: gl.constexpr) -> gl.tensor:
    """For each row of a block."""
    head = wgmma.row_index(COLUMNS) % spec.PACK_GQA
    return gl.load(terms.data + (row + head * gl.cast(terms.head_stride, gl.int32))).to(gl.float32)[:, None]


@gluon.jit
def with_alibi(x: gl.tensor, slopes: gl.tensor, position: gl.tensor, scales: Scales, spec: Config) -> gl.tensor:
    """The result is in the units of `x`, so that it costs two instructions an element."""
    column = wgmma.column_index(x.shape[1])
    token = position + wgmma.row_index(x.shape[1]) // spec.PACK_GQA
    # Taking a lane's own offset from the rows leaves constants for the columns.
    distance = (token[:, None] - (column & 6)[None, :]).to(gl.float32) - (column & ~6).to(gl.float32)[None, :]
    return gl.fma(gl.abs(distance), -slopes / scales.logits, x)


@gluon.jit
def load_by_column(terms: Stats, row: gl.tensor, key: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The biases of a block of `[queries, keys]`."""
    return gl.load(terms.data + (row + _HEADER + key) // 4 * 4 + wgmma.column_index(COLUMNS))[None, :]


@gluon.jit
def load_by_row(terms: Stats, row: gl.tensor, key: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The biases of a block of `[keys, queries]`."""
    return gl.load(terms.data + (row + _HEADER + key + wgmma.row_index(COLUMNS)))[:, None]


@triton.jit
def load_shift(terms: Stats, row: tl.tensor) -> tl.tensor:
    return tl.load(terms.data + row)
