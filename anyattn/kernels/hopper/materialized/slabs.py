"""Which tiles of queries go at a time, and where their blocks of 128 by 128 scores are kept.

A plane is one key head of a dense call's batch row, or of a whole packed call. A slab is some whole planes, or some
tiles of one plane. An item is one of a slab's tiles, for one query head.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work, tile_list, work
from anyattn.kernels.formulas import formula
from anyattn.kernels.hopper import masks, scheduler
from anyattn.kernels.hopper.arguments import TILE, Sizes
from anyattn.kernels.launch import cdiv
from anyattn.kernels.portable import mask_blocks
from anyattn.kernels.portable.arguments import BlockLists

_SCORE_BYTES = 4  # a weight and its gradient. The forward, which has no gradients to hold, takes 6
_MOST_BYTES = 4  # times the queries', unless the SMs need more items to be busy


class Slab(NamedTuple):
    """On the host these are ints, and in a kernel int32 scalars."""

    first_plane: Any
    planes: Any
    first_tile: Any
    tiles: Any
    width: Any  # blocks that an item has room for


class Cut(NamedTuple):
    slabs: list[Slab]
    table: Tensor | None
    entries: int  # blocks that the largest slab has room for
    divides_planes: bool


class Item(NamedTuple):
    tile: Work  # its `head` is the query head
    kv_head: Any
    index: Any


class Walk(NamedTuple):
    """`count` blocks from block `first`, or else from place `first` of a list."""

    first: Any
    count: Any
    listed: Any


def cut(call: Call, sizes: Sizes, num_sms: int) -> Cut:
    listed = tile_list(call, "q", TILE.value)
    rows = sizes.sequences if call.packing is None else 1
    planes, tiles = rows * sizes.kv_heads, listed.most // rows
    width = min(mask_blocks.block_counts(call, 1, TILE.value)[1], cdiv(sizes.left + sizes.right, TILE.value) + 2)
    budget = _MOST_BYTES * call.q.numel() * call.q.element_size()
    items = formula(max)(budget // (width * TILE.value**2 * _SCORE_BYTES), num_sms // 2, sizes.group)
    fitting = items // sizes.group
    if divides := fitting < tiles:
        slabs = [Slab(plane, 1, *part, width) for plane in range(planes) for part in _even_parts(tiles, fitting)]
    else:
        slabs = [Slab(*part, 0, tiles, width) for part in _even_parts(planes, fitting // tiles)]
    return Cut(slabs, listed.table, slabs[0].planes * slabs[0].tiles * sizes.group * width, divides)


def _even_parts(total: int, most: int) -> list[tuple[int, int]]:
    """Each one's start and size. Only their number is a constant of the plan."""
    size = cdiv(total, cdiv(total, most))
    return [(n * size, formula(min)(size, total - n * size)) for n in range(cdiv(total, size))]


@triton.jit
def as_int32(slab: Slab) -> Slab:
    return Slab(*[field.to(tl.int32) for field in slab])


@triton.jit
def _with_head(tile: Work, head: tl.tensor) -> Work:
    return Work(tile.q_start, tile.q_len, tile.k_start, tile.k_len, tile.sequence, tile.first, head)


@triton.jit
def tile_in_plane(table: tl.tensor, sizes: Sizes, plane: tl.tensor, place: tl.tensor, length: tl.tensor) -> Work:
    """Along a token axis of that length. Its `head` is the key head."""
    count = tl.cdiv(length, TILE)
    tile = work(table, sizes.q_len, sizes.k_len, count, plane // sizes.kv_heads * count + place, 1, TILE, False, 2**30)
    return _with_head(tile, plane % sizes.kv_heads)


@triton.jit
def item_at(table: tl.tensor, sizes: Sizes, slab: Slab, order: tl.tensor) -> Item:
    """The causally heavy ones come first."""
    index = slab.planes * slab.tiles * sizes.group - 1 - order
    plane, place = slab.first_plane + index // sizes.group // slab.tiles, index // sizes.group % slab.tiles
    tile = tile_in_plane(table, sizes, plane, slab.first_tile + place, sizes.q_len)
    return Item(_with_head(tile, tile.head * sizes.group + index % sizes.group), tile.head, index)


@triton.jit
def entry_of(slab: Slab, item: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A window's blocks are consecutive, so no two of them meet."""
    return item * slab.width + key // TILE % slab.width


@triton.jit
def over_keys(tile: Work, lists: BlockLists, sizes: Sizes) -> Walk:
    shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
    first, count = scheduler.key_blocks(tile.first, TILE, tile.q_len, tile.k_len, shift, sizes, TILE)
    if lists is None:
        walk = Walk(first, tl.where(tile.q_len > 0, count, 0), first)
    else:
        walk = Walk(first * 0, *masks.list_of(lists, tile, tile.head, tile.q_start, tile.first))
    return walk


@triton.jit
def over_queries(tile: Work, head: tl.tensor, lists: BlockLists, sizes: Sizes, low: tl.tensor, high: tl.tensor) -> Walk:
    """Only the blocks from `low` up to `high`."""
    if lists is None:
        shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
        first, count = scheduler.query_blocks(tile.first, tile.q_len, tile.k_len, shift, sizes, TILE)
        first, end, listed = tl.maximum(first, low), tl.minimum(first + count, high), first
    else:
        count, listed = masks.list_of(lists, tile, head, tile.k_start, tile.first)
        first, end = count * 0, count * 0
        for start in range(0, count, TILE):
            place = start + tl.arange(0, TILE)
            block = tl.load(listed + 1 + place, place < count, 0) & masks.INDEX
            first += tl.sum(((place < count) & (block < low)).to(tl.int32), 0)
            end += tl.sum(((place < count) & (block < high)).to(tl.int32), 0)
    return Walk(first, tl.where(tile.k_len > 0, tl.maximum(end - first, 0), 0), listed)


@triton.jit
def token_at(walk: Walk, lists: BlockLists, step: tl.tensor) -> tl.tensor:
    """The first one of a step's block."""
    block = walk.first + step
    if lists is not None:
        block = tl.load(walk.listed + 1 + block) & masks.INDEX
    return block * TILE
