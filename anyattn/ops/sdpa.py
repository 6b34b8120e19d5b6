"""`sdpa`: torch's attention function, on every backend."""

from torch import Tensor

from anyattn.core.sdpa import only_torch_serves, restore, translate
from anyattn.ops.attention import attend
from anyattn.platforms.sdpa import torch_sdpa


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`[..., Sq, D]`, `[..., Sk, D]`, `[..., Sk, Dv]` -> `[..., Sq, Dv]`, as torch's function."""
    if only_torch_serves(query, key, value, attn_mask) or not (query.numel() and key.numel() and value.numel()):
        return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    call, leading = translate(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return restore(attend(call)[0], leading)
