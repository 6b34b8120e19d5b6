"""Our Gluon kernels for NVIDIA Hopper. What they would not make faster runs on the `triton` backend's kernels."""

import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from anyattn.backends.base import Backend, import_failure, triton_failure
from anyattn.backends.triton import backend as plain
from anyattn.core import settings
from anyattn.core.call import Attended, Call, Gradients, Traits

_KERNELS = "anyattn.kernels.hopper"
_MAX_HEAD_SIZE = 256
_MAX_MASKED_HEAD_SIZE = 128
_MAX_MASKED_PAIRS = 2**34
_MAX_MASKED_LENGTH = 2**21


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module(_KERNELS)


@functools.cache
def _device_failure(device: torch.device) -> str | None:
    if not plain.serves(device):
        return f"Triton does not drive {device}"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
        return f"needs compute capability 9.0, got {torch.cuda.get_device_name(device)}"
    return import_failure(_KERNELS)


def _is_headed(mask: Tensor | None) -> bool:
    return mask is not None and mask.shape[1] > 1 and mask.stride(1) > 0


class Hopper(Backend):
    name = "hopper"
    priority = 90
    capabilities = ("dense", "packed", "groups", "training", "causal", "window", "mask", "softcap", "sinks", "lse_grad")

    def unavailable(self) -> str | None:
        if not settings.triton_disabled() and not torch.cuda.device_count():
            return "needs an NVIDIA Hopper GPU"
        if settings.read("TRITON_INTERPRET") == "1":
            return "Triton's interpreter cannot run Gluon"
        return triton_failure() or import_failure(_KERNELS)

    def constraints(self, traits: Traits) -> Iterator[str]:
        if reason := _device_failure(traits.device):
            yield reason
            return
        yield from plain.constraints(traits)
        size = max(traits.head_size, traits.value_size)
        if size > _MAX_HEAD_SIZE or (traits.head_size | traits.value_size) % 8:
            sizes = f"{traits.head_size} and {traits.value_size}"
            yield f"head sizes {sizes} must be multiples of 8, up to {_MAX_HEAD_SIZE}"
        if not traits.positive_scale:
            yield "the scale must be positive"
        if traits.mask:
            if size > _MAX_MASKED_HEAD_SIZE:
                yield f"with a mask, head size {size} is above {_MAX_MASKED_HEAD_SIZE}"
            lengths = max(traits.q_length, 128), max(traits.k_length, 128)
            if max(lengths) > _MAX_MASKED_LENGTH or traits.sequences * lengths[0] * lengths[1] > _MAX_MASKED_PAIRS:
                yield f"a mask may cover {_MAX_MASKED_LENGTH} tokens a side and {_MAX_MASKED_PAIRS} pairs"

    def defers(self, traits: Traits) -> str | None:
        narrow = max(traits.head_size, traits.value_size) <= 64
        if traits.layout != "dense" and (traits.square or traits.deterministic):
            # No length decides, so that a new batch compiles nothing and a sequence's bits do not depend on the others.
            short = narrow and (not traits.causal or traits.window)
            return "plain Triton is faster on few keys at head size 64" if short else None
        rows = 1 if traits.layout != "dense" else traits.sequences
        queries, keys = (length * rows // max(traits.sequences, 1) for length in (traits.q_length, traits.k_length))
        if queries < 128 or rows * traits.q_length * traits.heads < 2**14:
            return "few queries do not fill its tiles"
        if narrow and (keys <= 512 or traits.left is not None):
            return "plain Triton is faster on few keys at head size 64"
        return None

    def forward(self, call: Call) -> Attended:
        return plain.forward(call) if _is_headed(call.mask) else _kernels().forward(call)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if _is_headed(call.mask) or max(call.q.shape[-1], call.v.shape[-1]) > 128:
            return plain.backward(call, attended, grad_out, grad_lse)
        return _kernels().backward(call, attended, grad_out, grad_lse)


backend = Hopper()
