"""Each query's LSE and `delta = out . grad_out`, as the key tiles read them in their innermost loop.

The two share one 64-bit record, a sequence starts on an even slot, and filler follows it, so a block of records is a
few wide loads with no mask. Only shared prompts, whose key tiles run on through their responses, leave no gaps.
"""

import torch
import triton
import triton.language as tl

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work
from anyattn.kernels.portable.arguments import Scratch, Spec

_WEIGHTLESS = tl.constexpr(0x7F800000)  # a level of +inf and a delta of 0


def allocate(call: Call, q_len: int, spec: Spec) -> Scratch:
    packed = call.packing is not None
    slots = (q_len + (spec.PAD + 2) * (call.packing.count + 1 if call.packing else 1)) // 2 * 2
    records = call.q.new_empty((1 if packed else len(call.q), spec.HEADS, slots), dtype=torch.int64)
    return Scratch(
        records, None if call.bias is None else torch.empty_like(records, dtype=torch.float32), slots, packed
    )


@triton.jit
def _first_slot(scratch: Scratch, tile: Work, head: tl.tensor, spec: Spec) -> tl.tensor:
    plane = tl.cast(head, tl.int64)
    if not scratch.PACKED:
        slot = (plane + tile.sequence * spec.HEADS) * scratch.slots
    elif spec.PROMPTS:
        slot = plane * scratch.slots + tile.q_start
    else:
        slot = plane * scratch.slots + (tile.q_start + tile.sequence.to(tl.int64) * (spec.PAD + 2) + 1) // 2 * 2
    return slot


@triton.jit
def write(
    scratch: Scratch,
    tile: Work,
    offset: tl.tensor,
    head: tl.tensor,
    level: tl.tensor,
    delta: tl.tensor,
    gain: tl.tensor,
    spec: Spec,
) -> None:
    """`gain` is the base-2 log of a factor on the weights. A sequence with no keys has no reader, and no slots."""
    first, has_keys = tile.first // spec.FOLD, tile.k_len + tile.prompt_len > 0
    slot, inside = _first_slot(scratch, tile, head, spec) + first + offset, (offset < tile.q_len - first) & has_keys
    low, high = level.to(tl.uint32, bitcast=True).to(tl.int64), delta.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(scratch.records + slot, low | (high << 32), inside)
    if scratch.gains is not None:
        tl.store(scratch.gains + slot, gain, inside)
    if not spec.PROMPTS:  # noqa: SIM102 (the first test is made when compiling)
        if has_keys & (tile.first + spec.M >= tile.q_len * spec.FOLD):
            for folded in range(spec.FOLD):
                gap = _first_slot(scratch, tile, tile.head * spec.FOLD + folded, spec) + tile.q_len
                tl.store(scratch.records + gap + tl.arange(0, spec.PAD), _WEIGHTLESS)
                if scratch.gains is not None:
                    tl.store(scratch.gains + gap + tl.arange(0, spec.PAD), 0.0)


@triton.jit
def read(scratch: Scratch, tile: Work, row: tl.tensor, head: tl.tensor, spec: Spec) -> tl.tuple:
    """Level, delta and gain of `spec.M` queries from an even `row`. Those past the end get no weight."""
    slot, offset = _first_slot(scratch, tile, head, spec) + row, tl.arange(0, spec.M)
    gain = tl.zeros([spec.M], tl.float32)
    if spec.PROMPTS:
        record = tl.load(scratch.records + slot + offset, offset < tile.q_len - row, _WEIGHTLESS)
    else:
        slot = tl.multiple_of(slot, 2)
        record = tl.load(scratch.records + slot + offset)
        if scratch.gains is not None:
            gain = tl.load(scratch.gains + slot + offset)
    level, delta = record.to(tl.int32), (record >> 32).to(tl.int32)
    return level.to(tl.float32, bitcast=True), delta.to(tl.float32, bitcast=True), gain
