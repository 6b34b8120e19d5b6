"""The forward's last tiles, if too few to give each processor one: their keys are cut into parts, joined here."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.hopper import schedule
from anyattn.kernels.hopper.arguments import TILE, Sizes, Strided
from anyattn.kernels.hopper.copies import strided
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable import memory
from anyattn.kernels.portable.arguments import Rows, Stats, rows, stats
from anyattn.kernels.portable.scores import LOWEST

_LEAST_SAVED = 2**17  # keys times head size: about twice what the join costs
_MOST_PARTS = 8
_JOINED = tl.constexpr(8)  # rows to a program


class Cut(NamedTuple):
    """From ticket `intact` on, each is a part of a tile, and has a slot of its own for its float32 results."""

    outs: Strided  # [slots, TILE, 1, Dv]
    lses: Tensor  # [slots, TILE]
    intact: Any
    parts: Any


def plan(call: Call, sizes: Sizes, block: int, processors: int) -> Cut | None:
    """Only tiles that all cost the same end in a wave."""
    uneven = call.packing, call.left, call.right, call.mask, call.block_mask
    last, size = sizes.tickets % processors, call.v.shape[-1]
    if not last or call.sinks is not None or any(x is not None for x in uneven):
        return None
    parts = min(processors // last, cdiv(sizes.k_len, block), _MOST_PARTS)
    if (sizes.k_len - sizes.k_len // parts) * size < _LEAST_SAVED:
        return None
    outs = call.q.new_empty((last * parts, TILE.value, 1, size), dtype=torch.float32)
    return Cut(strided(outs), outs.new_empty(outs.shape[:2]), sizes.tickets - last, parts)


def join(cut: Cut, out: Tensor, lse: Tensor, sizes: Sizes, fold: int) -> None:
    programs = (sizes.tickets - cut.intact) * (TILE.value // _JOINED.value)
    given = rows(cut.outs.data), cut.lses, rows(out), stats(lse), sizes, cut.intact, cut.parts
    launch(_join, out.device, (programs,), *given, FOLD=fold, MOST_PARTS=_MOST_PARTS)


@triton.jit
def _join(
    outs: Rows,
    lses: tl.tensor,
    out: Rows,
    lse: Stats,
    sizes: Sizes,
    intact: tl.tensor,
    parts: tl.tensor,
    FOLD: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    index = tl.program_id(0) // (TILE // _JOINED)
    row = tl.program_id(0) % (TILE // _JOINED) * _JOINED + tl.arange(0, _JOINED)
    tile = schedule.draw(None, schedule.narrowed(sizes), intact + index, FOLD, True)[0]
    top, mass = tl.full([_JOINED], LOWEST, tl.float32), tl.zeros([_JOINED], tl.float32)
    total = memory.zeros(outs, _JOINED)
    for part in tl.static_range(MOST_PARTS):  # unrolled, so that all the loads are under way together
        slot, exists = index * parts + part, (row >= 0) & (part < parts)
        level = tl.load(lses + slot * TILE + row, exists, LOWEST)
        block = memory.load(outs, memory.Tokens(slot, slot * 0, row, exists), 0, True)
        shrink, top = tl.exp(top - tl.maximum(top, level)), tl.maximum(top, level)
        weight = tl.exp(level - top)
        total, block = memory.scaled(total, shrink[:, None]), memory.scaled(block, weight[:, None])
        total, mass = (total[0] + block[0], total[1] + block[1]), mass * shrink + weight
    first, head = tile.first // FOLD, tile.head * FOLD + row % FOLD
    tokens = memory.Tokens(tile.sequence, first, row // FOLD, row // FOLD < tile.q_len - first)
    memory.store(out, total, (1.0 / mass)[:, None], tokens, head, 0)
    tl.store(memory.stats_at(lse, tokens, head), top + tl.log(mass), tokens.exists)
