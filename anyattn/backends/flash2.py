"""flash-attn 2.7 or later: its CUDA build, and ROCm's builds on Composable Kernel and on Triton."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import import_failure
from anyattn.backends.common.flash_family import FlashFamily, band, new_gradients
from anyattn.core.call import Attended, Call, Gradients, Traits

_INTERFACE = "flash_attn.flash_attn_interface"


class Flash2(FlashFamily):
    name = "flash2"
    priority = 55
    capabilities = (*FlashFamily.capabilities, "dropout")  # not ALiBi, with which its LSE is shifted
    own_dropout = True
    blind_lse = math.inf

    def unavailable(self) -> str | None:
        if failure := import_failure("flash_attn"):
            return failure
        if getattr(sys.modules["flash_attn"], "__anyattn__", False):
            return "flash_attn is anyattn's own stand-in"
        if failure := import_failure(_INTERFACE):
            return failure
        if not hasattr(sys.modules[_INTERFACE], "_wrapped_flash_attn_varlen_backward"):
            return "needs flash-attn 2.7 or later"
        return None

    def max_head_size(self, traits: Traits) -> int:
        return 192 if traits.dropout else 256

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.window and not traits.causal and not traits.square:
            yield "bounds a window's right side wrongly when queries outnumber keys"
        if traits.softcap and traits.dropout:
            yield "does not combine softcap with dropout"
        if torch.version.hip is None:
            if (major := torch.cuda.get_device_capability(traits.device)[0]) < 8:
                yield f"needs compute capability 8 or later, got {major}"
        elif traits.softcap:
            yield "its ROCm builds ignore or reject softcap"
        elif getattr(sys.modules[_INTERFACE], "USE_TRITON_ROCM", False) and (traits.window or traits.dropout):
            yield "its Triton build for ROCm is not relied on for windows or dropout"

    def run(self, call: Call, offsets: dict[str, Any]) -> Attended:
        interface = sys.modules[_INTERFACE]
        forward = interface._flash_attn_varlen_forward if offsets else interface._flash_attn_forward
        out, lse, _, rng_state = forward(call.q, call.k, call.v, **offsets, **_options(call), return_softmax=False)
        return Attended(out, lse, rng_state)

    def run_backward(self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor) -> Gradients:
        into = new_gradients(call)
        interface = sys.modules[_INTERFACE]
        backward = interface._flash_attn_varlen_backward if offsets else interface._flash_attn_backward
        backward(
            *(grad_out, call.q, call.k, call.v, attended.out, attended.lse),
            **into,
            **offsets,
            **_options(call),
            deterministic=call.deterministic,
            rng_state=attended.saved if call.dropout else None,
        )
        return Gradients(*into.values())


def _options(call: Call) -> dict[str, Any]:
    return {
        "dropout_p": call.dropout,
        "softmax_scale": call.scale,
        "causal": call.right == 0,
        "softcap": call.softcap or 0.0,
        "alibi_slopes": None,
        **band(call, -1),
    }


backend = Flash2()
