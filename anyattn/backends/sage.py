"""SageAttention 2: scores in 8 bits, for inference. It is lossy, so it runs only when asked for by name."""

import inspect
import sys
from collections.abc import Iterator

import torch

from anyattn.backends.base import import_failure, triton_failure
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.torch_gpu import aligned
from anyattn.core.call import Attended, Call, Traits

_MAX_HEAD_SIZE = 128
_CAPABILITIES = (8, 0), (8, 6), (8, 9), (9, 0), (12, 0)  # on any other the package raises


class Sage(FusedBackend):
    name = "sage"
    priority = 100  # whoever allows it beside others wants it first
    capabilities = ("dense", "causal", "sinks")  # it swallows any other keyword, and has no backward
    lossy = True
    size_step = 64

    def unavailable(self) -> str | None:
        if failure := triton_failure() or import_failure("sageattention"):
            return failure
        if "return_lse" not in inspect.signature(sys.modules["sageattention"].sageattn).parameters:
            return "needs sageattention 2 or later"
        return None

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if (size := max(traits.head_size, traits.value_size)) > _MAX_HEAD_SIZE:
            yield f"head size {size} is above {_MAX_HEAD_SIZE}"
        if traits.causal and not traits.square:
            yield "is causal only with as many keys as queries"
        if (capability := torch.cuda.get_device_capability(traits.device)) not in _CAPABILITIES:
            yield f"has kernels for compute capabilities {_CAPABILITIES} only, got {capability}"

    def attend(self, call: Call) -> Attended:
        with torch.cuda.device_of(call.q):
            out, lse = sys.modules["sageattention"].sageattn(
                *map(aligned, call[:3]),
                tensor_layout="NHD",
                is_causal=call.right == 0,
                sm_scale=call.scale,
                return_lse=True,
            )
        return Attended(out, lse.mT)


backend = Sage()
