"""`sdpa`: torch's attention function, on every backend."""

from torch import Tensor

from anyattn.dispatch.sdpa.arguments import Arguments, call_torch, only_torch_serves, restore, translate
from anyattn.dispatch.sdpa.handoff import repeat, serve
from anyattn.ops.attention import attend
from anyattn.ops.operators import is_traced
from anyattn.platforms.selection import platform_for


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
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    if served := repeat(arguments):
        return served[0]
    return call_torch(*arguments) if only_torch_serves(query, key, value, attn_mask) else routed(arguments)[0]


def routed(arguments: Arguments) -> tuple[Tensor, str]:
    """The output and the route of a call on plain tensors. A traced operator chooses its backend when it runs."""
    if not is_traced(arguments[0]):
        return serve(platform_for(arguments[0].device), arguments)
    call, leading = translate(*arguments)
    return restore(attend(call)[0], leading), "traced"
