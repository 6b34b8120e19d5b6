"""Torch's fused CPU operator, on `[batch, heads, tokens, size]`."""

from typing import Any

import torch

forward = torch._scaled_dot_product_flash_attention_for_cpu
backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def readable(*tensors: Any) -> list[Any]:
    """The operator assumes, and does not check, that the last axis is contiguous."""
    return [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in tensors]
