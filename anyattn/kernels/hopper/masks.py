"""What the Hopper kernels need of a mask beside the scanner's lists: the partial blocks as bits, and the spoiled keys.

Each pass makes these for itself and lets them go, since the bits are an eighth of the mask's size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, MaskBlocks, Sizes
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, mask_blocks, memory, scores
from anyattn.kernels.portable.arguments import Rows, Scores, rows
from anyattn.kernels.portable.mask_blocks import INDEX as INDEX
from anyattn.kernels.portable.mask_blocks import IS_LAST as IS_LAST
from anyattn.kernels.portable.mask_blocks import IS_LOWER as IS_LOWER
from anyattn.kernels.portable.mask_blocks import IS_PARTIAL as IS_PARTIAL
from anyattn.kernels.portable.mask_blocks import RANK as RANK

_HARMLESS = tl.constexpr(1024.0)  # below this, a hidden value cannot overflow before its zero weight meets it
_WORD = tl.constexpr(32)


def can_scan(call: Call) -> bool:
    """One mask for all heads, or a block mask whose blocks are whole tiles."""
    if call.ranges is not None:
        return False
    if call.block_mask is None:
        return call.mask is None or not arguments.scores(call.mask).HEADED
    return call.mask is None and not any(side % TILE.value for side in call.block_mask.block_size)


def scan(
    call: Call, sizes: Sizes, backward: bool, saved: list[Tensor] | None = None
) -> tuple[MaskBlocks | None, list[Tensor] | None]:
    """The mask as one pass reads it, and the `saved` that spares a backward most of the work."""
    if call.mask is None and call.block_mask is None:
        return None, None
    features, tile = arguments.features(call), TILE.value
    found = mask_blocks.classify(call, features, tile, saved)
    key_lists, query_lists = mask_blocks.list_blocks(call, found, tile, backward, ascending=True)
    k_blocks = cdiv(sizes.k_len, tile)
    allocate = call.q.new_zeros if call.mask is None else call.q.new_empty
    spoiled = allocate((sizes.sequences, sizes.kv_heads, k_blocks, tile), dtype=torch.int8)
    if (mask := features.mask) is None:
        bits = key_lists.data  # none are read
        strides = 0, 0, 0
    else:
        stored = len(found.states.data), found.states.data.shape[2], k_blocks if mask.KEYS else 1
        bits = spoiled.new_empty((*stored, tile, tile // _WORD.value), dtype=torch.int32)
        strides = stored[1] * stored[2] if stored[0] > 1 else 0, stored[2] if mask.ROWS else 0, int(mask.KEYS > 0)
        packed = bits.shape[:3].numel()
        plan_of(bits).launch(
            _prepare,
            (packed + spoiled.shape[:3].numel(),),
            bits=bits,
            spoiled=spoiled,
            k=rows(call.k),
            v=rows(call.v),
            mask=mask,
            states=found.states,
            live=found.live,
            sizes=sizes,
            packed=packed,
            BY_KEY=backward,
        )
    planes = key_lists.data.shape[1]
    return MaskBlocks(key_lists.data, (query_lists or key_lists).data, bits, spoiled, planes, *strides), found.saved


@triton.jit
def stored_block(blocks: MaskBlocks, batch: tl.tensor, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (
        batch * blocks.batch_stride.to(tl.int32)
        + row * blocks.row_stride.to(tl.int32)
        + key * blocks.key_stride.to(tl.int32)
    )


@triton.jit
def plane(blocks: MaskBlocks, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    planes = blocks.planes.to(tl.int32)
    return batch * planes + tl.minimum(head, planes - 1)


@triton.jit
def query_list(blocks: MaskBlocks, sizes: Sizes, plane: tl.tensor, block: tl.tensor) -> tl.tensor:
    return blocks.by_query + (plane * tl.cdiv(sizes.q_len, TILE) + block) * (2 + tl.cdiv(sizes.k_len, TILE)) + 1


@triton.jit
def key_list(blocks: MaskBlocks, sizes: Sizes, plane: tl.tensor, block: tl.tensor) -> tl.tensor:
    return blocks.by_key + (plane * tl.cdiv(sizes.k_len, TILE) + block) * (2 + tl.cdiv(sizes.q_len, TILE)) + 1


@triton.jit
def spoiled_keys(blocks: MaskBlocks, sizes: Sizes, batch: tl.tensor, kv_head: tl.tensor, block: tl.tensor) -> tl.tensor:
    line = (batch * sizes.kv_heads + kv_head) * tl.cdiv(sizes.k_len, TILE) + block
    return blocks.spoiled + line.to(tl.int64) * TILE


@triton.jit
def _pack(bits: tl.tensor, mask: Scores, states: Scores, sizes: Sizes, index: tl.tensor, BY_KEY: tl.constexpr) -> None:
    """A partial block's bits: four words for each query, or for each key."""
    q_blocks = tl.cdiv(sizes.q_len, TILE) if mask.ROWS > 0 else 1
    k_blocks = tl.cdiv(sizes.k_len, TILE) if mask.KEYS > 0 else 1
    batch, row, key, zero = index // k_blocks // q_blocks, index // k_blocks % q_blocks, index % k_blocks, index * 0
    state = tl.load(states.data + batch * states.batch_stride + row * states.row_stride + key * states.key_stride)
    if state >= mask_blocks.PARTIAL:
        block = Work(zero, sizes.q_len, zero, sizes.k_len, batch, zero, zero, key * TILE, zero)
        words, line, column = bits + index.to(tl.int64) * (4 * TILE), tl.arange(0, _WORD)[:, None], tl.arange(0, TILE)
        for part in range(TILE // _WORD):
            at = mask_blocks.strip_of(block, row * TILE + part * _WORD, _WORD, TILE)
            visible = tl.broadcast_to(scores.element(mask, at) != 0, _WORD, TILE)
            if BY_KEY:
                tl.store(words + 4 * column + part, tl.sum(tl.where(visible, 1 << line, 0), 0))
            else:
                found = tl.sum(tl.where(visible, 1 << (at.keys % _WORD), 0).reshape(_WORD, 4, _WORD), 2)
                tl.store(words + 4 * (_WORD * part + line) + tl.arange(0, 4)[None, :], found)


@triton.jit
def _find_spoiled(spoiled: tl.tensor, k: Rows, v: Rows, live: Scores, sizes: Sizes, line: tl.tensor) -> None:
    k_blocks, index = tl.cdiv(sizes.k_len, TILE), tl.arange(0, TILE)
    batch, head, first = line // k_blocks // sizes.kv_heads, line // k_blocks % sizes.kv_heads, line % k_blocks * TILE
    seen = tl.load(live.data + batch * live.batch_stride + first + index)
    hidden, found = (seen == 0) & (index < sizes.k_len - first), tl.zeros([TILE], tl.int8)
    if (tl.max(seen, 0) != 0) & (tl.max(hidden.to(tl.int32), 0) != 0):
        tokens = memory.Tokens(batch, first, index, hidden)
        keys, values = memory.load(k, tokens, head, True), memory.load(v, tokens, head, True)
        energy = memory.row_dots(keys, keys) + memory.row_dots(values, values)
        found = tl.where(energy < _HARMLESS * _HARMLESS, 0, 1).to(tl.int8)
    tl.store(spoiled + line.to(tl.int64) * TILE + index, found)


@triton.jit
def _prepare(
    bits: tl.tensor,
    spoiled: tl.tensor,
    k: Rows,
    v: Rows,
    mask: Scores,
    states: Scores,
    live: Scores,
    sizes: Sizes,
    packed: tl.tensor,
    BY_KEY: tl.constexpr,
) -> None:
    """Two jobs in one launch: the first `packed` programs each take a block of the mask."""
    sizes, program = scheduler.as_int32(sizes), tl.program_id(0)
    if program < packed:
        _pack(bits, mask, states, sizes, program, BY_KEY)
    else:
        _find_spoiled(spoiled, k, v, live, sizes, program - packed)
