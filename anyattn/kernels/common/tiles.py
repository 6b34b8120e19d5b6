"""The work list: every tile belongs to one sequence and is aligned to that sequence's start.

Packed calls have a table, built on the device with no sync and cached on the Packing. Dense calls need none.
"""

import functools
from bisect import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.formulas import formula
from anyattn.kernels.launch import Direct, allocator, cdiv
from anyattn.kernels.plan import plan_of

_COLUMNS = 8
_WIDTH = tl.constexpr(_COLUMNS)
_SHORT_QUERIES = tl.constexpr(256)
_SORTED_SEQUENCES = 2**14  # ordering costs their square, and past this no one sequence holds up the end


class Tiles(NamedTuple):
    """`table` has rows (q_start, q_len, k_start, k_len, sequence, place, count).

    `count` is the number of tiles in the sequence, and `place` this one's among them. Rows of zeros end the table.
    """

    table: Tensor | None
    size: int  # the number of tiles or, with a table, an upper bound on it that leaves at least one row of zeros

    @property
    def most(self) -> int:
        """`size`, less that row."""
        return self.size - (self.table is not None)


class Work(NamedTuple):
    """One tile. Its tokens are at `sequence * batch stride + start * token stride`; a packed batch stride is 0."""

    q_start: tl.tensor
    q_len: tl.tensor
    k_start: tl.tensor
    k_len: tl.tensor
    sequence: tl.tensor
    first: tl.tensor  # the tile's first row, or first key, in its sequence
    head: tl.tensor


