"""The arithmetic of offsets and places that a Packing is built from."""

import operator
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import is_capturing, is_eager
from anyattn.core.integers import MAX_TOKENS, Integers, as_integers, on_host, require

MASK_RULE = "mask must be 1 at real tokens and 0 at padding, not an additive mask"


def running_offsets(lengths: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0, dtype=dtype), (1, 0))


def differences(offsets: list[int]) -> Iterable[int]:
    return map(operator.sub, offsets[1:], offsets)


def narrowed(values: Tensor) -> Tensor:
    """A contiguous int32 copy, with out-of-range values kept out of range instead of wrapping into it."""
    values = values if values.dtype == torch.int32 else values.clamp(-1, MAX_TOKENS + 1)
    return values.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


def graph_rule(device: torch.device) -> str:
    return f"a CUDA graph cannot follow a packing on the host: capture packing.to('{device}'), and write into that"


def moved(x: Tensor, device: torch.device, is_own: bool = False) -> Tensor:
    """From the host it goes through memory of our own, which nobody can pin or edit while the device reads it."""
    if device.type == "cpu":
        return x.cpu()
    if x.is_cpu and is_capturing(device):
        raise RuntimeError(graph_rule(device))
    return (x.clone() if x.is_cpu and not is_own else x).to(device, non_blocking=True)


def ranks_of(flags: Tensor) -> Tensor:
    """How many true flags come before each true one, and -1 for the others."""
    return flags.cumsum(0).mul_(flags).sub_(1)


def places_of(ranks: Tensor, size: int, fill: int) -> Tensor:
    """Where the first `size` ranks are, then `fill`. Unlike `nonzero`, it needs no sync."""
    places = torch.arange(ranks.shape[0], device=ranks.device)
    return places.new_full((size + 1,), fill).scatter(0, ranks.clamp(max=size) % (size + 1), places)[:size]


def check_mask(mask: Tensor) -> None:
    if mask.dtype.is_signed and not (on_host(mask) and is_eager() and mask.numel() and mask.amin().item() >= 0):
        require(mask >= 0, MASK_RULE, mask)


def mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Of a mask that is not empty: the two `Packing.padded_maps`, and the offsets, also as a list. It syncs once."""
    keep, length, device = mask.bool().flatten(), mask.shape[1], mask.device
    if mask.is_cpu:
        check_mask(mask)
        indices = keep.nonzero().squeeze(1)
        slots = indices.new_full(keep.shape, -1).scatter_(0, indices, torch.arange(indices.shape[0], device=device))
        offsets = torch.searchsorted(indices, torch.arange(0, mask.numel() + 1, length, device=device), out_int32=True)
        return indices, slots.view_as(mask), offsets, offsets.tolist()
    counts = keep.cumsum(0)
    # The first offset is 0, so it can carry a mask's fault to the host.
    first = (mask.amin() < 0).view(1) if mask.dtype.is_signed else counts.new_zeros(1)
    offsets = torch.cat([first, counts[length - 1 :: length]]).int()
    if (listed := offsets.tolist())[0]:
        raise ValueError(MASK_RULE)
    indices = torch.searchsorted(counts, torch.arange(listed[-1], device=device), right=True)
    return indices, counts.mul_(keep).sub_(1).view_as(mask), offsets, listed


def check_offsets(offsets: Tensor, limit: int) -> None:
    floor = F.pad(offsets[:-1], (1, 0))
    valid = (offsets >= floor) & (offsets <= limit) & (offsets[:1] == 0)
    require(valid, f"cu_seqlens must start at 0, never fall, and end within {limit} tokens", offsets)


def check_cache(offsets: Tensor, starts: Tensor, table: Tensor | None, shape: tuple[int, ...]) -> None:
    """`shape` is the cache's `(rows, capacity)`, or `(pages, page size)`."""
    lengths = offsets.long().diff()
    ends, capacity = starts + lengths, shape[1] * (1 if table is None else table.shape[1])
    fits = (torch.minimum(starts, lengths) >= 0) & (ends <= capacity) & (offsets[1:] <= MAX_TOKENS)
    require(fits, f"starts and lengths must not be negative, and starts + lengths at most the cache's {capacity}", ends)
    if table is not None:
        page_starts = torch.arange(table.shape[1], device=table.device) * shape[1]
        unused = (page_starts >= ends[:, None]) | (page_starts + shape[1] <= starts[:, None])
        require(unused | ((table >= 0) & (table < shape[0])), f"block_table must be below {shape[0]} pages", table)


def per_row(name: str, values: Integers, rank: int, offsets: Tensor) -> Tensor:
    values = as_integers(name, values, (rank,))
    if values.shape[0] != offsets.shape[0] - 1:
        raise ValueError(f"{name} has {values.shape[0]} rows; lengths has {offsets.shape[0] - 1}")
    return narrowed(values).to(offsets.device)
