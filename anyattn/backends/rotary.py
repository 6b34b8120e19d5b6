"""Rotary position embedding: each pair of features `(a, b)` becomes `(a * cos - b * sin, a * sin + b * cos)`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.rows import is_plain, kernels, runs_kernels
from anyattn.core.modes import is_transformed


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
    return _write(x, parts, x if inplace else torch.empty_like(x))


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
    """The formula without its stacked copy, and with no temporary where `out` can hold the products."""
    cos, sin = _tables(x, rotation)
    half, direct = cos.shape[-1], out is not x and out.dtype == cos.dtype
    (a, b), (out_a, out_b) = (_pairs(one, half, rotation.interleaved) for one in (x, out))
    first, second = torch.mul(a, cos, out=out_a if direct else None), torch.mul(a, sin, out=out_b if direct else None)
    torch.addcmul(first, b, sin, value=-1, out=out_a)
    torch.addcmul(second, b, cos, out=out_b)
    if out is not x and 2 * half < x.shape[-1]:
        out[..., 2 * half :] = x[..., 2 * half :]


def _write(x: Tensor, parts: Parts, out: Tensor) -> Tensor:
    for index, rotation in parts:
        source = x if index is ... else x[index]
        target = source if out is x else out if index is ... else out[index]
        if rotation is None:
            target.copy_(source)
        elif x.dtype != torch.float64 and runs_kernels(x):
            kernels("rotary").rotate_into(target, source, *rotation)
        elif is_plain(x):
            _rotate_into_torch(target, source, rotation)
        else:
            target.copy_(_formula(source, rotation))
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Parts, inplace: bool) -> Tensor:
        ctx.parts = parts
        if not inplace:
            return _write(x, parts, torch.empty_like(x))
        if x.grad_fn is not None and not x._is_view():  # torch forbids marking a leaf, or a result of split or unbind
            ctx.mark_dirty(x)
            return _write(x, parts, x)
        data = x.data
        return _write(data, parts, data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        back = tuple((index, one and one._replace(inverse=not one.inverse)) for index, one in ctx.parts)
        return rotate(grad, back, False), None, None
