"""Which blocks a tile visits: those that need no mask ("clear"), and the rest ("edge").

A kernel walks the two kinds in a loop each, or all of them in one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.portable.arguments import Features, Lists, Rows, Scalars, Spec
from anyattn.kernels.portable.memory import Tokens, locate, stream
from anyattn.kernels.portable.scores import Pairs

CLEAR, EDGE, ALL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Walk(NamedTuple):
    """`clear` blocks follow the first `lead` edge blocks from position `first`, or else `cells` lists them."""

    clear: tl.tensor
    edge: tl.tensor
    first: tl.tensor
    lead: tl.tensor
    cells: tl.tensor


class Keys(NamedTuple):
    """A run of keys that a query tile visits: its own sequence's, or its shared prompt's."""

    start: tl.tensor
    length: tl.tensor
    shift: tl.tensor


@triton.jit
def listed(lists: Lists, sequence: tl.tensor, head: tl.tensor, cell: tl.tensor, BLOCKS: tl.constexpr) -> Walk:
    """A cell is `BLOCKS` blocks."""
    row = lists.data + sequence.to(tl.int64) * lists.batch_stride + head.to(tl.int64) * lists.head_stride
    row += cell.to(tl.int64) * lists.cell_stride
    return Walk(tl.load(row) * BLOCKS, tl.load(row + 1) * BLOCKS, cell * 0, cell * 0, row + 2)


@triton.jit
def steps(walk: Walk, LOOP: tl.constexpr) -> tl.tensor:
    return walk.clear if LOOP == CLEAR else walk.edge if LOOP == EDGE else walk.clear + walk.edge


@triton.jit
def visit(walk: Walk, step: tl.tensor, BLOCK: tl.constexpr, spec: Spec, LOOP: tl.constexpr) -> tl.tuple:
    """Where a step's block starts, and whether it is an edge."""
    if LOOP == CLEAR:
        index = walk.lead + step
    elif LOOP == EDGE:
        index = tl.where(step < walk.lead, step, step + walk.clear)
    else:
        index = walk.lead * 0 + step
    if spec.CELL > 0:
        BLOCKS: tl.constexpr = spec.CELL // BLOCK
        place = index.to(tl.uint32)
        at = tl.load(walk.cells + place // BLOCKS) * spec.CELL + (place % BLOCKS).to(tl.int32) * BLOCK
    else:
        at = walk.first + index * BLOCK
    return at, (index - walk.lead).to(tl.uint32) >= walk.clear.to(tl.uint32)


@triton.jit
def share(count: tl.tensor) -> tl.tuple:
    """This program's part of `count` steps, which the grid's second axis shares out."""
    return part_of(count, tl.program_id(1), tl.num_programs(1))


@triton.jit
def diagonal_shift(tile: Work, spec: Spec) -> tl.tensor:
    return tile.k_len * 0 if spec.TOP_LEFT else tile.k_len - tile.q_len


@triton.jit
def query_rows(tile: Work, features: Features, spec: Spec) -> tl.tuple:
    """A query tile's tokens, the head of each row, and their key head."""
    row, head = tile.first + tl.arange(0, spec.M), tile.head
    if spec.FOLD > 1:
        head = tile.head * spec.FOLD + row % spec.FOLD
    first = tile.first // spec.FOLD
    offset = tl.arange(0, spec.M) // spec.FOLD if spec.M % spec.FOLD == 0 else row // spec.FOLD - first
    tokens = locate(features, tile.sequence, tile.q_start, tile.q_len, first, offset, False)
    return tokens, offset, head, tile.head * spec.FOLD // spec.GROUP


@triton.jit
def if_visiting(tokens: Tokens, tile: Work, lists: Lists, spec: Spec) -> Tokens:
    """A query tile whose list is empty, as in padding, need not read its tokens."""
    if lists is not None:
        walk = listed(lists, tile.sequence, tile.head, tile.first // spec.FOLD // spec.CELL, 1)
        tokens = Tokens(tokens.batch, tokens.start, tokens.offset, tokens.exists & (walk.clear + walk.edge > 0))
    return tokens


@triton.jit
def key_run(tile: Work, spec: Spec, OWN: tl.constexpr) -> Keys:
    if OWN:
        keys = Keys(tile.k_start, tile.k_len, diagonal_shift(tile, spec))
    else:
        keys = Keys(tile.prompt_start, tile.prompt_len, tile.prompt_len)
    return keys


@triton.jit
def over_keys(tile: Work, keys: Keys, lists: Lists, scalars: Scalars, features: Features, spec: Spec) -> Walk:
    if lists is not None:
        walk = listed(lists, tile.sequence, tile.head, tile.first // spec.FOLD // spec.CELL, spec.CELL // spec.N)
    else:
        top = tile.first // spec.FOLD + keys.shift
        bottom = tl.minimum((tile.first + spec.M - 1) // spec.FOLD, tile.q_len - 1) + keys.shift
        first, end, clear_end = top * 0, keys.length, keys.length
        lead = first
        if spec.LEFT:
            first = tl.maximum(top - tl.cast(scalars.left, tl.int32), 0)
            if features.bias is not None:
                first = first // 16 * 16
        if spec.RIGHT:
            end = tl.minimum(bottom + tl.cast(scalars.right, tl.int32) + 1, end)
            clear_end = tl.minimum(top + tl.cast(scalars.right, tl.int32) + 1, end)
        blocks = tl.cdiv(tl.maximum(end - first, 0), spec.N)
        if spec.LEFT:
            lead = tl.cdiv(tl.maximum(bottom - tl.cast(scalars.left, tl.int32) - first, 0), spec.N)
        clear = tl.maximum(tl.maximum(clear_end - first, 0) // spec.N - lead, 0)
        walk = Walk(clear, blocks - clear, first, lead, first)
    return walk


@triton.jit
def over_queries(tile: Work, head: tl.tensor, lists: Lists, scalars: Scalars, features: Features, spec: Spec) -> Walk:
    if lists is not None:
        walk = listed(lists, tile.sequence, head, tile.first // spec.CELL, spec.CELL // spec.M)
    else:
        diagonal = tile.first - diagonal_shift(tile, spec)
        first, end, clear_end = diagonal * 0, tile.q_len, tile.q_len + spec.M - 1
        lead = first
        if spec.RIGHT:
            first = tl.maximum(diagonal - tl.cast(scalars.right, tl.int32), 0) // 16 * 16
            lead = tl.cdiv(tl.maximum(diagonal + spec.N - 1 - tl.cast(scalars.right, tl.int32) - first, 0), spec.M)
        if spec.LEFT and spec.PROMPTS:  # the positions jump, so any block may hold the window's edge
            clear_end = first
        elif spec.LEFT:
            end = tl.minimum(diagonal + spec.N + tl.cast(scalars.left, tl.int32), end)
            clear_end = tl.minimum(diagonal + 1 + tl.cast(scalars.left, tl.int32), end)
        blocks = tl.cdiv(tl.maximum(end - first, 0), spec.M)
        clear = tl.maximum(tl.minimum(tl.maximum(clear_end - first, 0) // spec.M, blocks) - lead, 0)
        walk = Walk(clear, blocks - clear, first, lead, first)
    return walk


@triton.jit
def live_only(tokens: Tokens, kv_head: tl.tensor, features: Features) -> Tokens:
    """Leaves out the keys that a mask hides from every query: their NaN would survive a weight of 0."""
    if features.live is not None:
        live = features.live
        row = live.data + tokens.batch.to(tl.int64) * live.batch_stride + kv_head.to(tl.int64) * live.head_stride
        seen = tl.load(row + tokens.start + tokens.offset) != 0
        tokens = Tokens(tokens.batch, tokens.start, tokens.offset, seen)
    return tokens


@triton.jit
def key_block(
    tile: Work,
    keys: Keys,
    key: tl.tensor,
    offset: tl.tensor,
    head: tl.tensor,
    kv_head: tl.tensor,
    features: Features,
    spec: Spec,
    LOOP: tl.constexpr,
) -> tl.tuple:
    """A query tile's block of keys from position `key`, and the pairs that they make."""
    column = tl.arange(0, spec.N)
    tokens = locate(features, tile.sequence, keys.start, keys.length, key, column, True)
    if LOOP != CLEAR:
        tokens = live_only(tokens, kv_head, features)
    if spec.FOLD > 1:
        head = head[:, None]
    row = tile.first // spec.FOLD
    return tokens, Pairs(
        tile.sequence,
        head,
        tile.q_start,
        tile.q_len,
        row,
        offset[:, None],
        keys.start,
        keys.length,
        key,
        column[None, :],
        keys.shift,
    )


@triton.jit
def load_keys(
    x: Rows, descriptor: tl.tensor, tokens: Tokens, head: tl.tensor, keys: Keys, features: Features, LOOP: tl.constexpr
) -> tl.tuple:
    if LOOP != CLEAR and features.live is not None:
        block = stream(x, None, tokens, head, keys.start + keys.length, True)
    else:
        block = stream(x, descriptor, tokens, head, keys.start + keys.length, LOOP != CLEAR)
    return block
