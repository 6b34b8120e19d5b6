"""Moves tokens between a padded batch and a packed axis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.rows import gather
from anyattn.core.packing import Packing


def pad(x: Tensor, packing: Packing) -> Tensor:
    """`[T, ...]` -> `[B, S, ...]`."""
    indices, slots = _beside(x, packing, 1, "[T, ...]").padded_maps()
    spare = x.shape[0] - indices.shape[0]
    if known(spare < 0):
        raise ValueError(f"x must have at least packing's {indices.shape[0]} tokens, got shape {tuple(x.shape)}")
    if packing.groups is not None:
        return gather(x, 1, slots, None)
    return gather(x, 1, slots, indices if known(spare == 0) else F.pad(indices, (0, spare), value=-1))


def unpad(x: Tensor, packing: Packing) -> Tensor:
    """`[B, S, ...]` -> `[T, ...]`."""
    indices, slots = _beside(x, packing, 2, "[B, S, ...]").padded_maps(x.shape[1])
    if known(x.shape[0] != slots.shape[0]) or known(x.shape[1] != slots.shape[1]):
        raise ValueError(f"x must start with packing's padded shape {tuple(slots.shape)}, got shape {tuple(x.shape)}")
    return gather(x, 2, indices, slots if packing.groups is None else None)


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
    return packing.to(x.device)


def known(condition: bool) -> bool:
    """In a compiled graph a size may depend on data; a condition on it then counts as false."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
