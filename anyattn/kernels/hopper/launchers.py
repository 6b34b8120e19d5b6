"""Allocates the results of a call, shares out its work and launches its kernels."""

from typing import Any

import torch
from torch import Tensor

from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels.attention.arguments import rows, stats
from anyattn.kernels.attention.scores import LOG2E
from anyattn.kernels.hopper import backward_kernel, forward_kernel, masks, statistics, sums
from anyattn.kernels.hopper.arguments import ROWS, TILE, UNBOUNDED, Cells, Scales, Sizes, Spec, Split
from anyattn.kernels.hopper.copies import blocks_of, copyable, floats_of, strided
from anyattn.kernels.launch import cdiv, launch, target
from anyattn.kernels.tiles import tile_list

_ROWS, _TILE = ROWS.value, TILE.value
_SHARED_KEY_BYTES = 2**23  # of keys and values that the forward's programs read at one time
_NEIGHBOR_STEPS = 1.5  # by which a tile should trail the one before it: more misses L2, and less waits for its sums
_LONGEST_WALK = 256  # steps; the heads of a longer tile are spread over programs
_NARROW_BAND = 512
_SHORTEST_PART = 4  # steps


def padded_size(size: int) -> int:
    return 64 if size <= 64 else 128 if size <= 128 else 256


