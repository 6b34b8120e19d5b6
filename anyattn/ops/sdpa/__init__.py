"""`sdpa`: torch's attention function, on every backend."""

from torch import Tensor

from anyattn.dispatch.sdpa.arguments import call_torch, only_torch_serves
from anyattn.platforms.selection import platform_for


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on the fastest backend.

    query: `[..., Sq, D]`, key: `[..., Sk, D]`, value: `[..., Sk, Dv]` -> `[..., Sq, Dv]`. Leading axes broadcast.
    Nested tensors and subclasses such as DTensor go to torch.

    Args:
        attn_mask: bool (True takes part), float (added to the scores) or a CausalBias; it broadcasts to
            `[..., Sq, Sk]`.
        dropout_p: the share of weights to drop, in eval mode too.
        is_causal: query `i` sees keys `j <= i`. That is top-left, where `attention`'s `causal=True` is bottom-right.
        scale: the factor on `q.k`, by default `D ** -0.5`.
        enable_gqa: on axis -3, the key's heads and the value's need only divide the query's.
    """
    if type(query) is not Tensor and only_torch_serves(query, key, value, attn_mask):
        return call_torch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    platform = platform_for(query.device)
    return platform.sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
