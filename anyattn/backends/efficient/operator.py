"""Torch's memory-efficient operator, on `[B, S, H, D]` with as many key heads as query heads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.common.torch_gpu import aligned, dense, efficient_bias, is_rocm, lse_unit, scaled
from anyattn.compat import operators
from anyattn.core.call import Attended, Call, Gradients

# In one launch with dropout. Its passes number them in 32 bits, each in its own way, and beyond this they disagree.
MOST_DROPOUT_SCORES = 2**31 - 1
_LSE_STEP = 32


class Launch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool  # top-left
    mask: Tensor | None = None  # additive, `[B or 1, H or 1, Sq or 1, Sk]`
    offsets: Tensor | None = None  # of the sequences in a batch of one row, for queries and keys alike
    longest: int | None = None  # of those sequences


def forward(call: Call, launch: Launch) -> Attended:
    """The LSE is `[sequences, H, longest]`. With dropout, `saved` holds the generator's seed and offset."""
    q, offsets, longest = launch.q, launch.offsets, launch.longest
    out, lse, *generator = operators.efficient_forward(
        *map(aligned, launch[:3]),
        _bias(launch),
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        dropout_p=call.dropout,
        custom_mask_type=int(launch.causal),
        compute_log_sumexp=True,
        scale=call.scale,
    )[:4]
    lse = scaled(lse[..., : longest or q.shape[1]], lse_unit(q.device, _plain_lse))
    return Attended(out, lse, generator if call.dropout else None)


def backward(call: Call, launch: Launch, attended: Attended, grad_out: Tensor) -> Gradients:
    q, k, v = map(aligned, launch[:3])
    lse = scaled(attended.lse, 1 / lse_unit(q.device, _plain_lse))
    lse = F.pad(lse, (0, 0 if is_rocm() else -lse.shape[-1] % _LSE_STEP), value=math.inf)
    seed, offset = _generator(attended.saved, q.device)
    gradients = operators.efficient_backward(
        dense(grad_out),
        query=q,
        key=k,
        value=v,
        bias=_bias(launch),
        out=dense(attended.out),
        cu_seqlens_q=launch.offsets,
        cu_seqlens_k=launch.offsets,
        max_seqlen_q=launch.longest or q.shape[1],
        max_seqlen_k=launch.longest or k.shape[1],
        logsumexp=dense(lse),
        dropout_p=call.dropout,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=int(launch.causal),
        bias_requires_grad=call.bias_grad,
        scale=call.scale,
        num_splits_key=1 if call.deterministic and not is_rocm() else None,
    )
    return Gradients(*gradients)


def _generator(saved: Sequence[Tensor] | None, device: torch.device) -> Sequence[Tensor]:
    return saved or (torch.empty((), dtype=torch.int64, device=device if is_rocm() else "cpu"),) * 2


def _bias(launch: Launch) -> Tensor | None:
    (batch, rows, heads, _), mask = launch.q.shape, launch.mask
    return None if mask is None else efficient_bias(mask, mask.dtype, (batch, heads, rows, mask.shape[3]))


def _plain_lse(x: Tensor) -> Tensor:
    return operators.efficient_forward(x, x, x, None, None, None, None, None, 0.0, 0, True, scale=1.0)[1]
