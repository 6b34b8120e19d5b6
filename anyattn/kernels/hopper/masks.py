"""What the Hopper kernels need of a mask beside the scanner's lists: the partial blocks' pairs, and the spoiled keys.

A mask's partial blocks are packed into bits, and ranges are copied to whole blocks of keys. A fixed bias is scanned
like a mask: blocks in which it is 0 are full, and the partial ones are copied. Each pass makes these for itself and
lets them go, since even the bits are an eighth of the mask's size.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work, tile_list
from anyattn.kernels.hopper import mask_storage, primitives, wgmma
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, MaskBlocks, Sizes
from anyattn.kernels.hopper.mask_storage import WORD, key_slot
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, mask_blocks, scores
from anyattn.kernels.portable.arguments import BlockLists, Features, Scores, rows
from anyattn.kernels.portable.mask_blocks import INDEX as INDEX
from anyattn.kernels.portable.mask_blocks import IS_LAST as IS_LAST
from anyattn.kernels.portable.mask_blocks import IS_LOWER as IS_LOWER
from anyattn.kernels.portable.mask_blocks import IS_PARTIAL as IS_PARTIAL
from anyattn.kernels.portable.mask_blocks import RANK as RANK


class Scanned(NamedTuple):
    blocks: MaskBlocks | None = None
    key_lists: BlockLists | None = None
    saved: list[Tensor] | None = None  # it spares a backward most of the work
    live: Scores | None = None


def is_masked(call: Call) -> bool:
    return any(x is not None for x in (call.mask, call.block_mask, call.ranges, call.bias))


def finds_spoiled(call: Call) -> bool:
    """Whether a producer clears the keys that no query sees, if their values would spread. A tree has none."""
    hides = call.mask is not None or (call.ranges is not None and not call.is_tree)
    return hides and max(call.q.shape[-1], call.v.shape[-1]) <= TILE.value


def bias_rows(bias: Tensor) -> int:
    return TILE.value if arguments.scores(bias).ROWS else 1


def can_scan(call: Call) -> bool:
    """Only one of: a mask for all heads, a block mask whose blocks are whole tiles, ranges, or a fixed bias."""
    if sum(x is not None for x in (call.mask, call.block_mask, call.ranges, call.bias)) > 1:
        return False
    if call.bias is not None:
        changes_logits = call.softcap is not None or call.alibi_slopes is not None
        return (
            not (call.bias_grad or changes_logits)
            and call.bias.element_size() <= 4
            and arguments.has_whole_rows(call.bias)
        )
    if call.block_mask is not None:
        return not any(side % TILE.value for side in call.block_mask.block_size)
    if call.ranges is not None:
        return call.positions is None or call.alibi_slopes is None  # which would follow the positions
    return call.mask is None or not arguments.scores(call.mask).HEADED


def scan(call: Call, features: Features, sizes: Sizes, backward: bool, saved: list[Tensor] | None = None) -> Scanned:
    if not is_masked(call):
        return Scanned()
    tile = TILE.value
    found = mask_blocks.classify(call, features, tile, saved)
    key_lists, query_lists = mask_blocks.list_blocks(call, found, tile, backward, ascending=True)
    slots = mask_blocks.block_counts(call, 1, tile)[0]
    batch, slot_stride = (call.q.shape[0], slots) if call.packing is None else (1, 1)
    bits, strides, packed, spoiled = key_lists.data, [0] * 4, 0, None
    if (read := features.mask or features.bias) is not None:
        stored = *found.states.data.shape[:3], slots if read.KEYS else 1
        if call.bias is None:
            bits = call.q.new_empty((*stored, tile, tile // WORD.value), dtype=torch.int32)
        else:
            bits = call.bias.new_empty((*stored, bias_rows(call.bias), tile))
        packed = math.prod(stored)
        steps = math.prod(stored[1:]), stored[2] * stored[3], stored[3], 1
        used = stored[0] > 1, read.HEADED, read.ROWS, read.KEYS
        strides = [step if is_used else 0 for step, is_used in zip(steps, used)]
    elif features.ranges is not None:
        planes = features.ranges.COUNT + (features.positions is not None)
        bits = call.q.new_empty((batch * slots, planes, tile), dtype=torch.int64)
    if finds_spoiled(call):
        spoiled = call.q.new_empty((batch * slots, sizes.kv_heads, tile), dtype=torch.int8)
    if call.block_mask is None:
        tiles, heads = tile_list(call, "k", tile), 1 if spoiled is None else sizes.kv_heads
        plan_of(call.q).launch(
            mask_storage.prepare,
            (packed + tiles.most * heads,),
            bits=bits,
            spoiled=spoiled,
            k=rows(call.k),
            v=rows(call.v),
            features=Features(
                features.mask, bias=features.bias, live=found.live, ranges=features.ranges, positions=features.positions
            ),
            states=found.states,
            table=tiles.table,
            sizes=sizes,
            packed=packed,
            heads=heads,
            slot_stride=slot_stride,
            BY_KEY=backward,
        )
    lists = query_lists or key_lists
    positions = lists.data if features.positions is None else features.positions.data
    blocks = MaskBlocks._make(
        (*lists, bits, *strides, lists.data if spoiled is None else spoiled, slot_stride, positions, sizes.k_len - 1)
    )
    return Scanned(blocks, key_lists, found.saved, found.live)


def without_hidden_keys(call: Call, scanned: Scanned) -> Call:
    """Above head size 128 no warp has room to clear spoiled keys, so the kernels get copies without any hidden ones."""
    if scanned.live is None or finds_spoiled(call):
        return call
    copies, length = [x.new_empty(x.shape) for x in call[1:3]], call.k.shape[-3]
    for x, copy in zip(call[1:3], copies):
        programs = x.shape[:-3].numel() * cdiv(length, WORD.value) * x.shape[-2]
        plan_of(x).launch(
            mask_storage.copy_live,
            (programs,),
            x=rows(x),
            copy=rows(copy),
            live=scanned.live,
            length=length,
            heads=x.shape[-2],
        )
    return call._replace(k=copies[0], v=copies[1])


@triton.jit
def list_of(lists: BlockLists, tile: Work, head: tl.tensor, start: tl.tensor, token: tl.tensor) -> tl.tuple:
    """For the block with that token of a sequence from `start`: its number of entries, and the place before them."""
    entries = mask_blocks.list_of(lists, tile.sequence, head, start // TILE + token // TILE) + 1
    return tl.load(entries, (tile.q_len > 0) & (tile.k_len > 0), 0), entries


@triton.jit
def steps_of(count: tl.tensor, entries: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """How many blocks of `BLOCK` tokens a list covers, less any that start past `length`."""
    steps = count
    if BLOCK < TILE:
        last = tl.load(entries + count, count > 0, 0) & INDEX
        steps = tl.maximum(count - 1, 0) * (TILE // BLOCK) + tl.cdiv(tl.minimum(length - last * TILE, TILE), BLOCK)
        steps = tl.where(count > 0, steps, 0)
    return steps


@triton.jit
def step_at(entries: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A step's entry and its first token. One below 0 counts as partial."""
    place = tl.maximum(step, 0)
    entry = tl.load(entries + 1 + place // (TILE // BLOCK), step >= 0, IS_PARTIAL)
    return entry, (entry & INDEX) * TILE + place % (TILE // BLOCK) * BLOCK


@triton.jit
def range_run(blocks: MaskBlocks, tile: Work, key: tl.tensor) -> tl.tensor:
    """Which run of `ROWS` keys in `MaskBlocks.bits` starts at that key."""
    return key_slot(blocks.slot_stride, tile, key) * (TILE // ROWS) + key % TILE // ROWS


@triton.jit
def word_of(
    blocks: MaskBlocks, tile: Work, row: tl.tensor, key: tl.tensor, spec: Config, BY_KEY: tl.constexpr
) -> tl.tensor:
    """Where `MaskBlocks.bits` has the pair of a query and a key, in runs of 32 pairs."""
    stored = tile.sequence * blocks.bits_batch.to(tl.int32) + row // TILE * blocks.bits_row.to(tl.int32)
    stored += tile.head * blocks.bits_head.to(tl.int32) + key // TILE * blocks.bits_key.to(tl.int32)
    if spec.BIAS_ROWS == 1:
        line, bit = stored, key
    else:
        line, bit = stored * TILE + (key if BY_KEY else row) % TILE, row if BY_KEY else key
    return line * (TILE // WORD) + bit % TILE // WORD


@triton.jit
def load_bias(blocks: MaskBlocks, word: tl.tensor, rows: tl.tensor, keys: tl.tensor, spec: Config) -> tl.tensor:
    """The pairs that lie so many queries and keys past a `word_of`. One of the two is a column, and the other a row."""
    first = blocks.bits + word.to(tl.int64) * WORD
    if spec.BIAS_ROWS == 1:
        values = tl.load(first + keys)
    elif keys.shape[0] == 1:
        values = tl.load(first + rows * TILE + keys)
    else:
        values = tl.load(first + keys * TILE + rows)
    return values.to(tl.float32)


@triton.jit
def spoiled_line(blocks: MaskBlocks, sizes: Sizes, tile: Work, key: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    return key_slot(blocks.slot_stride, tile, key) * sizes.kv_heads + kv_head


@triton.jit
def _ranges_of(blocks: MaskBlocks, run: tl.tensor, spec: Config) -> tl.tensor:
    slot, first = run // (TILE // ROWS), run % (TILE // ROWS) * ROWS
    return blocks.bits + slot.to(tl.int64) * ((spec.RANGES + spec.POSITIONS) * TILE) + first


@gluon.jit
def prefetch_ranges(blocks: MaskBlocks, run: gl.tensor, spec: Config, KEYS: gl.constexpr) -> None:
    """A warpgroup has registers for only a few of a block's ranges at a time, and would wait for L2 for each few."""
    if run >= 0:
        row = wgmma.row_index(KEYS)
        primitives.prefetch(_ranges_of(blocks, run, spec) + row * 4 % KEYS + row * 4 // KEYS % spec.RANGES * TILE)


@triton.jit
def in_ranges(blocks: MaskBlocks, run: tl.tensor, keys: tl.tensor, queries: tl.tensor, spec: Config) -> tl.tensor:
    """Whether each of `queries`, along the token axis, sees each of `keys`, from a `range_run`. They broadcast."""
    ranges = _ranges_of(blocks, run, spec) + keys
    start, length = scores.bounds(tl.load(ranges))
    visible = (queries - start).to(tl.uint32) < length.to(tl.uint32)
    if spec.RANGES > 1:
        start, length = scores.bounds(tl.load(ranges + TILE))
        visible |= (queries - start).to(tl.uint32) < length.to(tl.uint32)
    if spec.POSITIONS:
        position = tl.load(blocks.positions + tl.minimum(queries, blocks.last_token.to(tl.int32)))
        visible &= position <= tl.load(ranges + spec.RANGES * TILE).to(tl.int32)
    return visible
