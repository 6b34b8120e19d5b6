"""Torch's fused CPU operator, on `[batch, heads, tokens, size]`."""

from typing import Any

import torch
from torch import Tensor

from anyattn.compat import operators

forward, backward = operators.cpu_forward, operators.cpu_backward


def readable(*tensors: Any) -> list[Any]:
    """The operator assumes, and does not check, that the last axis is contiguous."""
    return [x if x is None or x.stride()[-1] == 1 else x.contiguous() for x in tensors]


def repeats(batch: int, heads: int, kv_heads: int) -> int:
    """How often to repeat each key head. The operator's backward gives each thread whole ones."""
    return 1 if operators.CPU_TAKES_GROUPED_HEADS and batch * kv_heads >= torch.get_num_threads() else heads // kv_heads


def repeated(x: Tensor, times: int) -> Tensor:
    """A single head is repeated as a view."""
    return x if times == 1 else x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)
