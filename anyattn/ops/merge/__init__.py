"""Merging the results of attention over different keys."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import is_plain
from anyattn.core.memory import with_memory
from anyattn.dispatch import cache, routing
from anyattn.ops.merge import implementations
from anyattn.platforms.selection import platform_for


def merge_attention(
    outputs: Iterable[Tensor], lses: Iterable[Tensor], *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Attention over the union of disjoint sets of keys, from each set's result. It is differentiable.

    outputs: one or more `[..., D]`, lses: as many `[...]`, as `return_lse=True` gives them -> `[..., D]` and `[...]`.

    A part is empty for a query where its LSE is infinite (flash-attn gives `+inf` there), and its output, even NaN, is
    then ignored. Where all are empty the output is 0 and the LSE `-inf`. Outputs of different dtypes are promoted.
    """
    outputs, lses = _tensors("outputs", outputs), _tensors("lses", lses)
    traits = _describe(outputs, lses)
    if not is_plain(outputs[0]) or outputs[0].is_meta:
        return implementations.formula(outputs, lses, traits)
    return implementations.run(_route(traits, backend), outputs, lses, traits)


def _tensors(name: str, values: Any) -> list[Tensor]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of tensors, got {type(values).__name__}")
    values = list(values)
    for value in values:
        if not isinstance(value, Tensor) or value.dtype not in reference.dtypes:
            raise TypeError(f"{name} must hold floating-point tensors, got {getattr(value, 'dtype', type(value))}")
    return [with_memory(name, x) for x in values]


def _describe(outputs: list[Tensor], lses: list[Tensor]) -> implementations.MergeTraits:
    if not outputs or len(outputs) != len(lses):
        raise ValueError(f"outputs and lses must hold as many parts, at least one, got {len(outputs)} and {len(lses)}")
    shape, device, dtype, lse_dtype = outputs[0].shape, outputs[0].device, outputs[0].dtype, torch.float32
    for n, (out, lse) in enumerate(zip(outputs, lses)):
        if out.shape != shape or not shape:
            raise ValueError(f"outputs must share one shape [..., D], got {tuple(shape)} and {tuple(out.shape)}")
        if lse.shape != shape[:-1]:
            raise ValueError(f"lses[{n}] must be shaped out.shape[:-1] = {tuple(shape[:-1])}, got {tuple(lse.shape)}")
        if out.device != device or lse.device != device:
            raise ValueError(f"every part must be on {device}, got {out.device} and {lse.device} for part {n}")
        if out.dtype != dtype:
            dtype = torch.promote_types(dtype, out.dtype)
        if torch.float64 in (out.dtype, lse.dtype):
            lse_dtype = torch.float64
    training = torch.is_grad_enabled() and any([x.requires_grad for x in outputs + lses])
    return implementations.MergeTraits(device, dtype, lse_dtype, shape[-1], training)


def _route(traits: implementations.MergeTraits, name: str | None) -> Backend:
    if (backend := cache.entries.get((traits, name))) is None:
        candidates = platform_for(traits.device).backends
        route = routing.choose(
            candidates, traits.device, "merge", lambda one: implementations.refusal(one, traits), name=name
        )
        # Plain torch merges at a fair speed, so an accelerator without Triton gets no warning.
        backend = cache.keep((traits, name), routing.resolve(route, traits, False))
    return backend
