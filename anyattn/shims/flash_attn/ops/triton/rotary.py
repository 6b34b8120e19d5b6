"""`flash_attn.ops.triton.rotary`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.core.integers import as_int, as_integers, require
from anyattn.core.packing import Packing
from anyattn.ops.rotary import Rotation, rotate
from anyattn.platforms.selection import platform_for
from anyattn.shims.flash_attn._conventions import packing_of


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`layers.rotary.apply_rotary_emb`, which has the shapes; `conjugate` turns the other way."""
    if cu_seqlens is None:
        return rotate(x, ((..., rotation_of(x, cos, sin, seqlen_offsets, interleaved, conjugate)),), inplace)
    _check(x, 3, cos, sin)
    starts = _packed_positions(packing_of(cu_seqlens), x, seqlen_offsets, cos.shape[0])
    # Each token becomes a row of its own.
    return rotate(x, (((slice(None), None), Rotation(cos, sin, starts, bool(interleaved), bool(conjugate))),), inplace)


def rotation_of(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor, interleaved: bool, inverse: bool = False
) -> Rotation:
    """The checked rotation of x: `[B, S, H, D]`."""
    _check(x, 4, cos, sin)
    starts, last = _offsets(seqlen_offsets, x.shape[0], x), cos.shape[0] - x.shape[1]
    if isinstance(starts, Tensor):
        require(starts.clamp(0, last) == starts, _PAST_TABLES, starts)
    if last < (0 if isinstance(starts, Tensor) else starts):
        raise ValueError(f"{_PAST_TABLES}, got {x.shape[1]} tokens from {seqlen_offsets}, and {cos.shape[0]} rows")
    return Rotation(cos, sin, starts, bool(interleaved), bool(inverse))


_PAST_TABLES = "cos and sin must have a row for each token's position, offsets included"


def _packed_positions(packing: Packing, x: Tensor, seqlen_offsets: int | Tensor, limit: int) -> Tensor:
    total, offsets = x.shape[0], _offsets(seqlen_offsets, packing.count, x)
    packing.check_fits((total,))
    packing = packing.to(x.device)

    def build() -> Tensor:
        shift = offsets
        if isinstance(offsets, Tensor):
            tokens = torch.arange(total, device=x.device)
            shift = F.pad(offsets, (1, 1))[torch.searchsorted(packing.cu_seqlens, tokens, right=True)]
        positions = packing.positions(total) + shift
        require((positions >= 0) & (positions < limit), _PAST_TABLES, positions)
        return positions

    return build() if isinstance(offsets, Tensor) else packing.cached(("rotary", total, offsets, limit), build)


def _offsets(seqlen_offsets: Any, count: int, x: Tensor) -> int | Tensor:
    if not isinstance(seqlen_offsets, Tensor) and not hasattr(seqlen_offsets, "__len__"):
        return as_int("seqlen_offsets", seqlen_offsets)
    offsets = as_integers("seqlen_offsets", seqlen_offsets, (0, 1))
    if offsets.dim() and offsets.shape[0] != count:
        raise ValueError(f"seqlen_offsets must be an integer or [{count}], got shape {tuple(offsets.shape)}")
    # A copy, since callers advance their offsets in place, perhaps before the backward.
    return offsets.to(x.device).expand(count).clone(memory_format=torch.contiguous_format)


def _check(x: Tensor, rank: int, cos: Tensor, sin: Tensor) -> None:
    if not all(isinstance(one, Tensor) and one.is_floating_point() for one in (x, cos, sin)):
        found = ", ".join(str(getattr(one, "dtype", type(one).__name__)) for one in (x, cos, sin))
        raise TypeError(f"x, cos and sin must be floating-point tensors, got {found}")
    if x.dim() != rank:
        raise ValueError(f"x must be [B, S, H, D], or [T, H, D] with cu_seqlens, got shape {tuple(x.shape)}")
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must both be [positions, R / 2], with R at most the head size {x.shape[-1]}, "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if not x.device == cos.device == sin.device:
        raise ValueError(f"x, cos and sin must be on one device, got {x.device}, {cos.device} and {sin.device}")
    platform_for(x.device)  # a first use chooses and patches the platform
