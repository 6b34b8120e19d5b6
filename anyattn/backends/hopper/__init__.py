"""Our Gluon kernels for NVIDIA Hopper. What they would not make faster runs on the `triton` backend's kernels."""

import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch

from anyattn.backends.base import Backend, import_failure, triton_failure
from anyattn.backends.common.kernel_passes import KernelBackend, Launchers
from anyattn.backends.triton import backend as portable
from anyattn.compat.modes import is_capturing
from anyattn.core import settings
from anyattn.core.call import Call, Traits

_KERNELS = "anyattn.kernels.hopper"
_MAX_HEAD_SIZE = 512
_MAX_MASKED_PAIRS = 2**34
_MAX_MASKED_LENGTH = 2**21
_MAX_LEARNED_BIAS_HEAD_SIZE = 64


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module(_KERNELS)


@functools.cache
def _device_failure(device: torch.device) -> str | None:
    if not portable.serves(device):
        return f"Triton does not drive {device}"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
        return f"needs compute capability 9.0, got {torch.cuda.get_device_name(device)}"
    return import_failure(_KERNELS)


def _limits(traits: Traits) -> Iterator[str]:
    size = max(traits.head_size, traits.value_size)
    if size > _MAX_HEAD_SIZE or (traits.head_size | traits.value_size) % 8:
        sizes = f"{traits.head_size} and {traits.value_size}"
        yield f"head sizes {sizes} must be multiples of 8, up to {_MAX_HEAD_SIZE}"
    if not traits.positive_scale:
        yield "the scale must be positive"
    if traits.bias_grad and size > _MAX_LEARNED_BIAS_HEAD_SIZE:
        yield f"with a learned bias, head size {size} is above {_MAX_LEARNED_BIAS_HEAD_SIZE}"
    if traits.ranges and max(traits.q_length, traits.k_length) > _MAX_MASKED_LENGTH:
        yield f"with ranges, up to {max(traits.q_length, traits.k_length)} tokens are above {_MAX_MASKED_LENGTH}"
    if traits.mask or traits.block_mask or (traits.bias and not traits.bias_grad):
        lengths = max(traits.q_length, 128), max(traits.k_length, 128)
        # Each 128 by 128 of a mask has its bits; of a block mask or a fixed bias, an entry for each head.
        pairs = traits.sequences * lengths[0] * lengths[1] * (1 if traits.mask else traits.heads / 1024)
        if max(lengths) > _MAX_MASKED_LENGTH or pairs > _MAX_MASKED_PAIRS:
            yield f"the blocks of a mask of {lengths[0]} by {lengths[1]} tokens cannot be counted in int32"


def _doubt(backend: Backend, traits: Traits) -> str | None:
    """On a Triton release that these kernels have not run on, tries each class of call once before it is served."""
    from anyattn.backends.hopper import self_check

    if self_check.has_run_on_hardware() or traits.dtype not in Hopper.dtypes:
        return None
    if is_capturing(traits.device):
        return "cannot check itself on this Triton release while a graph is being captured"
    # At head size 64, a dense call's keys choose between kernels.
    keys = min(max(traits.k_length, 512), 4096) if traits.layout == "dense" and traits.head_size <= 64 else 0
    return self_check.disagreement(backend, traits.without_sizes()._replace(k_length=keys))


class Hopper(KernelBackend):
    name = "hopper"
    priority = 90
    capabilities = (
        *("dense", "packed", "training", "causal", "window", "mask", "ranges", "block_mask"),
        *("bias", "bias_grad", "softcap", "sinks", "alibi_slopes", "dropout", "lse_grad"),
    )

    def unavailable(self) -> str | None:
        if not settings.triton_disabled() and not torch.cuda.device_count():
            return "needs an NVIDIA Hopper GPU"
        if settings.triton_interpreted():
            return "Triton's interpreter cannot run Gluon"
        return triton_failure() or import_failure(_KERNELS)

    def constraints(self, traits: Traits) -> Iterator[str]:
        if reason := _device_failure(traits.device):
            yield reason
            return
        reasons = [*portable.constraints(traits), *_limits(traits)]
        yield from reasons
        if not reasons and (reason := _doubt(self, traits)):
            yield reason

    def launchers(self, call: Call) -> Launchers:
        return _kernels().forward, _kernels().backward


backend = Hopper()
