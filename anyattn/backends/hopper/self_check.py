"""Gluon changes between Triton releases, so on a new one the kernels are compared with the portable ones before use."""

import functools
from typing import Any

import torch
import triton

from anyattn.backends.base import Backend
from anyattn.backends.triton import backend as portable
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call, Traits
from anyattn.core.dropout import draw_noise
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.kernels.launch import TRITON_VERSION, cdiv

_RUN_ON_HARDWARE = ((3, 6),)
_LENGTHS = [400, 150]  # enough tiles for a first, a middle and a last one
_TOLERANCE = 2e-2


def has_run_on_hardware() -> bool:
    return TRITON_VERSION in _RUN_ON_HARDWARE


def _example(traits: Traits, shared: bool) -> tuple[Call, torch.Tensor]:
    """A small call that compiles to the same kernels, and a gradient for its output.

    With `shared`, queries share the mask and heads share a fixed bias. Other kernels run those.
    """
    generator = torch.Generator(traits.device).manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=traits.device, dtype=traits.dtype)

    tokens: tuple[int, ...] = (sum(_LENGTHS),)
    options: dict[str, Any] = {name: getattr(traits, name) for name in ("left", "right", "top_left", "training")}
    if traits.layout == "dense":
        tokens = (1, traits.k_length - 30 if traits.k_length else tokens[0])
    else:
        packing = Packing.from_lengths(_LENGTHS)
        if traits.tree:
            packing = Packing.from_groups(_LENGTHS[:1], [_LENGTHS[1:]])
        options["packing"] = options["kv_packing"] = packing.snapshot(traits.device)
    if traits.mask:
        options["mask"] = draw(1, 1, 1 if shared else tokens[-1], tokens[-1]) > 0
    if traits.block_mask:
        blocks = cdiv(tokens[-1], 128)
        options["block_mask"] = BlockMask(draw(1, 1, blocks, blocks) > -0.5, 128)
    options["softcap"], options["sinks"] = 5.0 if traits.softcap else None, draw(traits.heads) if traits.sinks else None
    q, grad_out = (draw(*tokens, traits.heads, size) for size in (traits.head_size, traits.value_size))
    k, v = (draw(*tokens, traits.kv_heads, size) for size in (traits.head_size, traits.value_size))
    if traits.bias:
        shape = (1, 1) if traits.key_bias else (1 if shared and not traits.bias_grad else traits.heads, tokens[-1])
        options["bias"], options["bias_grad"] = draw(1, *shape, tokens[-1]), traits.bias_grad
    if traits.alibi_slopes:
        options["alibi_slopes"] = draw(1, traits.heads).float().abs() / 16
    if traits.dropout:
        with torch.random.fork_rng([traits.device] if traits.device.type == "cuda" else []):
            options["dropout"], options["noise"] = 0.25, draw_noise(q, k)
    call = Call(q, k, v, traits.head_size**-0.5, **options)
    if traits.tree:
        roots, ranges, positions = options["packing"].as_ranges(len(k))
        call = call._replace(packing=roots, kv_packing=roots, ranges=ranges, positions=positions)
    elif traits.ranges:
        call = call._replace(ranges=RangeMask.from_blocks(torch.arange(tokens[-1]) // 100 - 1).ranges_for(q))
    return call, grad_out


def _errors(hopper: Backend, traits: Traits, shared: bool) -> list[float]:
    (call, grad_out), results = _example(traits, shared), []
    for backend in (hopper, portable):
        attended = backend.forward(call)
        gradients = backend.backward(call, attended, grad_out, None)[:4] if traits.training else ()
        results.append([x.float() for x in (attended.out, *gradients) if x is not None])
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(*results)]


@functools.cache
def disagreement(hopper: Backend, traits: Traits) -> str | None:
    """Why the kernels for this class of call cannot be trusted, or None."""
    has_two_forms = traits.mask or (traits.bias and not (traits.key_bias or traits.bias_grad))
    try:
        with torch.no_grad():
            errors = [error for shared in range(1 + has_two_forms) for error in _errors(hopper, traits, bool(shared))]
    except Exception as error:  # a compiler can raise anything
        cause = str(error).strip().rpartition("\n")[2]
        return f"does not run on Triton {triton.__version__}: {type(error).__name__}: {cause}"
    if not all(error <= _TOLERANCE for error in errors):
        return f"disagrees with the triton backend on Triton {triton.__version__}: relative errors {errors}"
    return None
