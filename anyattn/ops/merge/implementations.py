"""Each backend's merge of partial attention results."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.backends.triton import backend as triton
from anyattn.backends.triton import kernels
from anyattn.compat.modes import is_plain, is_transformed, needs_graph
from anyattn.core.errors import KernelError
from anyattn.dispatch import launchers

_MAX_HEAD_SIZE = 4096
_PARTS_AT_ONCE = 8  # the kernels unroll their parts, and take each one's strides as arguments


class MergeTraits(NamedTuple):
    """All that the choice of a backend for a merge may depend on."""

    device: torch.device
    dtype: torch.dtype  # of the merged output
    lse_dtype: torch.dtype
    head_size: int
    training: bool


def refusal(backend: Backend, traits: MergeTraits) -> str | None:
    if "merge" not in backend.operations:
        return "does not serve the merge operation"
    if reason := backend.unavailable():
        return reason
    if backend is triton:
        return _kernels_refusal(traits)
    if traits.training and backend.merge is not None and "training" not in backend.capabilities:
        return "does not support training"
    return None if traits.dtype in backend.dtypes else f"does not support {traits.dtype}"


def run(
    backend: Backend, outputs: Sequence[Tensor], lses: Sequence[Tensor], traits: MergeTraits
) -> tuple[Tensor, Tensor]:
    if backend.merge is not None:
        return backend.merge(outputs, lses)
    return (fused if backend is triton else formula)(outputs, lses, traits)


def _kernels_refusal(traits: MergeTraits) -> str | None:
    if traits.device.type != "cpu" and not triton.serves(traits.device):
        return f"cannot drive {traits.device}"
    if traits.device.type == "cpu" and not kernels("merge").INTERPRETED:
        return "needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if traits.device.type == "cpu" and traits.dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    if traits.lse_dtype == torch.float64:
        return "does not support float64"
    if not 0 < traits.head_size <= _MAX_HEAD_SIZE:
        return f"head size {traits.head_size} is not from 1 to {_MAX_HEAD_SIZE}"
    return None


def formula(outputs: Sequence[Tensor], lses: Sequence[Tensor], traits: MergeTraits) -> tuple[Tensor, Tensor]:
    """Plain torch, which autograd follows to any order and the compiler fuses."""
    stacked = torch.stack(list(lses)).to(traits.lse_dtype)
    # Where looking is free, parts with no empty row skip the passes that hide such rows.
    if stacked.is_cpu and is_plain(stacked) and not is_transformed() and math.isfinite(stacked.detach().sum()):
        weights, lse = _normalized(stacked)
        first, *rest = zip(outputs, weights.unsqueeze(-1).unbind())
        total = torch.mul(*first)
        for out, weight in rest:
            # The gradient of addcmul makes more passes than those of its two steps.
            total = total.add_(out * weight) if total.requires_grad else total.addcmul_(out, weight)
        return total.to(traits.dtype), lse
    empty = stacked.isinf()
    none = empty.all(0)
    weights, lse = _normalized(torch.where(none, 0, torch.where(empty, -math.inf, stacked)))
    hidden, weights = empty.unsqueeze(-1), torch.where(empty, 0, weights).unsqueeze(-1)
    total = torch.where(hidden[0], 0, outputs[0]) * weights[0]
    for n in range(1, len(outputs)):
        total = total.addcmul(torch.where(hidden[n], 0, outputs[n]), weights[n])
    return total.to(traits.dtype), torch.where(none, -math.inf, lse)


def _normalized(lses: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and log-sum-exp over the first axis. The gradient of torch's `logsumexp` loses digits to a large LSE."""
    row_max = lses.detach().amax(0)
    weights = (lses - row_max).exp_()
    row_sum = weights.sum(0)
    return weights / row_sum, row_max + row_sum.log()


def fused(outputs: Sequence[Tensor], lses: Sequence[Tensor], traits: MergeTraits) -> tuple[Tensor, Tensor]:
    if len(outputs) > _PARTS_AT_ONCE:
        groups = [slice(first, first + _PARTS_AT_ONCE) for first in range(0, len(outputs), _PARTS_AT_ONCE)]
        merged = [fused(outputs[group], lses[group], traits._replace(dtype=torch.float32)) for group in groups]
        return fused([out for out, _ in merged], [lse for _, lse in merged], traits)
    if traits.training:
        return _Merge.apply(traits, *outputs, *lses)
    return _launch(outputs, lses, traits)


def _launch(outputs: Sequence[Tensor], lses: Sequence[Tensor], traits: MergeTraits) -> tuple[Tensor, Tensor]:
    with suppress(KernelError):
        out, lse = launchers.run(kernels("merge").forward, *outputs, *lses, traits.dtype, traits.lse_dtype)
        return out, lse
    return formula(outputs, lses, traits)


def _halves(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traits: MergeTraits, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        ctx.traits = traits
        return _launch(*_halves(tensors), traits)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if not needs_graph(*grads):
            with suppress(KernelError):
                return None, *launchers.run(kernels("merge").backward, *grads, *tensors)
        return None, *torch.func.vjp(lambda *given: formula(*_halves(given), ctx.traits), *tensors)[1](grads)
