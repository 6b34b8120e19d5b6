"""Split-KV for the forward's last wave, if it has too few tiles to give each SM one."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common import merge
from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import TILE, Sizes, Strided
from anyattn.kernels.hopper.tma_copy import strided
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import memory
from anyattn.kernels.portable.arguments import Rows, Stats, rows, stats

_LEAST_SAVED = 2**17  # keys times head size: about twice what the join costs
_MOST_PARTS = 8
_JOINED = tl.constexpr(8)  # rows to a program


class SplitKV(NamedTuple):
    """From work id `intact` on, each is a part of a tile, and has a slot of its own for its float32 results."""

    outs: Strided  # [slots, TILE, 1, Dv]
    lses: Tensor  # [slots, TILE]
    intact: Any
    parts: Any


def allocate(call: Call, sizes: Sizes, block: int, num_sms: int) -> SplitKV | None:
    """Only tiles that all cost the same end in a wave. For those, one kernel serves whether or not any is split."""
    if any(
        x is not None
        for x in (call.packing, call.left, call.right, call.mask, call.ranges, call.block_mask, call.bias, call.sinks)
    ):
        return None
    last, size = sizes.work_count % num_sms, call.v.shape[-1]
    parts = min(num_sms // max(last, 1), cdiv(sizes.k_len, block), _MOST_PARTS)
    if not last or not parts or (sizes.k_len - sizes.k_len // parts) * size < _LEAST_SAVED:
        last, parts = 0, 1
    outs = call.q.new_empty((max(last * parts, 1), TILE.value, 1, size), dtype=torch.float32)
    return SplitKV(strided(outs), outs.new_empty(outs.shape[:2]), sizes.work_count - last, parts)


def join(split: SplitKV, out: Tensor, lse: Tensor, sizes: Sizes, pack_gqa: int) -> None:
    programs = (sizes.work_count - split.intact) * (TILE.value // _JOINED.value)
    plan_of(out).launch(
        _join,
        (programs,),
        outs=rows(split.outs.data),
        lses=split.lses,
        out=rows(out),
        lse=stats(lse),
        sizes=sizes,
        intact=split.intact,
        parts=split.parts,
        PACK_GQA=pack_gqa,
        MOST_PARTS=_MOST_PARTS,
    )


@triton.jit
def _join(
    outs: Rows,
    lses: tl.tensor,
    out: Rows,
    lse: Stats,
    sizes: Sizes,
    intact: tl.tensor,
    parts: tl.tensor,
    PACK_GQA: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    index = tl.program_id(0) // (TILE // _JOINED)
    row = tl.program_id(0) % (TILE // _JOINED) * _JOINED + tl.arange(0, _JOINED)
    tile = scheduler.tile_of(None, scheduler.as_int32(sizes), intact + index, PACK_GQA, True)[0]
    COLUMNS: tl.constexpr = outs.MAIN if outs.REST == 0 else 2 * outs.MAIN
    part, column = tl.arange(0, MOST_PARTS)[:, None, None], tl.arange(0, COLUMNS)[None, :]
    line, inside = (index * parts + part) * TILE + row[None, :, None], column < outs.SIZE
    state, partial_outs = merge.begin(MOST_PARTS, _JOINED, COLUMNS), outs.data + line * outs.SIZE + column[None, :, :]
    merged, merged_lse = merge.finish(merge.add(state, partial_outs, lses + line, part < parts, inside[None, :, :]))
    first, head = tile.first // PACK_GQA, tile.head * PACK_GQA + row % PACK_GQA
    tokens = memory.Tokens(tile.sequence, first, row // PACK_GQA, row // PACK_GQA < tile.q_len - first)
    tl.store(memory.pointers_to(out, tokens, head) + column, merged, tokens.exists[:, None] & inside)
    tl.store(memory.stats_at(lse, tokens, head), merged_lse, tokens.exists)
