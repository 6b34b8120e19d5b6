"""The pipeline of keys and values, in blocks of 64, and which of them a padding mask hides."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import pipeline, tma_copy
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.pipeline import LANES, PLAIN, Pipeline, paired, stage
from anyattn.kernels.hopper.primitives import sync_warps
from anyattn.kernels.hopper.tma_copy import SWIZZLED, Coords
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import Dropout, scores

_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_CHUNK = tl.constexpr(2048)


class Padding(NamedTuple):
    """A mask that hides the same keys from every query and head."""

    mask: Tensor
    batch_stride: int
    ranges: Tensor  # int32 [B, 2]: the first and the last key that it shows; both 0 if there is none


class Keys(NamedTuple):
    pipe: Pipeline  # a stage is two buffers: keys, then values
    tags: Any  # these travel with them: 0 for a key that is hidden or past the end, or else its dropout noise


class Block(NamedTuple):
    """Where 64 tokens of a head start, as the first fields of a message."""

    present: Any  # tokens, from the first one to the sequence's end; 0 once the work has run out
    sequence: Any
    token: Any  # on the tensor's axis
    head: Any


@gluon.jit
def coords(blocks: tma.tensor_descriptor, at: Block, tokens: gl.tensor, heads: gl.tensor) -> Coords:
    """So many tokens and heads further on."""
    return tma_copy.coords(blocks, at.sequence, 0, at.token + at.present, at.token + tokens, at.head + heads)


@gluon.jit
def allocate(DTYPE: gl.constexpr, STAGES: gl.constexpr) -> Keys:
    buffers = gl.allocate_shared_memory(DTYPE, [2 * STAGES, ROWS, ROWS], SWIZZLED)
    pipe = Pipeline(buffers, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 1))
    return Keys(pipe, gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], PLAIN))


def start(call: Call, counters: int) -> tuple[Tensor, Padding | None]:
    """That many zeros, and the call's mask with its ranges, from one launch."""
    if call.mask is None:
        return call.q.new_zeros(counters, dtype=torch.int32), None
    mask, zeros = scores(call.mask), call.q.new_empty(counters, dtype=torch.int32)
    padding = Padding(call.mask, mask.batch_stride, zeros.new_empty((call.q.shape[0], 2)))
    plan_of(zeros).launch(
        _find_ranges, (call.q.shape[0],), padding=padding, length=call.k.shape[1], zeros=zeros, count=counters
    )
    return zeros, padding


@triton.jit
def _find_ranges(padding: Padding, length: tl.tensor, zeros: tl.tensor, count: tl.tensor) -> None:
    sequence, index = tl.program_id(0), tl.arange(0, _CHUNK)
    low, high = length, length * 0
    for first in range(0, length, _CHUNK):
        key = first + index
        live = tl.load(padding.mask + sequence * padding.batch_stride + key, key < length, 0) != 0
        low = tl.minimum(low, tl.min(tl.where(live, key, length), 0))
        high = tl.maximum(high, tl.max(tl.where(live, key, 0), 0))
    tl.store(padding.ranges + 2 * sequence, tl.minimum(low, high))
    tl.store(padding.ranges + 2 * sequence + 1, high)
    for first in range(sequence * _CHUNK, count, tl.num_programs(0) * _CHUNK):
        tl.store(zeros + first + index, 0, first + index < count)


@gluon.jit
def live_range(padding: Padding, tile: Work) -> gl.tuple:
    if padding is None:
        low, high = tile.k_len * 0, tile.k_len - 1
    else:
        low, high = gl.load(padding.ranges + 2 * tile.sequence), gl.load(padding.ranges + 2 * tile.sequence + 1)
    return low, high


@gluon.jit
def read_tags(padding: Padding, noise: Dropout, tile: Work, first: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    key, tag = first + gl.arange(0, ROWS, LANES), 1
    live = (key < tile.k_len) & wanted
    if noise is not None:
        first_key = noise.key_offset + tile.sequence * noise.k_batch_stride + tile.k_start
        tag = gl.load(noise.queries + first_key + key, live, 0) | 1
    if padding is not None:
        live = gl.load(padding.mask + tile.sequence * padding.batch_stride + key, live, 0) != 0
    return gl.where(live, tag, 0)


@gluon.jit
def has_holes(tags: gl.tensor) -> gl.tensor:
    return gl.max((tags == 0).to(gl.int32), 0)


@gluon.jit
def feed(
    blocks: gl.tuple, keys: Keys, t: gl.tensor, tile: Work, head: gl.tensor, key: gl.tensor, tags: gl.tensor
) -> None:
    """Fills use `t`, which the producer has reclaimed, from the descriptors of keys and values."""
    full = stage(keys.pipe.full, t)
    at = tma_copy.coords(blocks[0], tile.sequence, tile.k_start, tile.k_len, key, head)
    stage(keys.tags, t).store(tags)
    sync_warps()
    mbarrier.expect(full, 2 * blocks[0].block_type.nbytes)
    for which in gl.static_range(2):
        tma_copy.load(blocks[which], at, full, paired(keys.pipe, t, which))


@gluon.jit
def clear_hidden(keys: Keys, t: gl.tensor, VALUES: gl.constexpr) -> None:
    """A hidden key's NaN would survive a weight of 0."""
    buffer, live = paired(keys.pipe, t, VALUES), stage(keys.tags, t).load(gl.SliceLayout(1, _LINES))[:, None] != 0
    block = buffer.load(_LINES)
    buffer.store(gl.where(live, block, gl.zeros_like(block)))
    fence_async_shared()
    sync_warps()
