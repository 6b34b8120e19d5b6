"""flash-attn 4, on Hopper and Blackwell. It compiles each kind of call at first use."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import import_failure
from anyattn.backends.common.flash_family import FlashFamily, band, new_gradients
from anyattn.core.call import Attended, Call, Gradients, Traits

_INTERFACE = "flash_attn.cute.interface"
_BACKWARD_KEYWORDS = {"window_size_left", "max_seqlen_q", "deterministic", "dq"}


class Flash4(FlashFamily):
    name = "flash4"
    priority = 70
    reads_neighbors = True  # 4.0.0b43 bounds its keys and values, but not the backward's queries

    def unavailable(self) -> str | None:
        if failure := import_failure(_INTERFACE):
            return failure
        backward = getattr(sys.modules[_INTERFACE], "_flash_attn_bwd", lambda: None)
        if not inspect.signature(backward).parameters.keys() >= _BACKWARD_KEYWORDS:
            return "flash_attn.cute is an early copy, such as flash-attn 2.8 bundles: install flash-attn-4"
        return None

    def beats_torch(self, call: Call) -> bool:
        return True

    def max_head_size(self, traits: Traits) -> int:
        return 256 if torch.cuda.get_device_capability(traits.device)[0] == 9 else 128

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        major = torch.cuda.get_device_capability(traits.device)[0]
        if not 9 <= major <= 12:
            yield f"needs compute capability 9 to 12, got {major}"
        if major == 12 and traits.training and (traits.softcap or traits.deterministic):
            yield "has no softcap or deterministic backward on compute capability 12"

    def run(self, call: Call, offsets: dict[str, Any]) -> Attended:
        forward = sys.modules[_INTERFACE]._flash_attn_fwd
        out, lse, *_ = forward(call.q, call.k, call.v, **offsets, **_options(call), return_lse=True)
        return Attended(out, lse)

    def run_backward(self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor) -> Gradients:
        into = new_gradients(call)
        sys.modules[_INTERFACE]._flash_attn_bwd(
            *(call.q, call.k, call.v, attended.out, grad_out, attended.lse),
            **into,
            **offsets,
            **_options(call),
            deterministic=call.deterministic,
        )
        return Gradients(*into.values())


def _options(call: Call) -> dict[str, Any]:
    return {"softmax_scale": call.scale, "causal": call.right == 0, "softcap": call.softcap or 0.0, **band(call, None)}


backend = Flash4()