def tile_list(call: Call, axis: str, block: int, pack_gqa: int = 1, short: int = 0) -> Tiles:
    """Tiles of `block` rows along `axis`, longest sequence first; a token is `pack_gqa` rows.

    `axis` is "q", "k", or "whole": the keys of each sequence of 1 to `short` keys and few queries. The other two
    leave those sequences out. Tokens past the last offset form a sequence with no keys, and one with no queries.
    """
    packing, keys = call.packing, call.kv_packing
    q_total, k_total = call.q.shape[-3], call.k.shape[-3]
    if keys is None:
        per_sequence = 1 if axis == "whole" else cdiv((q_total if axis == "q" else k_total) * pack_gqa, block)
        return Tiles(None, call.q.shape[0] * per_sequence)

    count, total = keys.count, q_total if axis == "q" else k_total
    if packing is keys and (lengths := keys.sorted_lengths()) is not None:
        size = _exact_size(lengths, axis, block, pack_gqa, short, total)
    elif axis == "whole":
        size = min(count * cdiv(short, block), count + k_total // block)
    elif (packing is None) if axis == "q" else keys.layout in ("cache", "paged"):
        size = count * cdiv(total * pack_gqa, block) + 1
    else:
        size = total * pack_gqa // block + min(count, total // (short + 1) if packing is keys else total) + 1
    plan, shape = plan_of(call.q), (size + 1, _COLUMNS)
    fill, empty = _filler(plan.device, packing is not None, keys.layout)
    plan.variants.append(fill.aligned)
    ordered = int(count <= _SORTED_SEQUENCES)
    numbers = size + 1, count, q_total, k_total, block, pack_gqa, short, ordered, ("q", "k", "whole").index(axis)

    def fetch(packing: Any, keys: Any, numbers: tuple[int, ...]) -> Tensor:
        tables = keys.tables_with(packing)
        if (table := tables.get(numbers)) is None:
            table = tables[numbers] = empty((numbers[0], _COLUMNS), (_COLUMNS, 1), torch.int32)
            offsets, _, starts, _ = keys.parts
            fill((numbers[1] + 17) // 16, (table, packing and packing.parts[0], offsets, starts), *numbers)
        return table

    return Tiles(plan.shared(fetch, shape, torch.int32, numbers), size + 1)


@functools.cache
def _filler(device: torch.device, packed_queries: bool, layout: str) -> tuple[Direct, Callable[..., Tensor]]:
    given = True, packed_queries, True, layout in ("cache", "paged")
    return Direct(_fill_table, device, [torch.int32 if one else None for one in given]), allocator(device)


@formula
def _exact_size(lengths: tuple[int, ...], axis: str, block: int, pack_gqa: int, short: int, total: int) -> int:
    """For self-attention. On many short sequences, a mere bound would start more idle programs than busy ones."""
    if axis == "whole":
        return sum([bisect(lengths, short) - bisect(lengths, before) for before in range(0, short, block)])
    tiles = sum([(length * pack_gqa + block - 1) // block for length in lengths[bisect(lengths, short) :]])
    return tiles + ((total - sum(lengths)) * pack_gqa + block - 1) // block


@triton.jit
def _measure(
    cu_q: tl.tensor,  # None when the queries are dense
    cu_k: tl.tensor,
    starts: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    q_total: tl.tensor,
    k_total: tl.tensor,
    block: tl.tensor,
    pack_gqa: tl.tensor,
    short: tl.tensor,
    axis: tl.tensor,
) -> tl.tuple:
    """Sequence `count` is the queries past the last offset, and `count + 1` the keys."""
    real, at = index < count, tl.minimum(index, count)
    if cu_q is None:
        q_start, q_len = index * 0, tl.where(real, q_total, 0)
    else:
        q_start = tl.load(cu_q + at)
        q_len = tl.where(index > count, 0, tl.load(cu_q + at + 1, real, q_total) - q_start)
    k_start = tl.load(cu_k + at)
    k_len = tl.where(real | (index == count + 1), tl.load(cu_k + at + 1, real, k_total) - k_start, 0)
    if starts is not None:
        k_start, k_len = tl.load(starts + at, real, 0), tl.where(real, k_len, 0)
    is_short = (k_len > 0) & (k_len <= short) & (q_len > 0) & (q_len <= tl.maximum(short, _SHORT_QUERIES))
    tiles = tl.where(is_short == (axis == 2), tl.cdiv(tl.where(axis == 0, q_len, k_len) * pack_gqa, block), 0)
    return q_start, q_len, k_start, k_len, tiles


@triton.jit
def _fill_table(
    table: tl.tensor,
    cu_q: tl.tensor,
    cu_k: tl.tensor,
    starts: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    q_total: tl.tensor,
    k_total: tl.tensor,
    block: tl.tensor,
    pack_gqa: tl.tensor,
    short: tl.tensor,
    ordered: tl.tensor,
    axis: tl.tensor,
) -> None:
    """Each program adds up the tiles that come before its 16 sequences, which needs no sort and no second launch."""
    own = tl.program_id(0) * 16
    index = own + tl.arange(0, 16)
    q_start, q_len, k_start, k_len, tiles = _measure(
        cu_q, cu_k, starts, index, count, q_total, k_total, block, pack_gqa, short, axis
    )
    before, listed = tl.zeros([16, 256], tl.int32), tl.zeros([256], tl.int32)
    for first in range(0, tl.where(ordered != 0, count + 2, own + 16), 256):
        other = first + tl.arange(0, 256)
        _, _, _, other_len, other_tiles = _measure(
            cu_q, cu_k, starts, other, count, q_total, k_total, block, pack_gqa, short, axis
        )
        longer = (other_len[None, :] - k_len[:, None]) * ordered
        before += tl.where((longer > 0) | (longer == 0) & (other[None, :] < index[:, None]), other_tiles[None, :], 0)
        listed += other_tiles
    if own + 16 >= count + 2:  # the last program has seen every sequence
        for first in range(tl.sum(listed, 0), size, 128):
            unused, column = first + tl.arange(0, 128)[:, None], tl.arange(0, _WIDTH)[None, :]
            tl.store(table + unused.to(tl.int64) * _WIDTH + column, 0, unused < size)
    start = tl.sum(before, 1)
    sequence = tl.minimum(index, tl.maximum(count - 1, 0))
    for first in range(0, tl.max(tiles, 0), 32):
        place = first + tl.arange(0, 32)[None, :]
        row, exists = table + (start[:, None] + place).to(tl.int64) * _WIDTH, place < tiles[:, None]
        tl.store(row, q_start[:, None], exists)
        tl.store(row + 1, q_len[:, None], exists)
        tl.store(row + 2, k_start[:, None], exists)
        tl.store(row + 3, k_len[:, None], exists)
        tl.store(row + 4, sequence[:, None], exists)
        tl.store(row + 5, place, exists)
        tl.store(row + 6, tiles[:, None], exists)


@triton.jit
def work(
    table: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    count: tl.tensor,
    work_id: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    REVERSE: tl.constexpr,
    HEADS_FIRST: tl.constexpr,
) -> Work:
    """The tile of a work id in `[0, size * HEADS)`; past the last tile, both lengths are 0.

    `q_len`, `k_len` and `count` (tiles per sequence) describe a dense call, whose `table` is None. Ids run through
    a sequence head by head, so that neighbours share in L2 the tokens that they walk. If those are at most
    `HEADS_FIRST`, all heads' fit, and ids run tile by tile, which reads whole rows of memory.
    Query tiles take `REVERSE`, which puts the causally heavy ones first.
    """
    tile, head = work_id // HEADS, work_id % HEADS
    if table is None:
        sequence, place = tile // count, tile % count
        q_start, k_start = tile * 0, tile * 0
    else:
        row = table + tile.to(tl.int64) * _WIDTH
        q_start, q_len, k_start, k_len = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        sequence, place, count = tl.load(row + 4), tl.load(row + 5), tl.maximum(tl.load(row + 6), 1)
    if (k_len if REVERSE else q_len) > HEADS_FIRST:
        local = place * HEADS + head
        place, head = local % count, local // count
    first = (count - 1 - place if REVERSE else place) * BLOCK
    return Work(q_start, q_len, k_start, k_len, sequence, first, head)


@triton.jit
def part_of(count: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """The first of `count` steps that are in one of several parts, and the end of those."""
    size, longer = count // parts, count % parts
    return part * size + tl.minimum(part, longer), (part + 1) * size + tl.minimum(part + 1, longer)
