"""One differentiable gather of rows, in which index -1 means zeros. It pads and unpads, and gives both gradients."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from anyattn.backends import triton
from anyattn.backends.triton import kernels
from anyattn.compat.modes import is_plain, is_transformed
from anyattn.compat.tensors import bare_apply
from anyattn.core.errors import KernelError
from anyattn.core.memory import savable
from anyattn.dispatch.padding import host_rows
from anyattn.dispatch.padding.host_rows import INDEXABLE


def gather(x: Tensor, axes: int, index: Tensor, inverse: Tensor | None) -> Tensor:
    """Rows of x, whose first `axes` axes count as one: `[*rows, ...]` -> `[*index.shape, ...]`.

    `index` is int64, contiguous and in range. `inverse`, shaped `rows`, names where each row went, or -1; it makes the
    gradient a gather too. Without it a row may be read many times, and its gradients add up.
    """
    training = x.requires_grad and torch.is_grad_enabled()
    if is_plain(x):
        return _apply_gather(x, axes, index, inverse, True) if training else _move(x, axes, index, inverse)
    if training and not is_transformed():
        return _Gather.apply(x, axes, index, inverse, False)
    return _formula(x, axes, index)


def _formula(x: Tensor, axes: int, index: Tensor) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
    if not is_compiling():  # compilers fuse a pad, but torch 2.7 cannot pad empty rows
        return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])[index]
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, 1))[index]


def _move(x: Tensor, axes: int, index: Tensor, inverse: Tensor | None) -> Tensor:
    """`gather` of a plain tensor, without autograd."""
    if x.numel() == 0 or index.numel() == 0:
        return x.new_zeros(index.shape + x.shape[axes:])
    if triton.backend.serves(x.device):
        try:
            return kernels("rows").gather_rows(x, axes, index)
        except KernelError:
            pass
    if x.is_cpu:
        return host_rows.gather_rows(x, axes, index, inverse)
    rows = x if x.dtype in INDEXABLE or x.is_complex() else x.view(getattr(torch, f"int{8 * x.element_size()}"))
    out = rows.flatten(0, axes - 1)[index.clamp(min=0)]
    out.masked_fill_((index < 0)[(..., *[None] * (x.dim() - axes))], 0)
    return out if rows is x else out.view(x.dtype)


def _add_up(grad: Tensor, index: Tensor, shape: torch.Size) -> Tensor:
    """The gradient of a gather that has no inverse, summed in float32 at least."""
    count, trailing = math.prod(shape), grad.shape[index.dim() :]
    rows = grad.reshape(index.numel(), *trailing).to(torch.promote_types(grad.dtype, torch.float32))
    index = index.flatten()
    # Holes add zeros all over, since on a GPU they would queue for a single spare row.
    spread = torch.where(index < 0, torch.arange(index.shape[0], device=index.device) % (count + 1), index)
    rows = rows.masked_fill((index < 0).view(-1, *[1] * len(trailing)), 0)
    total = rows.new_zeros((count + 1, *trailing)).index_add(0, spread, rows)
    return total[:count].to(grad.dtype).reshape(*shape, *trailing)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axes: int, index: Tensor, inverse: Tensor | None, plain: bool) -> Tensor:
        out = _move(x, axes, index, inverse) if plain else _formula(x, axes, index)
        ctx.save_for_backward(savable(index), None if inverse is None else savable(inverse))
        if inverse is None:
            ctx.rows = x.shape[:axes]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, inverse = ctx.saved_tensors
        if inverse is None:
            return _add_up(grad, index, ctx.rows), None, None, None, None
        return gather(grad, index.dim(), inverse, index), None, None, None, None


_apply_gather = bare_apply(_Gather)
