"""Torch's attention function, the switches that choose its kernel, and those kernels with their own autograd."""

from typing import Any

import torch
from torch import _C, Tensor

# Not `F.scaled_dot_product_attention`, which may be patched to lead to ours.
TORCH_SDPA = _C._nn.scaled_dot_product_attention


def switches(on_cpu: bool) -> tuple[Any, ...]:
    """What `torch.nn.attention.sdpa_kernel` sets."""
    enabled = _C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled(), _C._get_cudnn_sdp_enabled()
    return enabled, _C._get_math_sdp_enabled(), on_cpu or tuple(_C._get_sdp_priority_order())


def chosen_kernel(*arguments: Any) -> int:
    """The value of the `SDPBackend` that torch's function would run on its eight arguments."""
    return torch._fused_sdp_choice(*arguments[:6], enable_gqa=arguments[7])


def flash(query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, scale: float | None) -> Tensor:
    return torch._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout_p: float, is_causal: bool, scale: Any
) -> Tensor:
    """bias: `[B, H, Sq, Sk]`, with each row on a 16-byte boundary."""
    inputs = query, key, value, bias
    needs_lse = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in inputs])
    return torch._scaled_dot_product_efficient_attention(*inputs, needs_lse, dropout_p, is_causal, scale=scale)[0]


def causal_bias_as_mask(bias: Any, device: torch.device) -> Tensor:
    return bias._materialize(device)