def _sizes(call: Call) -> Sizes:
    q_shape, k_shape = call.q.shape, call.k.shape
    return Sizes(
        q_shape[0] if call.packing is None else call.packing.count,
        *(q_shape[-3], k_shape[-3], q_shape[-2], k_shape[-2], q_shape[-2] // k_shape[-2]),
        *(UNBOUNDED if side is None else min(side, UNBOUNDED) for side in (call.left, call.right)),
        *(int(call.top_left), 0, 0, 0, 0),
    )


def _scales(call: Call) -> Scales:
    if call.softcap is None:
        return Scales(call.scale * LOG2E.value, 0.0, call.scale)
    return Scales(call.softcap * LOG2E.value, call.scale / call.softcap, call.scale)


def _spec(call: Call, block: int, fold: int) -> Spec:
    prompts = call.packing is not None and call.packing.groups is not None
    return Spec(block, fold, call.softcap is not None, prompts)


def forward(call: Call) -> Attended:
    q, k, v, sizes = copyable(call.q), copyable(call.k), copyable(call.v), _sizes(call)
    size = padded_size(max(q.shape[-1], v.shape[-1]))
    value_size = size if size < 256 else max(padded_size(v.shape[-1]), 128)
    block = 128 if size < 256 else 64
    fold = min(sizes.group & -sizes.group, 16)  # a descriptor's box is a power of two
    tiles, units = tile_list(call, "q", _TILE, fold), sizes.heads // fold
    together = _SHARED_KEY_BYTES // (2 * (size + value_size)) * (sizes.group // fold)
    sizes = Sizes(*sizes[:-3], tiles.size * units, units, min(together, UNBOUNDED))
    cells = None if call.mask is None else masks.scan(call, sizes)
    out, lse = empty_output(call.q, v.shape[-1]), empty_lse(q, torch.float32)
    launch(
        forward_kernel.attend,
        q.device,
        (min(sizes.tickets, target(q.device).processors),),
        *(blocks_of(q, _ROWS // fold, size, fold), blocks_of(k, block, size), blocks_of(v, block, value_size)),
        *(blocks_of(out, _ROWS // fold, min(value_size, 128), fold), lse),
        *(None if call.sinks is None else call.sinks.contiguous(), tiles.table, lse.new_zeros(1, dtype=torch.int32)),
        *(cells, sizes, _scales(call)),
        spec=_spec(call, block, fold),
    )
    return Attended(out, lse, cells)


def _share_out(call: Call, sizes: Sizes, tiles: int, block: int, pieces: int) -> tuple[Sizes, Split, int]:
    """The backward's schedule, and how many slots it needs."""
    dense, processors = call.packing is None, target(call.q.device).processors
    kv_heads, band = sizes.kv_heads, sizes.left + sizes.right + _TILE
    length = sizes.q_len if dense else sizes.q_len // max(sizes.sequences, 1)
    if call.packing is not None and call.packing.groups is not None:
        length = sizes.q_len
    blocks, triangular = cdiv(min(length, band), block), call.right is not None and call.left is None
    spread = 1
    if dense or not call.deterministic:  # how a sequence is summed must not depend on its neighbours
        for spread in (factor for factor in range(1, sizes.group + 1) if sizes.group % factor == 0):
            steps = blocks * sizes.group // spread
            if steps <= _LONGEST_WALK and (tiles * kv_heads * spread >= 2 * processors or steps < 4 * _SHORTEST_PART):
                break
    heads, tickets = sizes.group // spread, tiles * kv_heads * spread
    # Equal tiles that would leave most of the last wave idle are cut.
    rest, parts = tickets % processors, 1
    if dense and spread == 1 and call.right is None and call.left is None and call.mask is None and rest:
        parts = max(1, min(processors // rest, blocks * heads // _SHORTEST_PART, blocks))
    head_slots = sizes.sequences * cdiv(sizes.q_len, block) if dense else sizes.q_len // block + sizes.sequences
    key_slots = head_slots * sizes.heads if sizes.k_len > _TILE or not dense else 0
    shared_tiles = tiles * kv_heads if spread > 1 else rest if parts > 1 else 0
    together = int(_NEIGHBOR_STEPS * processors * block * (2 if triangular else 1) / heads)
    return (
        Sizes(*sizes[:-4], head_slots, tickets, kv_heads * spread, together),
        Split(spread, heads, tickets - rest, parts, int(band <= _NARROW_BAND), int(call.deterministic), key_slots),
        max(1, key_slots + shared_tiles * pieces),
    )


def backward(call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    q, k, v, grad_out = map(copyable, (call.q, call.k, call.v, grad_out))
    device, size = q.device, padded_size(max(q.shape[-1], v.shape[-1]))
    block = 2 * _ROWS * _ROWS // size
    q_tiles, k_tiles = tile_list(call, "q", block), tile_list(call, "k", _TILE)
    sizes, split, slot_count = _share_out(call, _sizes(call), k_tiles.size, block, 2 * size // _ROWS)
    cells: Any = attended.saved
    if not isinstance(cells, Cells):
        cells = None if call.mask is None else masks.scan(call, sizes)
    grads = [empty_output(x, x.shape[-1]) for x in (call.q, call.k, call.v)]
    slots = q.new_empty((2 * slot_count * sums.BOX[0], sums.BOX[1]), dtype=torch.float32)
    levels = slots.new_empty(max(1, sizes.head_slots * sizes.heads) * 2 * block)
    counters = q.new_empty(1 + 2 * slot_count, dtype=torch.int32)
    sinks = None if call.sinks is None else call.sinks.contiguous()
    sink_parts = None if sinks is None else slots.new_empty((q_tiles.size, sizes.heads))
    launch(
        statistics.prepare,
        device,
        (q_tiles.size * sizes.heads,),
        *(rows(attended.out), rows(grad_out), rows(grads[0]), stats(attended.lse)),
        *(None if grad_lse is None else stats(grad_lse), sinks, sink_parts, levels, counters),
        *(q_tiles.table, cells, sizes, len(counters)),
        M=block,
        num_warps=8,
    )
    spec = _spec(call, block, 1)
    launch(
        backward_kernel.differentiate,
        device,
        (min(split.intact + (sizes.tickets - split.intact) * split.parts, target(device).processors),),
        *(blocks_of(q, block, size), blocks_of(k, _TILE, size), blocks_of(v, _TILE, size)),
        *(blocks_of(grad_out, block, size), blocks_of(grads[0], _ROWS, _ROWS)),
        *(
            floats_of(slots, list(sums.BOX)),
            floats_of(levels, [2 * block]),
            strided(grads[1]),
            strided(grads[2]),
            k_tiles.table,
        ),
        *(call.packing.cu_seqlens if call.packing is not None and spec.PROMPTS else None, counters, cells),
        *(sizes, split, _scales(call)),
        spec=spec,
    )
    grad_sinks = None if sinks is None or sink_parts is None else sink_parts.sum(0).to(sinks.dtype)
    return Gradients(grads[0], grads[1], grads[2], None, grad_sinks)
