"""The kernels that fill in a `MaskBlocks`: partial blocks, ranges, and which keys are spoiled."""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work, work
from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, Sizes
from anyattn.kernels.portable import mask_blocks, memory, scores
from anyattn.kernels.portable.arguments import Features, Rows, Scores

_HARMLESS = tl.constexpr(1024.0)  # below this, a hidden value cannot overflow before its zero weight meets it
WORD = tl.constexpr(32)


@triton.jit
def key_slot(slot_stride: tl.tensor, tile: Work, key: tl.tensor) -> tl.tensor:
    return tile.sequence * slot_stride.to(tl.int32) + tile.k_start // TILE + key // TILE


@triton.jit
def _pack(bits: tl.tensor, mask: Scores, block: Work, row: tl.tensor, index: tl.tensor, BY_KEY: tl.constexpr) -> None:
    """A block's bits: four words for each query, or for each key."""
    words, line, column = bits + index.to(tl.int64) * (4 * TILE), tl.arange(0, WORD)[:, None], tl.arange(0, TILE)
    for part in range(TILE // WORD):
        at = mask_blocks.strip_of(block, row + part * WORD, WORD, TILE)
        visible = tl.broadcast_to(scores.element(mask, at) != 0, WORD, TILE)
        if BY_KEY:
            tl.store(words + 4 * column + part, tl.sum(tl.where(visible, 1 << line, 0), 0))
        else:
            found = tl.sum(tl.where(visible, 1 << (at.keys % WORD), 0).reshape(WORD, 4, WORD), 2)
            tl.store(words + 4 * (WORD * part + line) + tl.arange(0, 4)[None, :], found)


@triton.jit
def _copy_bias(
    copy: tl.tensor, bias: Scores, block: Work, row: tl.tensor, index: tl.tensor, BY_KEY: tl.constexpr
) -> None:
    """Past either end, it hides the pairs."""
    LINES: tl.constexpr = TILE if bias.ROWS > 0 else 1
    STRIP: tl.constexpr = WORD if bias.ROWS > 0 else 1
    for first in range(0, LINES, STRIP):
        at = mask_blocks.strip_of(block, row + first, STRIP, TILE)
        exists = (at.rows < block.q_len - at.row) & (at.keys < block.k_len - at.key)
        offsets = at.keys * TILE + first + at.rows if BY_KEY and LINES > 1 else (first + at.rows) * TILE + at.keys
        tl.store(
            copy + index.to(tl.int64) * (LINES * TILE) + offsets,
            tl.where(exists, scores.element(bias, at), -scores.INFINITY),
        )


@triton.jit
def _store_if_partial(
    bits: tl.tensor, x: Scores, states: Scores, sizes: Sizes, index: tl.tensor, BY_KEY: tl.constexpr
) -> None:
    q_blocks, k_blocks = (
        tl.cdiv(sizes.q_len, TILE) if x.ROWS > 0 else 1,
        tl.cdiv(sizes.k_len, TILE) if x.KEYS > 0 else 1,
    )
    planes, zero = sizes.heads if x.HEADED else 1, index * 0
    plane, row, key = index // k_blocks // q_blocks, index // k_blocks % q_blocks, index % k_blocks
    block = Work(zero, sizes.q_len, zero, sizes.k_len, plane // planes, key * TILE, plane % planes)
    own = states.data + block.sequence * states.batch_stride + block.head * states.head_stride
    if tl.load(own + row * states.row_stride + key * states.key_stride) >= mask_blocks.PARTIAL:
        if x.data.dtype.element_ty.is_floating():  # type: ignore[attr-defined]
            _copy_bias(bits, x, block, row * TILE, index, BY_KEY)
        else:
            _pack(bits, x, block, row * TILE, index, BY_KEY)


@triton.jit
def _copy_ranges(bits: tl.tensor, features: Features, tile: Work, slot: tl.tensor) -> None:
    COUNT: tl.constexpr = features.ranges.COUNT  # type: ignore[union-attr]
    at = mask_blocks.strip_of(tile, tile.first * 0, 1, TILE)
    target = bits + slot.to(tl.int64) * ((COUNT + (features.positions is not None)) * TILE) + at.keys
    for n in tl.static_range(COUNT):
        start, end = scores.bounds(scores.load_range(features.ranges, at, n))
        tl.store(target + n * TILE, start.to(tl.uint32).to(tl.int64) + (tl.maximum(end - start, 0).to(tl.int64) << 32))
    if features.positions is not None:
        own = tl.load(
            features.positions.data + tile.k_start + tile.first + at.keys, at.keys < tile.k_len - tile.first, 0
        )
        tl.store(target + COUNT * TILE, own + features.positions.window)


@triton.jit
def _find_spoiled(spoiled: tl.tensor, k: Rows, v: Rows, live: Scores, tile: Work, head: tl.tensor) -> None:
    first, index = tile.k_start + tile.first, tl.arange(0, TILE)
    exists, found = index < tile.k_len - tile.first, tl.zeros([TILE], tl.int8)
    seen = tl.load(live.data + tile.sequence * live.batch_stride + first + index, exists, 0)
    hidden = (seen == 0) & exists
    if (tl.max(seen, 0) != 0) & (tl.max(hidden.to(tl.int32), 0) != 0):
        tokens = memory.Tokens(tile.sequence, first, index, hidden)
        keys, values = memory.load(k, tokens, head, True), memory.load(v, tokens, head, True)
        energy = memory.row_dots(keys, keys) + memory.row_dots(values, values)
        found = tl.where(energy < _HARMLESS * _HARMLESS, 0, 1).to(tl.int8)
    tl.store(spoiled + index, found)


@triton.jit
def prepare(
    bits: tl.tensor,
    spoiled: tl.tensor,
    k: Rows,
    v: Rows,
    features: Features,
    states: Scores,
    table: tl.tensor,
    sizes: Sizes,
    packed: tl.tensor,
    heads: tl.tensor,
    slot_stride: tl.tensor,
    BY_KEY: tl.constexpr,
) -> None:
    """The first `packed` programs each store a block, and the others take a tile of keys for one of `heads`."""
    sizes, program = scheduler.as_int32(sizes), tl.program_id(0)
    if program < packed:
        if features.mask is not None:
            _store_if_partial(bits, features.mask, states, sizes, program, BY_KEY)
        elif features.bias is not None:
            _store_if_partial(bits, features.bias, states, sizes, program, BY_KEY)
    else:
        index, head = (program - packed) // heads, (program - packed) % heads
        tile = work(table, sizes.q_len, sizes.k_len, tl.cdiv(sizes.k_len, TILE), index, 1, TILE, False, 2**30)
        slot = key_slot(slot_stride, tile, tile.first)
        if (tile.q_len > 0) & (tile.k_len > 0):
            if features.ranges is not None:  # noqa: SIM102 (the first test is made when compiling)
                if head == 0:
                    _copy_ranges(bits, features, tile, slot)
            if spoiled is not None:
                _find_spoiled(spoiled + (slot * heads + head).to(tl.int64) * TILE, k, v, features.live, tile, head)


@triton.jit
def copy_live(x: Rows, copy: Rows, live: Scores, length: tl.tensor, heads: tl.tensor) -> None:
    index, head, offset = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, WORD)
    batch, first = index // tl.cdiv(length, WORD), index % tl.cdiv(length, WORD) * WORD
    seen = tl.load(live.data + batch * live.batch_stride + first + offset, offset < length - first, 0) != 0
    block = memory.load(x, memory.Tokens(batch, first, offset, seen), head, True)
    memory.store(copy, block, 1.0, memory.Tokens(batch, first, offset, offset < length - first), head, 0)
