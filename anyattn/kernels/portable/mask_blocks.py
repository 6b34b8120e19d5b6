"""The mask scanner: lists, on the device and without a sync, the blocks of the score matrix that are not hidden.

`classify` reads a mask or a fixed bias and gives each block a state, one byte, which is all that a backward needs to
keep. A block mask's grid is such states already. `list_blocks` then applies the band, and lists for each block of
queries its blocks of keys, and the reverse. The portable and the Hopper kernels both walk these lists.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work, work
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
_LARGEST_BLOCK = 128


class Scan(NamedTuple):
    states: Scores  # an element covers one or more whole blocks
    live: Scores | None  # per key head, the keys that some query sees, in rows padded with zeros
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


def classify(call: Call, features: Features, block: int, saved: list[Tensor] | None = None) -> Scan:
    """The states of square blocks of that size. A forward's `saved` spares the reading, if its blocks were alike."""
    features = Features(features.mask, features.grid, features.bias if scans_bias(call) else None)
    given = [x for x in (features.mask, features.grid, features.bias) if x is not None]
    if (grid := features.grid) is not None and len(given) == 1 and grid.ROWS % block == grid.KEYS % block == 0:
        return Scan(grid, None, None)
    batch = len(call.q) if any(x.batch_stride for x in given) else 1
    shape = _shape(call, call.q.shape[2] if any(x.HEADED for x in given) else 1)
    by_row, hides = any(x.ROWS for x in given), features.mask is not None or grid is not None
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
    in one run, all counted as masked; only the mask's own holes make them partial, and no sequences share lists.
    """
    states = scan.states
    shape = _shape(call, call.q.shape[-2] if states.HEADED else 1)
    batch = len(call.q) if ascending or states.batch_stride else 1
    q_blocks, k_blocks = cdiv(shape.q_len, block), cdiv(shape.k_len, block)

    def empty(blocks: int, others: int) -> BlockLists:
        data = call.q.new_empty((batch, shape.planes, blocks, others + 2), dtype=torch.int32)
        return BlockLists(data, data.stride(0) if batch > 1 else 0, data.stride(1) if states.HEADED else 0, others + 2)

    def fill(lists: BlockLists, states: Scores | None, flags: BlockLists | None) -> BlockLists:
        grid = (lists.data.shape[:-1].numel(),)
        plan_of(call.q).launch(
            _list,
            grid,
            lists=lists,
            states=states,
            flags=flags,
            table=None,
            shape=shape,
            BLOCK=block,
            ASCENDING=ascending,
            num_warps=1,
        )
        return lists

    flags = empty(q_blocks, k_blocks) if backward else None
    key_lists = fill(empty(q_blocks, k_blocks), states, flags)
    return key_lists, fill(empty(k_blocks, q_blocks), None, flags) if backward else None


@triton.jit
def list_of(lists: BlockLists, sequence: tl.tensor, head: tl.tensor, block: tl.tensor) -> tl.tensor:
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
    block = Work(zero, shape.q_len, zero, shape.k_len, plane // shape.planes, zero, zero, key, plane % shape.planes)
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
    count = tl.cdiv(shape.k_len if states is None else shape.q_len, BLOCK)
    found = work(table, shape.q_len, shape.k_len, count, tl.program_id(0) // shape.planes, 1, BLOCK, False, 2**30)
    tile = Work(
        found[0], found[1], found[2], found[3], found[4], found[5], found[6], found[7], tl.program_id(0) % shape.planes
    )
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
