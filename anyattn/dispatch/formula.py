"""Attention through plain torch operations, which autograd and the transforms follow to any order."""

from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import without_autocast
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import is_transformed
from anyattn.core.call import Attended, Call, Gradients


def is_needed(call: Call) -> bool:
    """Whether the call wants derivatives or batching that no backend's own backward gives."""
    return is_transformed() or (
        call.alibi_slopes is not None and call.alibi_slopes.requires_grad and torch.is_grad_enabled()
    )


def attend(call: Call) -> tuple[Tensor, Tensor]:
    return without_autocast(reference.forward, call)[:2]


def backward(call: Call, attended: Attended | None, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    """Gradients that can be differentiated again."""
    names = [name for name in Gradients._fields if getattr(call, name) is not None]

    def of_inputs(*inputs: Any) -> tuple[Tensor, Tensor]:
        return attend(call._replace(**dict(zip(names, inputs))))

    (_, lse), pull_back, *_ = torch.func.vjp(of_inputs, *(getattr(call, name) for name in names))
    return Gradients(**dict(zip(names, pull_back((grad_out, torch.zeros_like(lse) if grad_lse is None else grad_lse)))))
