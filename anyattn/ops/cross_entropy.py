"""Cross-entropy that never holds a float32 copy of the logits.

With `z = scale * logits` and a row's smoothed label `p`, the loss is `mass * lse(z) - target`, where `mass = sum(p)`
and `target = sum(p * z)`. Both add up over shards of the vocabulary. The mass is 1 unless the label is outside it.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.backends.common import pages
from anyattn.backends.common.exponential import exp_
from anyattn.backends.triton import kernels, runs_kernels
from anyattn.compat.modes import is_plain
from anyattn.compat.tensors import bare_apply
from anyattn.core.errors import KernelError
from anyattn.core.integers import on_host
from anyattn.dispatch import launchers


class Labelling(NamedTuple):
    scale: float
    on_label: float  # what `p` adds at the label
    on_each: float  # and at every class
    ignore_index: int
    first_class: int  # of this shard


def statistics_torch(logits: Tensor, labels: Tensor, lse: Tensor | None, how: Labelling) -> tuple[Tensor, ...]:
    """`[3, N]`: lse, mass and target, all 0 in ignored rows; and the losses and z-losses without a z-loss."""
    dtype, classes = torch.promote_types(logits.dtype, torch.float32), logits.shape[1]
    column, here = _columns(labels, classes, how)
    target = torch.where(here, logits.gather(1, column[:, None])[:, 0].to(dtype), 0) * (how.scale * how.on_label)
    if how.on_each:
        target += torch.cat([logits[rows].sum(1, dtype=dtype) for rows in _chunks(logits)]) * (how.scale * how.on_each)
    if lse is None:
        lse = torch.cat([_lse(_scaled(logits[rows], dtype, how)) for rows in _chunks(logits)])
    mass = here.to(dtype) * how.on_label + classes * how.on_each
    statistics = torch.where(labels == how.ignore_index, 0, torch.stack([lse.to(dtype), mass, target]))
    return statistics, _losses(statistics), torch.zeros_like(mass)


def _losses(statistics: Tensor) -> Tensor:
    lse, mass, target = statistics
    return mass * lse - target


def gradient_torch(
    out: Tensor, logits: Tensor, labels: Tensor, grad: Tensor, statistics: Tensor, how: Labelling
) -> None:
    """Writes `grad * scale * (mass * softmax(z) - p)` to `out`, which may be `logits`."""
    lse, mass, _ = statistics
    column, here = _columns(labels, logits.shape[1], how)
    ignored, grad = labels == how.ignore_index, grad * how.scale
    on_softmax, on_label, on_each = (
        (grad * mass)[:, None],
        (grad * here * -how.on_label)[:, None],
        grad[:, None] * how.on_each,
    )
    direct = out.dtype == lse.dtype and is_plain(out) and is_plain(grad)
    for rows in _chunks(logits):
        part = torch.sub(_scaled(logits[rows], lse.dtype, how), lse[rows, None], out=out[rows] if direct else None)
        exp_(part).mul_(on_softmax[rows]).scatter_add_(1, column[rows, None], on_label[rows])
        if how.on_each:
            part -= on_each[rows]
        if not direct:
            out[rows] = part
    if on_host(ignored):
        out.index_fill_(0, ignored.nonzero()[:, 0], 0)
    else:
        out.masked_fill_(ignored[:, None], 0)


def _columns(labels: Tensor, classes: int, how: Labelling) -> tuple[Tensor, Tensor]:
    local = labels.long() - how.first_class
    column = local.clamp(0, classes - 1)
    return column, column == local


def _lse(z: Tensor) -> Tensor:
    """`logsumexp`, in fewer and faster passes than torch's. A shard's row may be all -inf."""
    top = z.amax(1).clamp_(min=torch.finfo(z.dtype).min)
    return exp_(z - top[:, None]).sum(1).log_().add_(top)


def _scaled(logits: Tensor, dtype: torch.dtype, how: Labelling) -> Tensor:
    return logits.to(dtype) if how.scale == 1 else logits.to(dtype) * how.scale


def _chunks(logits: Tensor) -> Iterator[slice]:
    """A CPU wants them in cache, an accelerator wants few launches, and a compiler fuses the whole."""
    if torch.compiler.is_compiling():
        return iter([slice(None)])
    step = max(1, (2**19 if logits.is_cpu else 2**26) // logits.shape[1])
    return (slice(first, first + step) for first in range(0, max(logits.shape[0], 1), step))


def _run_pass(name: str, by_torch: Callable[..., Any], logits: Tensor, *arguments: Any) -> Any:
    """The kernel of that name, or its twin. The last argument is the labelling."""
    if logits.dtype != torch.float64 and runs_kernels(logits):
        with suppress(KernelError):
            return launchers.run(getattr(kernels("cross_entropy"), name), *arguments[:-1], *arguments[-1])
    return by_torch(*arguments)


class CrossEntropy(torch.autograd.Function):
    """logits `[N, V]`, labels `[N]` -> losses and the z-losses within them, both `[N]`."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        lse: Tensor | None,
        how: Labelling,
        z_scale: float,
        inplace: bool,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        statistics, losses, z_losses = _run_pass("statistics", statistics_torch, logits, logits, labels, lse, how)
        if group is not None:
            shards = [torch.empty_like(statistics) for _ in range(group.size())]
            dist.all_gather(shards, statistics, group=group)
            stacked = torch.stack(shards)
            statistics = stacked.sum(0)
            statistics[0] = torch.where(labels == how.ignore_index, 0, stacked[:, 0].logsumexp(0))
            losses = _losses(statistics)
        if z_scale:
            lse, mass, target = statistics
            z_losses = z_scale * lse.square()
            losses, statistics = losses + z_losses, torch.stack([lse, mass + 2 * z_scale * lse, target])
        ctx.save_for_backward(logits, labels, statistics)
        ctx.how, ctx.inplace = how, inplace
        ctx.mark_non_differentiable(z_losses)
        return losses, z_losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        compiling = torch.compiler.is_compiling()
        if torch.is_grad_enabled() and not compiling:
            raise RuntimeError("cross_entropy_loss has no higher derivatives; use torch.nn.functional.cross_entropy")
        logits, labels, statistics = ctx.saved_tensors
        inplace = ctx.inplace and not compiling and 0 not in logits.stride()
        out = logits.detach() if inplace else pages.huge(torch.empty_like(logits))
        _run_pass("gradient", gradient_torch, logits, out, logits, labels, grad, statistics, ctx.how)
        if inplace:  # whatever else saved the logits must fail, not read their gradient
            torch.autograd.graph.increment_version(logits)
        return out, *[None] * 6


_apply = bare_apply(CrossEntropy)


def cross_entropy(logits: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `CrossEntropy.forward`."""
    return _apply(logits, *others) if is_plain(logits) else CrossEntropy.apply(logits, *others)
