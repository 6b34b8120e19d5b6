"""`xformers.ops`: attention, and the three helpers that DINOv2 imports with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn.shims.xformers.ops import fmha
from anyattn.shims.xformers.ops.fmha import (
    AttentionBias,
    LowerTriangularMask,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)

__all__ = [
    "AttentionBias",
    "LowerTriangularMask",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "unbind",
]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`torch.unbind`."""
    return x.unbind(dim)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    return torch.cat([source.index_select(0, rows).flatten() for source, rows in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds `alpha * scaling * source` to the rows `index` of input, in place."""
    return input.index_add_(0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha)
