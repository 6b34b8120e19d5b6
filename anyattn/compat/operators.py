"""Torch's private operators: those behind `scaled_dot_product_attention`, which alone give and take the LSE."""

import functools

import torch

_aten = torch.ops.aten

flash_forward = _aten._flash_attention_forward.default
flash_backward = _aten._flash_attention_backward.default
efficient_forward = _aten._efficient_attention_forward.default
efficient_backward = _aten._efficient_attention_backward.default
cudnn_forward = torch._scaled_dot_product_cudnn_attention
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
cpu_forward = torch._scaled_dot_product_flash_attention_for_cpu
cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
CPU_TAKES_GROUPED_HEADS = torch.__version__ >= "2.9"

softmax_backward = torch._softmax_backward_data


def onednn_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


@functools.cache
def onednn_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
