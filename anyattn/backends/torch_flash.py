"""The FlashAttention-2 inside torch, dense and packed, on CUDA and ROCm."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.common.flash_family import FlashFamily
from anyattn.backends.common.torch_gpu import GpuBackend, is_rocm, lse_unit, scaled
from anyattn.compat import operators
from anyattn.core.call import Attended, Call, Gradients, Traits


class TorchFlash(GpuBackend, FlashFamily):
    name = "torch_flash"
    priority = 50
    kernel = SDPBackend.FLASH_ATTENTION
    capabilities = ("dense", "packed", "training", "causal", "window", "sinks", "dropout", "lse_grad")
    own_dropout = True
    blind_lse = math.inf

    def constraints(self, traits: Traits) -> Iterator[str]:
        reasons = list(super().constraints(traits))
        yield from reasons
        if is_rocm() and (traits.window or (traits.causal and not traits.square)):
            yield "its ROCm builds differ on windows, and on the diagonal when queries and keys differ in number"
        elif traits.window and not traits.causal and not traits.square:
            yield "bounds a window's right side wrongly when queries outnumber keys"
        if traits.deterministic and traits.training:
            yield "its backward is not deterministic"
        if traits.layout == "packed" and not reasons and not _packs_its_lse(traits.device):
            yield "pads the LSE of packed sequences in this build of torch"

    def run(self, call: Call, offsets: dict[str, Any]) -> Attended:
        out, lse, *generator, _ = operators.flash_forward(
            call.q, call.k, call.v, *_sequences(call, offsets), call.dropout, call.right == 0, False, **_options(call)
        )
        return Attended(out, scaled(lse, lse_unit(lse.device, _lse)), generator if call.dropout > 0 else None)

    def run_backward(self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor) -> Gradients:
        out, lse, generator = attended
        gradients = operators.flash_backward(
            *(grad_out, call.q, call.k, call.v, out, scaled(lse, 1 / lse_unit(lse.device, _lse))),
            *(*_sequences(call, offsets), call.dropout, call.right == 0),
            *(generator or (out.new_empty(2, dtype=torch.uint64),) * 2),
            **_options(call),
        )
        return Gradients(*gradients)


def _sequences(call: Call, offsets: dict[str, Any]) -> tuple[Any, ...]:
    if not offsets:
        return None, None, call.q.shape[1], call.k.shape[1]
    return offsets["cu_seqlens_q"], offsets["cu_seqlens_k"], offsets["max_seqlen_q"], offsets["max_seqlen_k"]


def _options(call: Call) -> dict[str, Any]:
    return {"scale": call.scale, "window_size_left": call.left, "window_size_right": call.right or None}


def _lse(x: Tensor, offsets: Tensor | None = None) -> Tensor:
    length = x.shape[-3]
    return operators.flash_forward(x, x, x, offsets, offsets, length, length, 0.0, False, False)[1]


@functools.cache
def _packs_its_lse(device: torch.device) -> bool:
    """Whether a packed call's LSE is `[H, T]`. Some ROCm builds give `[sequences, H, longest]`."""
    x = torch.zeros(32, 3, 64, dtype=torch.float16, device=device)
    return _lse(x, torch.arange(0, 33, 16, dtype=torch.int32, device=device)).shape == (3, 32)


backend = TorchFlash()
