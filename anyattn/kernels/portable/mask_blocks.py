"""The mask scanner: lists, on the device and without a sync, the blocks of the score matrix that are not hidden.

`classify` reads a mask or a fixed bias and gives each block a state, one byte, which is all that a backward needs to
keep. A block mask's grid is such states already, and ranges give them without reading each pair.
`list_blocks` then applies the band, and lists for each block of queries its blocks of keys, and the reverse.
The portable and the Hopper kernels both walk these lists.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work, tile_list, work
from anyattn.kernels.formulas import formula
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, scores
from anyattn.kernels.portable.arguments import BlockLists, Features, Scores, band
from anyattn.kernels.portable.scores import INFINITY, Pairs

# A SOFT block has only biases such as `finfo.min`. They count only in a row that has nothing better, so the block is
# empty if another, FULL or COVERING, gives each of its queries an ordinary key. A LOWER block is partial, and the
# first half of its queries see none of the second half of its keys.
EMPTY, FULL, PARTIAL, LOWER, COVERING, SOFT = (tl.constexpr(state) for state in range(6))
_SOFT_BIAS, _ORDINARY_BIAS = tl.constexpr(-1e30), tl.constexpr(-1e20)

# An entry of an ascending list is the block's index, its rank among its queries' blocks from bit `RANK`, and flags.
RANK, INDEX = tl.constexpr(14), tl.constexpr(2**14 - 1)
IS_LAST, IS_PARTIAL, IS_LOWER = tl.constexpr(2**28), tl.constexpr(2**29), tl.constexpr(2**30)
_IS_SOFT, _COVERS = tl.constexpr(1), tl.constexpr(2)  # only while a list is made
_RUN = tl.constexpr(128)  # blocks that a program lists at a time
_RANGE_RUN = tl.constexpr(32)
_LARGEST_BLOCK = 128


class Scan(NamedTuple):
    states: Scores  # an element covers one or more whole blocks
    live: Scores | None  # per key head, the keys that some query sees, in rows padded to whole blocks
    saved: list[Tensor] | None  # for `Attended.saved`, from which `classify` makes the rest again


class _Shape(NamedTuple):
    q_len: Any
    k_len: Any
    left: Any
    right: Any
    top_left: Any
    planes: Any  # 1, or the number of heads
    group: Any


def scans_bias(call: Call) -> bool:
    """A fixed bias may be a mask. A learned one is not worth looking at."""
    return call.bias is not None and not call.bias_grad


def _shape(call: Call, planes: int) -> _Shape:
    (q_len, heads), (k_len, kv_heads) = call.q.shape[-3:-1], call.k.shape[-3:-1]
    return _Shape(q_len, k_len, *band(call), int(call.top_left), planes, heads // kv_heads)


def block_counts(call: Call, axis: int, block: int) -> tuple[int, int]:
    """Along the queries (0) or the keys (1): the blocks that `list_of` can name in a batch row, and in a sequence."""
    total, packing = call[axis].shape[-3], (call.packing, call.kv_packing)[axis]  # type: ignore[union-attr]
    if packing is None:
        return cdiv(total, block), cdiv(total, block)
    lengths = packing.sorted_lengths() if call.packing is call.kv_packing else None
    return total // block + packing.count + 1, cdiv(formula(max)(lengths) if lengths else total, block)


def _classify_by_ranges(call: Call, features: Features, block: int) -> Scan:
    """It reads nothing quadratic, so a backward does it again and nothing is saved."""
    assert features.ranges is not None
    batch, tiles = features.ranges.data.shape[0], tile_list(call, "k", block)
    (rows, _), (_, keys) = block_counts(call, 0, block), block_counts(call, 1, block)
    states = call.q.new_empty((batch, 1, rows, keys), dtype=torch.int8)
    strides = keys if call.packing is not None else rows * keys if batch > 1 else 0, 0, keys, 1
    live = None
    if call.positions is None:  # in a tree, every key sees itself
        live = arguments.scores(states.new_empty((batch, 1, 1, call.k.shape[-3] + _LARGEST_BLOCK)))
    scan = Scan(Scores(states, *strides, block, block, False, False, 1), live, None)
    plan_of(call.q).launch(
        _classify_ranges,
        (batch * keys if tiles.table is None else tiles.most,),
        states=scan.states,
        features=features._replace(live=live),
        table=tiles.table,
        shape=_shape(call, 1),
        BLOCK=block,
    )
    return scan


def classify(call: Call, features: Features, block: int, saved: list[Tensor] | None = None) -> Scan:
    """The states of square blocks of that size. A forward's `saved` spares the reading, if its blocks were alike."""
    grid, ranges, bias = features.grid, features.ranges, features.bias if scans_bias(call) else None
    features = Features(features.mask, grid, bias, ranges=ranges, positions=features.positions)
    given = [x for x in (features.mask, grid, bias) if x is not None]
    if not given:
        return _classify_by_ranges(call, features, block)
    if grid is not None and len(given) == 1 and ranges is None and grid.ROWS % block == grid.KEYS % block == 0:
        return Scan(grid, None, None)
    batch = call.q.shape[0] if any(x.batch_stride for x in (*given, ranges) if x is not None) else 1
    shape = _shape(call, call.q.shape[2] if any(x.HEADED for x in given) else 1)
    by_row = ranges is not None or any(x.ROWS for x in given)
    hides = any(x is not None for x in (features.mask, grid, ranges))
    blocks = batch, shape.planes, cdiv(shape.q_len, block) if by_row else 1, cdiv(shape.k_len, block)
    known = saved is not None and saved[0].shape == blocks
    if saved is None or not known:
        saved = [call.q.new_empty(blocks, dtype=torch.int8)]
        if hides:
            keys = cdiv(shape.k_len, _LARGEST_BLOCK) * _LARGEST_BLOCK
            saved.append(saved[0].new_zeros((batch, max(1, shape.planes // shape.group), 1, keys)))
    states, live = arguments.block_scores(saved[0], block, block), arguments.scores(saved[1]) if hides else None
    if not known:
        plan_of(call.q).launch(
            _classify,
            (saved[0].numel(),),
            states=saved[0],
            features=features._replace(live=live),
            shape=shape,
            BLOCK=block,
            BY_ROW=by_row,
            BY_KEY=any(x.KEYS for x in given),
            WORDS=len(given) == 1 and features.mask is not None and by_row and features.mask.ALIGN == 16,
            num_warps=block * block // 2048 if by_row else 1,
        )
    return Scan(states, live, saved)


def list_blocks(
    call: Call, scan: Scan, block: int, backward: bool, ascending: bool = False
) -> tuple[BlockLists, BlockLists | None]:
    """Each query block's key blocks and, for a `backward`, each key block's query blocks.

    A list has the blocks that need no mask and then the rest, as plain indices. An `ascending` one has flagged entries
    in one run, all counted as masked; only the mask's own holes make them partial.
    """
    states = scan.states
    shape = _shape(call, call.q.shape[-2] if states.HEADED else 1)
    is_packed = call.packing is not None
    batch = call.q.shape[0] if states.batch_stride and not is_packed else 1

    def empty(axis: int) -> BlockLists:
        rows, width = block_counts(call, axis, block)[0], 2 + block_counts(call, 1 - axis, block)[1]
        data = call.q.new_empty((batch, shape.planes, rows, width), dtype=torch.int32)
        batch_stride = width if is_packed else data.stride(0) if batch > 1 else 0
        return BlockLists(data, batch_stride, data.stride(1) if states.HEADED else 0, width)

    def fill(axis: int, flags: BlockLists | None) -> BlockLists:
        lists, tiles = empty(axis), tile_list(call, "qk"[axis], block)
        plan_of(call.q).launch(
            _list,
            (tiles.most if is_packed else lists.data.shape[:-1].numel(),),
            lists=lists,
            states=None if axis else states,
            flags=flags,
            table=tiles.table,
            shape=shape,
            BLOCK=block,
            ASCENDING=ascending,
            num_warps=1,
        )
        return lists

    flags = empty(0) if backward else None
    return fill(0, flags), fill(1, flags) if backward else None


@triton.jit
def list_of(lists: BlockLists, sequence: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Packed blocks count along the token axis, and each sequence moves them on by one, so that none are shared."""
    plane = lists.data + sequence.to(tl.int64) * lists.batch_stride + head.to(tl.int64) * lists.head_stride
    return plane + block.to(tl.int64) * lists.block_stride


@triton.jit
def _narrowed(shape: _Shape) -> _Shape:
    q_len, k_len, left, right, top_left, planes, group = shape
    return _Shape(
        q_len.to(tl.int32),
        k_len.to(tl.int32),
        left.to(tl.int32),
        right.to(tl.int32),
        top_left.to(tl.int32),
        planes.to(tl.int32),
        group.to(tl.int32),
    )


@triton.jit
def _against_band(
    shape: _Shape, q_len: tl.tensor, k_len: tl.tensor, row: tl.tensor, key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Whether the band has some, and all, of the pairs of the block from `row` and `key`."""
    shift = tl.where(shape.top_left != 0, 0, k_len - q_len)
    least = key - (tl.minimum(row + BLOCK, q_len) - 1 + shift)  # of a key's position less its query's diagonal
    most = tl.minimum(key + BLOCK, k_len) - 1 - (row + shift)
    return (least <= shape.right) & (most >= -shape.left), (most <= shape.right) & (least >= -shape.left)


@triton.jit
def strip_of(block: Work, row: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> Pairs:
    """So many queries from `row`, with the block of keys from `block.first`."""
    rows, keys = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    return Pairs(
        block.sequence,
        block.head,
        block.q_start,
        block.q_len,
        row,
        rows,
        block.k_start,
        block.k_len,
        block.first,
        keys,
        row * 0,
    )


@triton.jit
def _glance(mask: Scores, block: Work, row: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Whether a whole block of an aligned mask is empty, full or neither, read four elements at a time."""
    corner = block.sequence.to(tl.int64) * mask.batch_stride + block.head.to(tl.int64) * mask.head_stride + block.first
    lines = (corner + (row + tl.arange(0, BLOCK)[:, None]).to(tl.int64) * mask.row_stride) // 16 * 4
    words = tl.load(mask.data.to(tl.pointer_type(tl.int32)) + lines + tl.arange(0, BLOCK // 4)[None, :])
    uniform = tl.sum(tl.where(words == 0, 1, tl.where(words == 0x01010101, -1, 0)))
    return tl.where(uniform == BLOCK * BLOCK // 4, EMPTY, tl.where(-uniform == BLOCK * BLOCK // 4, FULL, PARTIAL))


@triton.jit
def _read(features: Features, block: Work, row: tl.tensor, BLOCK: tl.constexpr, BY_ROW: tl.constexpr) -> tl.tuple:
    """A block's state, and the keys that it shows. It is read in strips, so that several programs fit an SM."""
    STRIP: tl.constexpr = 32 if BY_ROW else 1
    height, width = tl.minimum(block.q_len - row, BLOCK if BY_ROW else 1), tl.minimum(block.k_len - block.first, BLOCK)
    seen, seen_above = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    plain = tl.zeros([STRIP], tl.int32)  # visible pairs that have no bias
    best, worst = tl.full([STRIP], -INFINITY, tl.float32), tl.zeros([STRIP], tl.float32)  # of the rows' largest biases
    for first in range(0, height, STRIP):
        at, exists = strip_of(block, row + first, STRIP, BLOCK), tl.arange(0, STRIP) < height - first
        visible = scores.apply_masks(exists[:, None] & (at.keys < width), at, features)
        seen |= tl.max(visible.to(tl.int32), 0)
        seen_above = tl.where(first < BLOCK // 2, seen, seen_above)
        if features.bias is not None:
            bias = scores.element(features.bias, at).to(tl.float32)
            largest = tl.max(tl.where(visible, tl.where(bias == bias, bias, 1.0), -INFINITY), 1)
            best, worst = tl.maximum(best, largest), tl.minimum(worst, tl.where(exists, largest, 0.0))
            visible &= bias == 0
        plain += tl.sum(visible.to(tl.int32), 1)
    if features.bias is None:
        corner = tl.max(tl.where(tl.arange(0, BLOCK) >= BLOCK // 2, seen_above, 0), 0)
        state = tl.where(tl.max(seen, 0) == 0, EMPTY, tl.where(corner == 0, LOWER, PARTIAL))
    else:
        state = tl.where(tl.min(worst, 0) > _ORDINARY_BIAS, COVERING, PARTIAL)
        state = tl.where(tl.max(best, 0) > _SOFT_BIAS, state, tl.where(tl.max(best, 0) == -INFINITY, EMPTY, SOFT))
    return tl.where(tl.sum(plain, 0) == height * width, FULL, state), seen


@triton.jit
def _classify(
    states: tl.tensor,
    features: Features,
    shape: _Shape,
    BLOCK: tl.constexpr,
    BY_ROW: tl.constexpr,
    BY_KEY: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program for each block; without `BY_ROW`, one row stands for all. It also marks the live keys."""
    shape, index = _narrowed(shape), tl.program_id(0)
    q_blocks, k_blocks, zero = tl.cdiv(shape.q_len, BLOCK) if BY_ROW else 1, tl.cdiv(shape.k_len, BLOCK), index * 0
    plane, row, key = index // k_blocks // q_blocks, index // k_blocks % q_blocks * BLOCK, index % k_blocks * BLOCK
    block = Work(zero, shape.q_len, zero, shape.k_len, plane // shape.planes, key, plane % shape.planes)
    state = zero + PARTIAL
    if BY_ROW and BY_KEY:
        state = tl.where(_against_band(shape, shape.q_len, shape.k_len, row, key, BLOCK)[0], state, EMPTY)
    if WORDS:  # noqa: SIM102 (the first test is made when compiling)
        if (state == PARTIAL) & (row + BLOCK <= shape.q_len) & (key + BLOCK <= shape.k_len):
            state = _glance(features.mask, block, row, BLOCK)
    seen = tl.zeros([BLOCK], tl.int32) + (state == FULL).to(tl.int32)
    if state == PARTIAL:
        state, seen = _read(features, block, row, BLOCK, BY_ROW)
    tl.store(states + index, state)
    if features.live is not None:
        live = features.live
        line = live.data + block.sequence * live.batch_stride + block.head // shape.group * live.head_stride
        tl.store(line + key + tl.arange(0, BLOCK), 1, seen != 0)


@triton.jit
def _tile(table: tl.tensor, shape: _Shape, length: tl.tensor, BLOCK: tl.constexpr) -> Work:
    """This program's block, along an axis of that length, and its plane."""
    index, plane = tl.program_id(0) // shape.planes, tl.program_id(0) % shape.planes
    found = work(table, shape.q_len, shape.k_len, tl.cdiv(length, BLOCK), index, 1, BLOCK, False, 2**30)
    return Work(found.q_start, found.q_len, found.k_start, found.k_len, found.sequence, found.first, plane)


@triton.jit
def _classify_ranges(states: Scores, features: Features, table: tl.tensor, shape: _Shape, BLOCK: tl.constexpr) -> None:
    """A program for each block of keys, which holds each key's ranges against whole blocks of queries."""
    shape = _narrowed(shape)
    tile = _tile(table, shape, shape.k_len, BLOCK)
    if (tile.q_len == 0) | (tile.k_len == 0):
        return
    at, end = strip_of(tile, tile.q_start * 0, 1, BLOCK), tile.q_start + tile.q_len
    exists, is_live = at.keys < tile.k_len - tile.first, at.keys < 0
    column = states.data + tile.sequence * states.batch_stride + tile.first // BLOCK
    for first in range(0, tl.cdiv(tile.q_len, BLOCK), _RANGE_RUN):
        block = first + tl.arange(0, _RANGE_RUN)
        low = tile.q_start + block[:, None] * BLOCK
        high = tl.minimum(low + BLOCK, end)
        some = tl.zeros([_RANGE_RUN, BLOCK], tl.int32) != 0
        every, above = some, some
        for n in tl.static_range(features.ranges.COUNT):  # type: ignore[union-attr]
            start, stop = scores.bounds(scores.load_range(features.ranges, at, n))
            met = tl.maximum(start, low) < tl.minimum(stop, high)
            some, every = some | met, every | ((start <= low) & (stop >= high))
            above |= met & (start < low + BLOCK // 2) & (at.keys >= BLOCK // 2)
        if features.positions is not None:
            window, query = tl.cast(features.positions.window, tl.int32), low + at.keys
            last = tl.load(features.positions.data + tile.k_start + tile.first + at.keys, exists, 0) + window
            positions = tl.load(features.positions.data + tl.minimum(query, end - 1))
            some &= tl.min(positions, 1)[:, None] <= last
            every &= tl.max(positions, 1)[:, None] <= last
        is_live |= tl.max(some.to(tl.int32), 0)[None, :] != 0
        shown = tl.max(some.to(tl.int32) + (some & above).to(tl.int32), 1)
        state = tl.where(shown == 0, EMPTY, tl.where(shown == 1, LOWER, PARTIAL))
        state = tl.where(tl.min((every | ~exists).to(tl.int32), 1) != 0, FULL, state)
        tl.store(column + (tile.q_start // BLOCK + block) * states.row_stride, state, block * BLOCK < tile.q_len)
    if features.live is not None:
        live = features.live.data + tile.sequence * features.live.batch_stride + tile.k_start + tile.first
        tl.store(live + at.keys, is_live, exists)


@triton.jit
def _flags(
    states: Scores,
    flags: BlockLists,
    shape: _Shape,
    tile: Work,
    other: tl.tensor,
    BLOCK: tl.constexpr,
    ASCENDING: tl.constexpr,
) -> tl.tensor:
    """For the tile's block with each `other`, -1 if it is hidden. Without `states`, the others are query blocks."""
    if states is None:
        row = list_of(flags, tile.sequence, tile.head, tile.q_start // BLOCK + other)
        found = tl.load(row + tile.first // BLOCK, other * BLOCK < tile.q_len, -1)
    else:
        key = other * BLOCK
        some, every = _against_band(shape, tile.q_len, tile.k_len, tile.first, key, BLOCK)
        at = states.data + tile.sequence * states.batch_stride + tile.head * states.head_stride
        at += (tile.q_start // BLOCK + tile.first // states.ROWS) * states.row_stride
        at += key // states.KEYS * states.key_stride
        state = tl.load(at, some & (key < tile.k_len), 0).to(tl.int32)
        whole = state == FULL
        if not ASCENDING:
            whole &= every & (key + BLOCK <= tile.k_len)
        found = tl.where(whole, 0, IS_PARTIAL) + tl.where(state == LOWER, IS_LOWER, 0)
        found += tl.where(
            state == SOFT, _IS_SOFT, tl.where(every & ((state == FULL) | (state == COVERING)), _COVERS, 0)
        )
        found = tl.where(state == EMPTY, -1, found)
    return found


@triton.jit
def _list(
    lists: BlockLists,
    states: Scores,
    flags: BlockLists,
    table: tl.tensor,
    shape: _Shape,
    BLOCK: tl.constexpr,
    ASCENDING: tl.constexpr,
) -> None:
    """A program for each list. The pass by query reads `states`, and leaves `flags` for the pass by key."""
    shape, run = _narrowed(shape), tl.arange(0, _RUN)
    tile = _tile(table, shape, shape.k_len if states is None else shape.q_len, BLOCK)
    if (tile.q_len == 0) | (tile.k_len == 0):  # spare tokens, or no tile at all
        return
    others = tl.cdiv(tile.q_len if states is None else tile.k_len, BLOCK)
    own = ((tile.k_start if states is None else tile.q_start) + tile.first) // BLOCK
    full, total, soft, covered = others * 0, others * 0, others * 0, others * 0
    for first in range(0, others, _RUN):
        entry = _flags(states, flags, shape, tile, first + run, BLOCK, ASCENDING)
        total += tl.sum((entry >= 0).to(tl.int32), 0)
        entry = tl.where(entry >= 0, entry, IS_PARTIAL)
        soft, covered = soft + tl.sum(entry & _IS_SOFT, 0), covered | tl.max(entry & _COVERS, 0)
        if not ASCENDING:
            full += tl.sum((entry & IS_PARTIAL == 0).to(tl.int32), 0)
    total -= tl.where(covered != 0, soft, 0)
    row = list_of(lists, tile.sequence, tile.head, own)
    tl.store(row, full)
    tl.store(row + 1, total - full)
    next_full, next_masked = others * 0, full
    for first in range(0, others, _RUN):
        other = first + run
        entry = _flags(states, flags, shape, tile, other, BLOCK, ASCENDING)
        shown = (entry >= 0) & ((covered == 0) | (entry & _IS_SOFT == 0))
        leads = shown & (entry & IS_PARTIAL == 0) & (full > 0)
        leading, following = leads.to(tl.int32), (shown & ~leads).to(tl.int32)
        place = tl.where(leads, next_full + tl.cumsum(leading, 0), next_masked + tl.cumsum(following, 0)) - 1
        next_full, next_masked = next_full + tl.sum(leading, 0), next_masked + tl.sum(following, 0)
        if states is not None:
            entry &= IS_PARTIAL + IS_LOWER
            if ASCENDING:
                entry += (place << RANK) + tl.where(place == total - 1, IS_LAST, 0)
            if flags is not None:
                tl.store(
                    list_of(flags, tile.sequence, tile.head, own) + other, tl.where(shown, entry, -1), other < others
                )
        tl.store(row + 2 + place, other + entry if ASCENDING else other, shown)
