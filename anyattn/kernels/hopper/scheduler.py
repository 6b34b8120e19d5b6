"""The tile scheduler: which tile a work id is, and which blocks it meets. Plain Triton kernels share it."""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.hopper.arguments import RUN, TILE, Sizes


@triton.jit
def as_int32(sizes: Sizes) -> Sizes:
    return Sizes(*[size.to(tl.int32) for size in sizes])


@triton.jit
def tile_of(
    table: tl.tensor, sizes: Sizes, work_id: tl.tensor, PACK_GQA: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """A work id's tile, whose `head` is the unit, and its index in the list. Past the last one, both lengths are 0.

    A few units at a time run through a sequence's tiles, the causally heavy ones first: few enough that what they
    share stays in L2, and enough that the last heavy tile starts well before the end.
    """
    exists, work_id = work_id < sizes.work_count, tl.minimum(work_id, sizes.work_count - 1)
    index = work_id // sizes.units
    count = tl.cdiv((sizes.q_len if QUERIES else sizes.k_len) * PACK_GQA, TILE)
    row = work(table, sizes.q_len, sizes.k_len, count, index, 1, 1, False, 2**30)
    if table is None:
        units, local = sizes.units * sizes.sequences, work_id
    else:
        count = tl.maximum(tl.cdiv((row.q_len if QUERIES else row.k_len) * PACK_GQA, TILE), 1)
        units, local = sizes.units, row.first * sizes.units + work_id % sizes.units
    streamed = tl.minimum(row.k_len if QUERIES else row.q_len, sizes.left + sizes.right + TILE)
    together = tl.minimum(tl.maximum(sizes.together // tl.maximum(streamed, TILE), 1), units)
    # Counted from the end, so that a short last group of units comes first.
    local = count * units - 1 - local
    before, within = local // (count * together) * together, local % (count * together)
    together = tl.minimum(together, units - before)
    position, unit = within // together, units - 1 - before - within % together
    position = position if QUERIES else count - 1 - position
    if table is None:
        sequence, unit = unit // sizes.units, unit % sizes.units
        index = sequence * count + position
    else:
        sequence, index = row.sequence, index - row.first + position
    q_len, k_len = tl.where(exists, row.q_len, 0), tl.where(exists, row.k_len, 0)
    return Work(row.q_start, q_len, row.k_start, k_len, sequence, position * TILE, unit), index


@triton.jit
def diagonal(q_len: tl.tensor, k_len: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Query `i` has its diagonal at key `i` plus this."""
    return tl.where(sizes.top_left != 0, 0, k_len - q_len)


@triton.jit
def _blocks(low: tl.tensor, high: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    low, high = tl.maximum(low, 0), tl.minimum(high, length - 1)
    return low // BLOCK, tl.where(low <= high, high // BLOCK + 1 - low // BLOCK, 0)


@triton.jit
def key_blocks(
    row: tl.tensor,
    rows: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    shift: tl.tensor,
    sizes: Sizes,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The first block of keys that `rows` queries from `row` see, and how many they see."""
    return _blocks(row + shift - sizes.left, tl.minimum(row + rows, q_len) - 1 + shift + sizes.right, k_len, BLOCK)


@triton.jit
def query_blocks(
    key: tl.tensor, q_len: tl.tensor, k_len: tl.tensor, shift: tl.tensor, sizes: Sizes, BLOCK: tl.constexpr
) -> tl.tuple:
    """The blocks of queries whose `key_blocks` hold the tile from `key`."""
    return _blocks(key - shift - sizes.right, tl.minimum(key + TILE, k_len) - 1 - shift + sizes.left, q_len, BLOCK)


@triton.jit
def first_slot(
    table: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Of a sequence, when a token axis of that length is cut into blocks and each sequence starts a new one."""
    return sequence * tl.cdiv(tokens, BLOCK) if table is None else sequence + start // BLOCK


@triton.jit
def sum_slot(
    table: tl.tensor,
    sizes: Sizes,
    sequence: tl.tensor,
    start: tl.tensor,
    k_start: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where tiles add up a block's dq. Only sequences of several tiles have slots of their own."""
    if table is not None:
        sequence = tl.minimum(sequence, k_start // TILE)
    return head * sizes.head_slots + first_slot(table, sizes.q_len, sequence, start, BLOCK) + row // BLOCK


@triton.jit
def first_run(table: tl.tensor, sizes: Sizes, sequence: tl.tensor, start: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Of a sequence's statistics."""
    runs = first_slot(table, sizes.q_len, sizes.sequences, sizes.q_len, RUN)
    return head * runs + first_slot(table, sizes.q_len, sequence, start, RUN)
