"""A crew's ring of keys and values, in blocks of 64, and which of them a padding mask hides."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from anyattn.kernels.attention.arguments import Dropout, Scores
from anyattn.kernels.hopper import copies, pipeline
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.copies import SWIZZLED, Place
from anyattn.kernels.hopper.pipeline import LANES, PLAIN, Ring, paired, stage
from anyattn.kernels.hopper.primitives import sync_warps
from anyattn.kernels.tiles import Work

_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_SCAN = gl.constexpr(256)


class Spec(NamedTuple):
    LEFT: bool  # the band is bounded on this side
    RIGHT: bool
    SOFTCAP: bool
    FOLD: int  # query heads that share a forward tile


class Keys(NamedTuple):
    ring: Ring  # a stage is two buffers: keys, then values
    tags: Any  # these travel with them: 0 for a key that is hidden or past the end, or else its dropout noise


class Block(NamedTuple):
    """Where 64 tokens of a head start, as the first fields of a note."""

    present: Any  # tokens, from the first one to the sequence's end; 0 once the work has run out
    sequence: Any
    token: Any  # on the tensor's axis
    head: Any


@gluon.jit
def place(blocks: tma.tensor_descriptor, at: Block, tokens: gl.tensor, heads: gl.tensor) -> Place:
    """So many tokens and heads further on."""
    return copies.place(blocks, at.sequence, 0, at.token + at.present, at.token + tokens, at.head + heads)


@gluon.jit
def allocate(DTYPE: gl.constexpr, STAGES: gl.constexpr) -> Keys:
    buffers = gl.allocate_shared_memory(DTYPE, [2 * STAGES, ROWS, ROWS], SWIZZLED)
    ring = Ring(buffers, pipeline.barriers(STAGES, 1), pipeline.barriers(STAGES, 1))
    return Keys(ring, gl.allocate_shared_memory(gl.int32, [STAGES, ROWS], PLAIN))


@gluon.jit
def _is_live(mask: Scores, tile: Work, key: gl.tensor) -> gl.tensor:
    live = key < tile.k_len
    if mask is not None:
        live = gl.load(mask.data + tile.sequence * mask.batch_stride + key, live, 0) != 0
    return live


@gluon.jit
def live_range(mask: Scores, tile: Work) -> gl.tuple:
    """The first and the last key that the mask shows. If there is none, both are 0."""
    low, high = tile.k_len * 0, tile.k_len - 1
    if mask is not None:
        low, high = high, low
        for first in range(0, tile.k_len, _SCAN):
            key = first + gl.arange(0, _SCAN, LANES)
            live = _is_live(mask, tile, key)
            low, high = gl.minimum(low, gl.min(gl.where(live, key, low), 0)), gl.max(gl.where(live, key, high), 0)
        low = gl.minimum(low, high)
    return low, high


@gluon.jit
def read_tags(mask: Scores, noise: Dropout, tile: Work, first: gl.tensor) -> gl.tensor:
    key, tag = first + gl.arange(0, ROWS, LANES), 1
    if noise is not None:
        tag = gl.load(noise.keys + tile.sequence * noise.k_batch_stride + tile.k_start + key, key < tile.k_len, 0)
    return gl.where(_is_live(mask, tile, key), tag, 0)


@gluon.jit
def has_holes(tags: gl.tensor) -> gl.tensor:
    return gl.max((tags == 0).to(gl.int32), 0)


@gluon.jit
def feed(
    blocks: gl.tuple, keys: Keys, t: gl.tensor, tile: Work, head: gl.tensor, key: gl.tensor, tags: gl.tensor
) -> None:
    """Fills use `t`, which the loader has reclaimed, from the descriptors of keys and values."""
    full = stage(keys.ring.full, t)
    at = copies.place(blocks[0], tile.sequence, tile.k_start, tile.k_len, key, head)
    stage(keys.tags, t).store(tags)
    sync_warps()
    mbarrier.expect(full, 2 * blocks[0].block_type.nbytes)
    for which in gl.static_range(2):
        copies.load(blocks[which], at, full, paired(keys.ring, t, which))


@gluon.jit
def clear_hidden(keys: Keys, t: gl.tensor, VALUES: gl.constexpr) -> None:
    """A hidden key's NaN would survive a weight of 0."""
    buffer, live = paired(keys.ring, t, VALUES), stage(keys.tags, t).load(gl.SliceLayout(1, _LINES))[:, None] != 0
    block = buffer.load(_LINES)
    buffer.store(gl.where(live, block, gl.zeros_like(block)))
    fence_async_shared()
    sync_warps()
