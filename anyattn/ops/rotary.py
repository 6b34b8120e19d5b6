"""Rotary position embedding: each pair of features `(a, b)` becomes `(a * cos - b * sin, a * sin + b * cos)`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.common import pages
from anyattn.backends.triton import kernels, runs_kernels
from anyattn.compat.modes import is_plain, is_transformed
from anyattn.compat.tensors import is_view
from anyattn.core.errors import KernelError
from anyattn.dispatch import launchers

_CACHED = 2**18  # elements for each thread


class Rotation(NamedTuple):
    """How to turn `[B, S, H, D]`. Features past `R` pass through."""

    cos: Tensor  # [positions, R / 2]
    sin: Tensor
    starts: int | Tensor  # token `s` of row `b` is at position `starts + s`, or `starts[b] + s`; all within the tables
    interleaved: bool  # pairs are (2m, 2m + 1), not (m, m + R / 2)
    inverse: bool = False


# Indices that split a tensor into `[B, S, H, D]` views, each with its rotation, or None to leave it as it is.
Parts = tuple[tuple[Any, Rotation | None], ...]


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The formula, for tables that broadcast to `[..., H, R / 2]`."""
    half = cos.shape[-1]
    a, b = _pairs(x, half, interleaved)
    pair = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(a * sin, b, cos)
    turned = torch.stack(pair, -1 if interleaved else -2).reshape(*pair[0].shape[:-1], 2 * half)
    return turned if 2 * half == x.shape[-1] else torch.cat([turned, x[..., 2 * half :]], -1)


def rotate(x: Tensor, parts: Parts, inplace: bool) -> Tensor:
    """Only x gets a gradient. In place, it flows through the returned tensor, so x may be a leaf or any view."""
    if torch.compiler.is_compiling() or is_transformed():
        out = torch.empty_like(x)
        for index, rotation in parts:
            out[index] = x[index] if rotation is None else _formula(x[index], rotation)
        if inplace:
            with torch.no_grad():
                x.detach().copy_(out.detach())
        return out
    if x.requires_grad and torch.is_grad_enabled():
        return _Rotate.apply(x, parts, inplace)
    return _write(x, parts, x if inplace else pages.huge(torch.empty_like(x)))


def _pairs(x: Tensor, half: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    if interleaved:
        return x[..., 0 : 2 * half : 2], x[..., 1 : 2 * half : 2]
    return x[..., :half], x[..., half : 2 * half]


def _tables(x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """The rows for x's tokens, in float32 at least."""
    starts, length, dtype = rotation.starts, x.shape[1], torch.promote_types(x.dtype, torch.float32)
    at = (
        starts[:, None] + torch.arange(length, device=x.device)
        if isinstance(starts, Tensor)
        else slice(starts, starts + length)
    )
    cos, sin = (table.detach()[at].to(dtype)[..., None, :] for table in (rotation.cos, rotation.sin))
    return cos, -sin if rotation.inverse else sin


def _formula(x: Tensor, rotation: Rotation) -> Tensor:
    return turn(x, *_tables(x, rotation), rotation.interleaved)


def _rotate_into_torch(out: Tensor, x: Tensor, rotation: Rotation) -> None:
    """The formula in three passes, over few enough tokens to stay in a CPU's cache, and in `out` if that can be."""
    cos, sin = _tables(x, rotation)
    half, direct, length = cos.shape[-1], out is not x and out.dtype == cos.dtype, x.shape[1]
    cos = cos.repeat_interleave(2, -1) if rotation.interleaved else torch.cat([cos, cos], -1)
    if 2 * half < x.shape[-1]:
        if out is not x:
            out[..., 2 * half :] = x[..., 2 * half :]
        x, out = x[..., : 2 * half], out[..., : 2 * half]
    step = max(1, _CACHED * torch.get_num_threads() * length // max(x.numel(), 1)) if x.is_cpu else length
    whole = x, out, cos, sin
    for source, target, own_cos, own_sin in [whole] if step >= length else zip(*(t.split(step, -3) for t in whole)):
        wide = source.to(cos.dtype)
        turned = torch.mul(wide, own_cos, out=target if direct else None)
        (a, b), (first, second) = (_pairs(one, half, rotation.interleaved) for one in (wide, turned))
        first.addcmul_(b, own_sin, value=-1)
        second.addcmul_(a, own_sin)
        if not direct:
            target.copy_(turned)


def _write(x: Tensor, parts: Parts, out: Tensor) -> Tensor:
    for index, rotation in parts:
        source = x if index is ... else x[index]
        target = source if out is x else out if index is ... else out[index]
        if rotation is None:
            target.copy_(source)
        elif x.dtype != torch.float64 and runs_kernels(x) and _by_kernel(target, source, rotation):
            continue
        elif is_plain(x):
            _rotate_into_torch(target, source, rotation)
        else:
            target.copy_(_formula(source, rotation))
    return out


def _by_kernel(out: Tensor, x: Tensor, rotation: Rotation) -> bool:
    try:
        launchers.run(kernels("rotary").rotate_into, x, None if out is x else out, *rotation)
    except KernelError:
        return False
    return True


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Parts, inplace: bool) -> Tensor:
        ctx.parts = parts
        if not inplace:
            return _write(x, parts, pages.huge(torch.empty_like(x)))
        if x.grad_fn is not None and not is_view(x):  # torch forbids marking a leaf, or a result of split or unbind
            ctx.mark_dirty(x)
            return _write(x, parts, x)
        data = x.data
        return _write(data, parts, data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        back = tuple((index, one and one._replace(inverse=not one.inverse)) for index, one in ctx.parts)
        return rotate(grad, back, False), None, None
