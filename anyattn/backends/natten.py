"""NATTEN's fused neighbourhood kernels, through `na1d`, `na2d` and `na3d`."""

import importlib
import inspect
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.base import Backend, import_failure
from anyattn.compat.scopes import with_autograd
from anyattn.core.call import Attended, Call, Gradients, Traits
from anyattn.core.neighborhood_layout import Axis, Grid


class Natten(Backend):
    name = "natten"
    priority = 30
    operations = ("neighborhood",)
    capabilities = ("dense", "training")  # its backward drops the LSE's gradient
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    device_type = "cuda"  # elsewhere it falls back to flex attention with a whole score matrix

    def unavailable(self) -> str | None:
        if failure := import_failure("natten"):
            return failure
        natten = importlib.import_module("natten")
        if not hasattr(natten, "na2d") or "return_lse" not in inspect.signature(natten.na2d).parameters:
            return f"natten {natten.__version__} cannot return the LSE; upgrade it"
        return None if natten.HAS_LIBNATTEN else "natten was installed without its kernels (libnatten)"

    def constraints(self, traits: Traits) -> Iterator[str]:
        if traits.device.type != self.device_type:
            yield f"needs a CUDA tensor, got one on {traits.device}"
        if traits.head_size % 8 or traits.value_size % 8:
            yield f"head sizes {traits.head_size} and {traits.value_size} must be multiples of 8"
        if not traits.positive_scale:
            yield "scale must be positive"  # it reads 0 as the default
        if traits.deterministic and traits.training:
            yield "its backward is not deterministic"

    def forward(self, call: Call) -> Attended:
        assert call.neighborhood is not None
        grids, axes = call.neighborhood.grids, call.neighborhood.axes
        sizes = [math.prod(grid) for grid in grids]
        samples = zip(grids, sizes, *(x.split(sizes, 1) for x in (call.q, call.k, call.v)))
        results = [_sample(q, k, v, grid, axes, call.scale) for grid, size, q, k, v in samples if size]
        return Attended(*(results[0] if len(results) == 1 else (torch.cat(parts, 1) for parts in zip(*results))))

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        """NATTEN's backward is public only through autograd, so the forward runs again."""
        with with_autograd(), torch.enable_grad():
            q, k, v = (x.detach().requires_grad_() for x in (call.q, call.k, call.v))
            out = self.forward(call._replace(q=q, k=k, v=v)).out
            return Gradients(*torch.autograd.grad(out, (q, k, v), grad_out, materialize_grads=True))


def _sample(q: Tensor, k: Tensor, v: Tensor, grid: Grid, axes: tuple[Axis, ...], scale: float) -> tuple[Tensor, Tensor]:
    """One sample `[B, tokens, H, D]`. NATTEN needs windows of 2 or more, so the other axes join the batch."""
    wide = [at for at, axis in enumerate(axes) if min(axis.window, grid[at]) > 1]
    if not wide:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return v, (q.float() * k.float()).sum(-1) * scale
    narrow = [at + 1 for at in range(len(grid)) if at not in wide]
    front = list(range(1, len(narrow) + 1))
    q, k, v = (x.unflatten(1, grid).movedim(narrow, front) for x in (q, k, v))
    results = getattr(importlib.import_module("natten"), f"na{len(wide)}d")(
        *(x.flatten(0, len(narrow)) for x in (q, k, v)),
        kernel_size=tuple(min(axes[at].window, grid[at]) for at in wide),
        stride=tuple(min(axes[at].stride, grid[at]) for at in wide),
        dilation=tuple(axes[at].dilation for at in wide),
        is_causal=tuple(axes[at].causal for at in wide),
        scale=scale,
        return_lse=True,
    )
    out, lse = (
        x.unflatten(0, q.shape[: len(narrow) + 1]).movedim(front, narrow).flatten(1, len(grid)) for x in results
    )
    return out, lse


backend = Natten()
