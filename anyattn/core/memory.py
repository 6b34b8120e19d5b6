"""Makes sure that a tensor's address leads to its values, before a kernel is given it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from anyattn.compat.tensors import is_pending_collective, is_traced_wrapper, is_wrapper, is_zeros


def with_memory(name: str, x: Tensor) -> Tensor:
    """x, or its values in memory, with its gradient. Raises TypeError for a tensor that has none to give."""
    if x.is_nested or x.layout is not torch.strided:
        kind = "a nested tensor; pass its values with a Packing" if x.is_nested else f"a {x.layout} tensor"
        raise TypeError(f"{name} must be an ordinary dense tensor, got {kind}")
    if torch.compiler.is_compiling():
        return x
    if type(x) is not Tensor and type(x) is not Parameter:
        if is_pending_collective(x):
            return _Wait.apply(x)
        if is_wrapper(x) and not is_traced_wrapper(x):
            raise TypeError(f"{name} must hold its own values, got a {type(x).__name__}: pass the tensor inside it")
    return x.clone() if x.is_neg() or is_zeros(x) else x


def savable(x: Tensor) -> Tensor:
    """Trainers score a batch under inference mode, then train on it with the same maps and masks."""
    return x.clone() if not torch.compiler.is_compiling() and x.is_inference() else x


class _Wait(torch.autograd.Function):
    """Autograd knows the collective's wrapper, and not the tensor inside it."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Tensor:
        return x.wait().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad
