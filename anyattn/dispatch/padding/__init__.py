"""Moves tokens between a padded batch and a packed axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.triton import kernels, runs_kernels
from anyattn.compat.modes import is_plain
from anyattn.core.offsets import host_mask_maps
from anyattn.core.packing import Packing
from anyattn.dispatch.padding.rows import gather

Packing._kernels = staticmethod(lambda name, values: kernels(name) if runs_kernels(values) else None)


def pad(x: Tensor, packing: Packing) -> Tensor:
    """`[T, ...]` -> `[B, S, ...]`."""
    indices, slots = _beside(x, packing, 1, "[T, ...]").padded_maps()
    spare = x.shape[0] - indices.shape[0]
    if not holds(spare >= 0):
        raise ValueError(f"x must have at least packing's {indices.shape[0]} tokens, got shape {tuple(x.shape)}")
    if packing.groups is not None:
        return gather(x, 1, slots, None)
    return gather(
        x, 1, slots, F.pad(indices, (0, spare), value=-1) if torch.compiler.is_compiling() or spare else indices
    )


def unpad(x: Tensor, packing: Packing) -> Tensor:
    """`[B, S, ...]` -> `[T, ...]`."""
    indices, slots = _beside(x, packing, 2, "[B, S, ...]").padded_maps(x.shape[1])
    if not (holds(x.shape[0] == slots.shape[0]) and holds(x.shape[1] == slots.shape[1])):
        raise ValueError(f"x must start with packing's padded shape {tuple(slots.shape)}, got shape {tuple(x.shape)}")
    return gather(x, 2, indices, slots if packing.groups is None else None)


def mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """mask: `[B, S]` -> the two `Packing.padded_maps`, offsets, the longest length and lengths. It syncs once."""
    if runs_kernels(mask) and (rows := kernels("rows")).suits(mask):
        indices, slots, offsets, listed, lengths = rows.mask_maps(mask)
        return indices, slots, offsets, max(listed), lengths
    if is_plain(mask) and mask.is_cpu and mask.numel() > 0 and not mask.is_floating_point():
        indices, slots, offsets = host_mask_maps(mask)
        lengths = offsets.diff()
        return indices, slots, offsets, max(lengths.tolist()), lengths
    packing = Packing.from_mask(mask)
    return *packing.padded_maps(), packing.cu_seqlens, packing.max_length, packing.lengths


def check_rank(name: str, x: Tensor, rank: int, layout: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor {layout}, got {type(x).__name__}")
    if x.dim() < rank:
        raise ValueError(f"{name} must be {layout}, got shape {tuple(x.shape)}")


def _beside(x: Tensor, packing: Packing, rank: int, layout: str) -> Packing:
    check_rank("x", x, rank, layout)
    if not isinstance(packing, Packing):
        raise TypeError(
            f"packing must be an anyattn.Packing, such as Packing.from_mask(mask), got {type(packing).__name__}"
        )
    return packing if packing.cu_seqlens.device == (device := x.device) else packing.to(device)


def holds(condition: bool) -> bool:
    """A condition on sizes. In a compiled graph they may depend on data, so the graph checks it when it runs."""
    if not torch.compiler.is_compiling():
        return condition
    torch._check(condition)
    return True
