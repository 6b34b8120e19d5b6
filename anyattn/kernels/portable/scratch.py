"""Each query's LSE and `delta = out . grad_out`, as the key tiles read them in their innermost loop.

The two share one 64-bit record, a sequence starts on an even slot, and filler follows it, so a block of records is a
few wide loads with no mask.
"""

import torch
import triton
import triton.language as tl

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.portable.arguments import Config, Scratch

_WEIGHTLESS = tl.constexpr(0x7F800000)  # an LSE of +inf and a delta of 0


def allocate(call: Call, q_len: int, config: Config) -> Scratch:
    packed = call.packing is not None
    slots = (q_len + (config.PAD + 2) * (call.packing.count + 1 if call.packing else 1)) // 2 * 2
    records = call.q.new_empty((1 if packed else call.q.shape[0], config.HEADS, slots), dtype=torch.int64)
    gains = None if call.bias is None else records.new_empty(records.shape, dtype=torch.float32)
    return Scratch(records, gains, slots, packed)


@triton.jit
def _first_slot(scratch: Scratch, tile: Work, head: tl.tensor, config: Config) -> tl.tensor:
    plane = tl.cast(head, tl.int64)
    if not scratch.PACKED:
        slot = (plane + tile.sequence * config.HEADS) * scratch.slots
    else:
        slot = plane * scratch.slots + (tile.q_start + tile.sequence.to(tl.int64) * (config.PAD + 2) + 1) // 2 * 2
    return slot


@triton.jit
def write(
    scratch: Scratch,
    tile: Work,
    offset: tl.tensor,
    head: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    gain: tl.tensor,
    config: Config,
) -> None:
    """`gain` is the base-2 log of a factor on the weights. A sequence with no keys has no reader, and no slots."""
    first, has_keys = tile.first // config.PACK_GQA, tile.k_len > 0
    slot, inside = _first_slot(scratch, tile, head, config) + first + offset, (offset < tile.q_len - first) & has_keys
    low, high = lse.to(tl.uint32, bitcast=True).to(tl.int64), delta.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(scratch.records + slot, low | (high << 32), inside)
    if scratch.gains is not None:
        tl.store(scratch.gains + slot, gain, inside)
    if has_keys & (tile.first + config.BLOCK_M >= tile.q_len * config.PACK_GQA):
        for member in range(config.PACK_GQA):
            gap = _first_slot(scratch, tile, tile.head * config.PACK_GQA + member, config) + tile.q_len
            tl.store(scratch.records + gap + tl.arange(0, config.PAD), _WEIGHTLESS)
            if scratch.gains is not None:
                tl.store(scratch.gains + gap + tl.arange(0, config.PAD), 0.0)


@triton.jit
def read(scratch: Scratch, tile: Work, row: tl.tensor, head: tl.tensor, config: Config) -> tl.tuple:
    """LSE, delta and gain of `config.BLOCK_M` queries from an even `row`. Those past the end get no weight."""
    slot, offset = tl.multiple_of(_first_slot(scratch, tile, head, config) + row, 2), tl.arange(0, config.BLOCK_M)
    record, gain = tl.load(scratch.records + slot + offset), tl.zeros([config.BLOCK_M], tl.float32)
    if scratch.gains is not None:
        gain = tl.load(scratch.gains + slot + offset)
    lse, delta = record.to(tl.int32), (record >> 32).to(tl.int32)
    return lse.to(tl.float32, bitcast=True), delta.to(tl.float32, bitcast=True), gain
