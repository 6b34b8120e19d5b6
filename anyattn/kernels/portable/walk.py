"""Which blocks a tile visits: those that need no mask, and those that do.

A kernel walks the two kinds in a loop each, or all of them in one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.portable.arguments import BlockLists, Config, Features, Rows, Scalars
from anyattn.kernels.portable.mask_blocks import list_of
from anyattn.kernels.portable.memory import Tokens, locate, stream, untraced
from anyattn.kernels.portable.scores import Pairs

UNMASKED, MASKED, ALL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Walk(NamedTuple):
    """`unmasked` blocks follow the first `lead` masked blocks from position `first`, or else `entries` lists them."""

    unmasked: tl.tensor
    masked: tl.tensor
    first: tl.tensor
    lead: tl.tensor
    entries: tl.tensor


@triton.jit
def listed(
    lists: BlockLists, tile: Work, head: tl.tensor, token: tl.tensor, BLOCK: tl.constexpr, config: Config
) -> Walk:
    """In blocks of `BLOCK`, for the mask block with that `token` of the call. Spare tokens have no lists."""
    row, exists = list_of(lists, tile.sequence, head, token // config.MASK_BLOCK), (tile.q_len > 0) & (tile.k_len > 0)
    BLOCKS: tl.constexpr = config.MASK_BLOCK // BLOCK
    return Walk(tl.load(row, exists, 0) * BLOCKS, tl.load(row + 1, exists, 0) * BLOCKS, token * 0, token * 0, row + 2)


@triton.jit
def _key_list(lists: BlockLists, tile: Work, config: Config) -> Walk:
    token = tile.q_start + tile.first // config.PACK_GQA // config.MASK_BLOCK * config.MASK_BLOCK
    return listed(lists, tile, tile.head, token, config.BLOCK_N, config)


@triton.jit
def steps(walk: Walk, LOOP: tl.constexpr) -> tl.tensor:
    return walk.unmasked if LOOP == UNMASKED else walk.masked if LOOP == MASKED else walk.unmasked + walk.masked


@triton.jit
def visit(walk: Walk, step: tl.tensor, BLOCK: tl.constexpr, config: Config, LOOP: tl.constexpr) -> tl.tuple:
    """Where a step's block starts, and whether it needs a mask."""
    if LOOP == UNMASKED:
        index = walk.lead + step
    elif LOOP == MASKED:
        index = tl.where(step < walk.lead, step, step + walk.unmasked)
    else:
        index = walk.lead * 0 + step
    if config.MASK_BLOCK > 0:
        BLOCKS: tl.constexpr = config.MASK_BLOCK // BLOCK
        place = index.to(tl.uint32)
        at = tl.load(walk.entries + place // BLOCKS) * config.MASK_BLOCK + (place % BLOCKS).to(tl.int32) * BLOCK
    else:
        at = walk.first + index * BLOCK
    return at, (index - walk.lead).to(tl.uint32) >= walk.unmasked.to(tl.uint32)


@triton.jit
def split(count: tl.tensor) -> tl.tuple:
    """This program's part of `count` steps, which the grid's second axis splits."""
    return part_of(count, tl.program_id(1), tl.num_programs(1))


@triton.jit
def diagonal_shift(tile: Work, config: Config) -> tl.tensor:
    return tile.k_len * 0 if config.TOP_LEFT else tile.k_len - tile.q_len


@triton.jit
def query_rows(tile: Work, features: Features, config: Config) -> tl.tuple:
    """A query tile's tokens, the head of each row, and their key head."""
    row, head = tile.first + tl.arange(0, config.BLOCK_M), tile.head
    if config.PACK_GQA > 1:
        head = tile.head * config.PACK_GQA + row % config.PACK_GQA
    first = tile.first // config.PACK_GQA
    offset = (
        tl.arange(0, config.BLOCK_M) // config.PACK_GQA
        if config.BLOCK_M % config.PACK_GQA == 0
        else row // config.PACK_GQA - first
    )
    tokens = locate(features, tile.sequence, tile.q_start, tile.q_len, first, offset, False)
    return tokens, offset, head, tile.head * config.PACK_GQA // config.GROUP


@triton.jit
def if_visiting(tokens: Tokens, tile: Work, lists: BlockLists, config: Config) -> Tokens:
    """A query tile whose list is empty, as in padding, need not read its tokens."""
    if lists is not None:
        walk = _key_list(lists, tile, config)
        tokens = Tokens(tokens.batch, tokens.start, tokens.offset, tokens.exists & (walk.unmasked + walk.masked > 0))
    return tokens


@triton.jit
def over_keys(tile: Work, lists: BlockLists, scalars: Scalars, features: Features, config: Config) -> Walk:
    if lists is not None:
        walk = _key_list(lists, tile, config)
    else:
        shift = diagonal_shift(tile, config)
        top = tile.first // config.PACK_GQA + shift
        bottom = tl.minimum((tile.first + config.BLOCK_M - 1) // config.PACK_GQA, tile.q_len - 1) + shift
        first, end, unmasked_end = top * 0, tile.k_len, tile.k_len
        lead = first
        if config.LEFT:
            first = tl.maximum(top - tl.cast(scalars.left, tl.int32), 0)
            if features.bias is not None:
                first = first // 16 * 16
        if config.RIGHT:
            end = tl.minimum(bottom + tl.cast(scalars.right, tl.int32) + 1, end)
            unmasked_end = tl.minimum(top + tl.cast(scalars.right, tl.int32) + 1, end)
        blocks = tl.cdiv(tl.maximum(end - first, 0), config.BLOCK_N)
        if config.LEFT:
            lead = tl.cdiv(tl.maximum(bottom - tl.cast(scalars.left, tl.int32) - first, 0), config.BLOCK_N)
        unmasked = tl.maximum(tl.maximum(unmasked_end - first, 0) // config.BLOCK_N - lead, 0)
        walk = Walk(unmasked, blocks - unmasked, first, lead, first)
    return walk


@triton.jit
def over_queries(
    tile: Work, head: tl.tensor, lists: BlockLists, scalars: Scalars, features: Features, config: Config
) -> Walk:
    if lists is not None:
        walk = listed(
            lists,
            tile,
            head,
            tile.k_start + tile.first // config.MASK_BLOCK * config.MASK_BLOCK,
            config.BLOCK_M,
            config,
        )
    else:
        diagonal = tile.first - diagonal_shift(tile, config)
        first, end, unmasked_end = diagonal * 0, tile.q_len, tile.q_len
        if not config.TWO_LOOPS:  # where every load is bounded, rows past the end need no mask
            unmasked_end += config.BLOCK_M - 1
        lead = first
        if config.RIGHT:
            first = tl.maximum(diagonal - tl.cast(scalars.right, tl.int32), 0) // 16 * 16
            lead = tl.cdiv(
                tl.maximum(diagonal + config.BLOCK_N - 1 - tl.cast(scalars.right, tl.int32) - first, 0), config.BLOCK_M
            )
        if config.LEFT:
            end = tl.minimum(diagonal + config.BLOCK_N + tl.cast(scalars.left, tl.int32), end)
            unmasked_end = tl.minimum(diagonal + 1 + tl.cast(scalars.left, tl.int32), end)
        blocks = tl.cdiv(tl.maximum(end - first, 0), config.BLOCK_M)
        unmasked = tl.maximum(tl.minimum(tl.maximum(unmasked_end - first, 0) // config.BLOCK_M, blocks) - lead, 0)
        walk = Walk(unmasked, blocks - unmasked, first, lead, first)
    return walk


@triton.jit
def live_only(tokens: Tokens, kv_head: tl.tensor, features: Features) -> Tokens:
    """Leaves out the keys that a mask hides from every query: their NaN would survive a weight of 0."""
    if features.live is not None:
        live = features.live
        row = live.data + tokens.batch.to(tl.int64) * live.batch_stride + kv_head.to(tl.int64) * live.head_stride
        seen = untraced(tl.load(row + tokens.start + tokens.offset) != 0)
        tokens = Tokens(tokens.batch, tokens.start, tokens.offset, tokens.exists & seen)
    return tokens


@triton.jit
def key_block(
    tile: Work,
    key: tl.tensor,
    offset: tl.tensor,
    head: tl.tensor,
    kv_head: tl.tensor,
    features: Features,
    config: Config,
    LOOP: tl.constexpr,
) -> tl.tuple:
    """A query tile's block of keys from position `key`, and the pairs that they make."""
    column = tl.arange(0, config.BLOCK_N)
    tokens = locate(features, tile.sequence, tile.k_start, tile.k_len, key, column, True)
    if LOOP != UNMASKED:
        tokens = live_only(tokens, kv_head, features)
    if config.PACK_GQA > 1:
        head = head[:, None]
    row = tile.first // config.PACK_GQA
    return tokens, Pairs(
        tile.sequence,
        head,
        tile.q_start,
        tile.q_len,
        row,
        offset[:, None],
        tile.k_start,
        tile.k_len,
        key,
        column[None, :],
        diagonal_shift(tile, config),
    )


@triton.jit
def load_keys(
    x: Rows, descriptor: tl.tensor, tokens: Tokens, head: tl.tensor, tile: Work, features: Features, LOOP: tl.constexpr
) -> tl.tuple:
    if LOOP != UNMASKED and features.live is not None:
        block = stream(x, None, tokens, head, tile.k_start + tile.k_len, True)
    else:
        block = stream(x, descriptor, tokens, head, tile.k_start + tile.k_len, LOOP != UNMASKED)
    return block
