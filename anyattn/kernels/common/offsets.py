"""A Packing's offsets in a launch or two: from lengths, and from position ids."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.integers import MAX_TOKENS
from anyattn.kernels.launch import cdiv, prepare

_BLOCK = 2048
_MOST_LENGTHS = 2**15  # one program adds them up
_INT32 = torch.int32
_LIMIT = tl.constexpr(MAX_TOKENS)


@triton.jit
def _add_lengths(
    offsets: tl.tensor, valid: tl.tensor, lengths: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    total, faults = tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    tl.store(offsets, 0)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        length = tl.load(lengths + at, at < count, 0).to(tl.int64)
        faults += tl.sum(((length < 0) | (length > _LIMIT)).to(tl.int32))
        # A sum past the limit stays past it, where the check against a tensor finds it.
        tl.store(offsets + 1 + at, tl.minimum(total + tl.cumsum(length, 0), _LIMIT + 1), at < count)
        total += tl.sum(length)
    tl.store(valid, (faults == 0).to(tl.int32))


@triton.jit
def _is_start(ids: tl.tensor, at: tl.tensor, total: tl.tensor, width: tl.tensor) -> tl.tensor:
    follows = (at < total) & (at % width != 0)
    step = tl.load(ids + at, follows, 0) - tl.load(ids + at - 1, follows, 0)
    return ((at < total) & (step != 1)).to(tl.int32)


@triton.jit
def _count_starts(counts: tl.tensor, ids: tl.tensor, total: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    part = tl.program_id(0)
    tl.store(counts + part, tl.sum(_is_start(ids, part * BLOCK + tl.arange(0, BLOCK), total, width)))


@triton.jit
def _list_starts(
    offsets: tl.tensor, counts: tl.tensor, ids: tl.tensor, total: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    part, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    before, at = tl.sum(tl.load(counts + lanes, lanes < part, 0)), part * BLOCK + lanes
    starts = _is_start(ids, at, total, width)
    tl.store(offsets + before + tl.cumsum(starts, 0) - 1, at, starts != 0)
    tl.store(offsets + before + tl.sum(starts), total, part == tl.num_programs(0) - 1)


def of_lengths(lengths: Tensor) -> tuple[Tensor, Tensor] | None:
    """int32 offsets, and whether every length is from 0 to `MAX_TOKENS`; or None if there are too many."""
    if not 0 < (count := lengths.shape[0]) <= _MOST_LENGTHS:
        return None
    offsets, valid = lengths.new_empty((count + 1,), dtype=_INT32), lengths.new_empty((), dtype=_INT32)
    _adder(lengths.device, lengths.dtype)(1, (offsets, valid, lengths.contiguous()), count)
    return offsets, valid


def of_position_ids(ids: Tensor) -> Tensor | None:
    """ids: `[T]` or `[B, S]` -> int32 offsets, after one sync; or None if one program cannot read all the counts."""
    if not 0 < (total := ids.numel()) <= _BLOCK * _BLOCK:
        return None
    ids, parts, width = ids.contiguous(), cdiv(total, _BLOCK), ids.shape[-1]
    count_starts, list_starts = _finders(ids.device, ids.dtype)
    counts = ids.new_empty((parts,), dtype=_INT32)
    count_starts(parts, (counts, ids), total, width)
    offsets = counts.new_empty((sum(counts.tolist()) + 1,))
    list_starts(parts, (offsets, counts, ids), total, width)
    return offsets


@functools.cache
def _adder(device: torch.device, dtype: torch.dtype) -> Callable[..., None]:
    return prepare(_add_lengths, device, (_INT32, _INT32, dtype), BLOCK=_BLOCK, num_warps=8)


@functools.cache
def _finders(device: torch.device, dtype: torch.dtype) -> list[Callable[..., None]]:
    kernels = (_count_starts, (_INT32, dtype)), (_list_starts, (_INT32, _INT32, dtype))
    return [prepare(kernel, device, dtypes, BLOCK=_BLOCK, num_warps=8) for kernel, dtypes in kernels]
