"""Moves tokens between a padded batch and a packed axis."""

import itertools
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.triton import kernels, runs_kernels
from anyattn.compat.tensors import check_size
from anyattn.core.errors import KernelError
from anyattn.core.packing import Packing
from anyattn.dispatch.padding.rows import gather


def pad(x: Tensor, packing: Packing) -> Tensor:
    """`[T, ...]` -> `[B, S, ...]`."""
    indices, slots = _beside(x, packing, 1, "[T, ...]").padded_maps()
    spare = x.shape[0] - indices.shape[0]
    if not holds(spare >= 0):
        raise ValueError(f"x must have at least packing's {indices.shape[0]} tokens, got shape {tuple(x.shape)}")
    if packing.layout == "groups":
        return gather(x, 1, slots, None)
    return gather(
        x, 1, slots, F.pad(indices, (0, spare), value=-1) if torch.compiler.is_compiling() or spare else indices
    )


def unpad(x: Tensor, packing: Packing) -> Tensor:
    """`[B, S, ...]` -> `[T, ...]`."""
    indices, slots = _beside(x, packing, 2, "[B, S, ...]").padded_maps(x.shape[1])
    if not (holds(x.shape[0] == slots.shape[0]) and holds(x.shape[1] == slots.shape[1])):
        raise ValueError(f"x must start with packing's padded shape {tuple(slots.shape)}, got shape {tuple(x.shape)}")
    return gather(x, 2, indices, None if packing.layout == "groups" else slots)


def packing_of_mask(mask: Tensor) -> tuple[Packing, Tensor]:
    """`Packing.from_mask` and its `lengths`, in two launches where our kernels run. It syncs once."""
    if runs_kernels(mask) and (rows := kernels("rows")).suits(mask):
        with suppress(KernelError):
            indices, slots, offsets, listed, lengths = rows.mask_maps(mask)
            return Packing.from_maps(indices, slots, offsets, [0, *itertools.accumulate(listed)]), lengths
    packing = Packing.from_mask(mask)
    return packing, packing.lengths


def check_rank(name: str, x: Tensor, rank: int, layout: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor {layout}, got {type(x).__name__}")
    if x.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor {layout}, got a nested tensor")
    if x.dim() < rank:
        raise ValueError(f"{name} must be {layout}, got shape {tuple(x.shape)}")


def _beside(x: Tensor, packing: Packing, rank: int, layout: str) -> Packing:
    check_rank("x", x, rank, layout)
    if not isinstance(packing, Packing):
        raise TypeError(
            f"packing must be an anyattn.Packing, such as Packing.from_mask(mask), got {type(packing).__name__}"
        )
    if packing.device == (device := x.device):
        return packing
    return packing.to(device) if torch.compiler.is_compiling() else packing.snapshot(device)


def holds(condition: bool) -> bool:
    """A condition on sizes. In a compiled graph they may depend on data, so the graph checks it when it runs."""
    if not torch.compiler.is_compiling():
        return condition
    check_size(condition)
    return True
