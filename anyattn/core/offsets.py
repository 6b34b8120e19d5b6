"""The arithmetic of offsets and places that a Packing is built from. None of it syncs."""

import operator
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.core.integers import MAX_TOKENS, Integers, as_integers, require


def running_offsets(lengths: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.constant_pad_nd(lengths.cumsum(0, dtype=dtype), (1, 0))


def differences(offsets: list[int]) -> Iterable[int]:
    return map(operator.sub, offsets[1:], offsets)


def narrowed(values: Tensor) -> Tensor:
    """As int32, with out-of-range values kept out of range instead of wrapping into it."""
    return values.contiguous() if values.dtype == torch.int32 else values.clamp(-1, MAX_TOKENS + 1).int()


def ranks_of(flags: Tensor) -> Tensor:
    """How many true flags come before each true one, and -1 for the others."""
    return flags.cumsum(0).mul_(flags).sub_(1)


def places_of(ranks: Tensor, size: int, fill: int) -> Tensor:
    """Where the first `size` ranks are, then `fill`. Unlike `nonzero`, it needs no sync."""
    places = torch.arange(ranks.shape[0], device=ranks.device)
    return places.new_full((size + 1,), fill).scatter(0, ranks.clamp(max=size) % (size + 1), places)[:size]


def host_mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two `Packing.padded_maps` and the offsets, of a CPU mask that is not empty."""
    size, indices = mask.numel(), mask.bool().flatten().nonzero().squeeze(1)
    slots = indices.new_full((size,), -1).scatter_(0, indices, torch.arange(indices.shape[0], device="cpu"))
    row_starts = torch.arange(0, size + 1, mask.shape[1], device="cpu")
    return indices, slots.view_as(mask), torch.searchsorted(indices, row_starts, out_int32=True)


def check_offsets(offsets: Tensor, limit: int) -> None:
    floor = F.pad(offsets[:-1], (1, 0))
    valid = (offsets >= floor) & (offsets <= limit) & (offsets[:1] == 0)
    require(valid, f"cu_seqlens must start at 0, never fall, and end within {limit} tokens", offsets)


def per_row(name: str, values: Integers, rank: int, offsets: Tensor) -> Tensor:
    values = as_integers(name, values, (rank,))
    if values.shape[0] != offsets.shape[0] - 1:
        raise ValueError(f"{name} has {values.shape[0]} rows; lengths has {offsets.shape[0] - 1}")
    return narrowed(values).to(offsets.device)
