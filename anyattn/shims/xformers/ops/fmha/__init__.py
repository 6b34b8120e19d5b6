"""`xformers.ops.fmha`."""

from typing import Any

import torch
from torch import Tensor

from anyattn.ops.attention import attention
from anyattn.shims.xformers.ops.fmha import attn_bias
from anyattn.shims.xformers.ops.fmha.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """query: `[B, Sq, H, D]`; key: `[B, Sk, H, D]`; value: `[B, Sk, H, Dv]` -> `[B, Sq, H, Dv]`.

    The head axis may be missing, or be two, `[..., G, H, D]`. Keys that are expanded along `H` are not copied.

    Args:
        attn_bias: an `AttentionBias`, or a float tensor `[B, H, Sq, Sk]`, with the same head axes, that is added.
        p: the share of weights to drop.
        op: xformers' choice of kernel. It is not read.
        output_dtype: if wider than the inputs', attention is computed in it.
    """
    ranks = [getattr(x, "ndim", type(x).__name__) for x in (query, key, value)]
    if ranks not in ([3] * 3, [4] * 3, [5] * 3):
        raise ValueError(f"query, key and value must all be tensors of rank 3, 4 or 5, got {ranks}")
    if attn_bias is not None and not isinstance(attn_bias, (Tensor, AttentionBias)):
        raise TypeError(f"attn_bias must be a tensor or one of this shim's biases, got {type(attn_bias).__name__}")
    options = attn_bias._options(query.device) if isinstance(attn_bias, AttentionBias) else {"bias": attn_bias}
    q, k, v, options["bias"] = _with_one_head_axis(query, key, value, options.get("bias"))
    if output_dtype is not None:
        q, k, v = (x.to(torch.promote_types(x.dtype, output_dtype)) for x in (q, k, v))
    if isinstance(attn_bias, BlockDiagonalMask):
        attn_bias.q_seqinfo._check("query", q)
        attn_bias.k_seqinfo._check("key", k)
        q, k, v = (x.squeeze(0) for x in (q, k, v))
    out = attention(q, k, v, scale=scale, dropout=p, **options)
    # Callers view the result in other shapes.
    return out.to(output_dtype or out.dtype).contiguous().view(*query.shape[:-1], value.shape[-1])


@torch.no_grad()
def memory_efficient_attention_forward(*arguments: Any, **options: Any) -> Tensor:
    """`memory_efficient_attention` without a gradient."""
    return memory_efficient_attention(*arguments, **options)


def _with_one_head_axis(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Any]:
    if q.dim() == 3:
        return (
            q[:, :, None],
            k[:, :, None],
            v[:, :, None],
            bias if bias is None or bias.dim() > 3 else bias.unsqueeze(-3),
        )
    if q.dim() == 4:
        return q, k, v, bias
    if k.stride(3) == v.stride(3) == 0:
        k, v = k[:, :, :, :1], v[:, :, :, :1]
    if bias is not None and bias.dim() == 5:
        bias = bias.expand(-1, *q.shape[2:4], -1, -1).flatten(1, 2)
    return q.flatten(2, 3), k.flatten(2, 3), v.flatten(2, 3), bias
