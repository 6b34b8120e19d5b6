"""A fixed bias for each key, such as an additive padding mask. It is copied to float32 rows, and gives a mask too."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.core.call import Call
from anyattn.kernels.hopper import wgmma
from anyattn.kernels.hopper.arguments import TILE
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import Scores, Stats, scores
from anyattn.kernels.portable.scores import INFINITY

_NEGLIGIBLE, _ORDINARY = tl.constexpr(-1e30), tl.constexpr(-1e20)  # beside the second, the first has no weight
_CHUNK = tl.constexpr(2048)


def fits(call: Call) -> bool:
    """Whether its bias is fixed and alike for all of a key's queries, and no other option hides or changes logits."""
    if call.bias is None or call.bias_grad or scores(call.bias).ROWS or call.bias.element_size() > 4:
        return False
    if scores(call.bias).HEADED and call.q.shape[2] != call.k.shape[2]:
        return False
    return all(x is None for x in (call.left, call.right, call.mask, call.softcap))


def prepare(call: Call) -> tuple[Call, Stats | None]:
    """The rows, if the call has such a bias. The mask that it then gets lets blocks without weight be skipped."""
    if call.bias is None or not fits(call):
        return call, None
    bias, length = scores(call.bias), call.k.shape[1]
    batch, heads = call.q.shape[0] if bias.batch_stride else 1, call.q.shape[2] if bias.HEADED else 1
    width = cdiv(length, TILE.value) * TILE.value
    rows = call.q.new_empty((batch, heads, width), dtype=torch.float32)
    mask = call.q.new_zeros((batch, 1, 1, length), dtype=torch.bool)
    plan_of(rows).launch(_read_bias, (batch * heads,), bias=bias, rows=rows, mask=mask, heads=heads, length=length)
    return call._replace(mask=mask), Stats(rows, heads * width if batch > 1 else 0, width if heads > 1 else 0)


@triton.jit
def _read_bias(bias: Scores, rows: tl.tensor, mask: tl.tensor, heads: tl.tensor, length: tl.tensor) -> None:
    """Copies a row, and marks the keys that have any weight."""
    sequence, padded = tl.program_id(0) // heads, tl.cdiv(length, TILE) * TILE
    source = bias.data + sequence * bias.batch_stride + tl.program_id(0) % heads * bias.head_stride
    row, largest = rows + tl.program_id(0) * padded, tl.full([_CHUNK], -INFINITY, tl.float32)
    for first in range(0, length, _CHUNK):
        key = first + tl.arange(0, _CHUNK)
        x = tl.load(source + key * bias.key_stride, key < length, 0).to(tl.float32)
        tl.store(row + key, x, key < padded)
        largest = tl.maximum(largest, tl.where(key < length, x, -INFINITY))
    best = tl.max(largest, 0)
    for first in range(0, length, _CHUNK):
        key = first + tl.arange(0, _CHUNK)
        x = tl.load(source + key * bias.key_stride, key < length, 0).to(tl.float32)
        hidden = x <= tl.where(best > _ORDINARY, _NEGLIGIBLE, -INFINITY)
        tl.store(mask + sequence * length + key, True, (key < length) & ~hidden)


@gluon.jit
def load_by_column(rows: Stats, row: gl.tensor, key: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The biases of a block of `[queries, keys]`."""
    return gl.load(rows.data + (row + key) // 4 * 4 + wgmma.column_index(COLUMNS))[None, :]


@gluon.jit
def load_by_row(rows: Stats, row: gl.tensor, key: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The biases of a block of `[keys, queries]`."""
    return gl.load(rows.data + (row + key + wgmma.row_index(COLUMNS)))[:, None]
