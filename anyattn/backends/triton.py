"""Our portable Triton kernels: every option, on NVIDIA and AMD GPUs, and in Triton's interpreter."""

import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from anyattn.backends.base import FEATURES, LAYOUTS, Backend, import_failure, triton_failure
from anyattn.backends.cudnn import DECODING_QUERIES
from anyattn.backends.cudnn import backend as cudnn
from anyattn.compat.modes import is_plain
from anyattn.core import settings
from anyattn.core.call import Attended, Call, Gradients, Traits

_KERNELS = "anyattn.kernels.portable"
_MAX_HEAD_SIZE = 512
_MAX_ROWS = 2**30  # tokens times the heads that share a key head: kernels count them in int32
_MAX_TOKENS = 2**28
_VERY_LONG = 2**15


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module(_KERNELS)


@functools.cache
def _device_failure(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None if settings.triton_interpreted() else "needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if device.type != "cuda":
        return f"has no kernels for {device.type} devices"
    if "[ZLUDA]" in torch.cuda.get_device_name(device) and torch.version.hip is None:
        return "would launch on Triton's NVIDIA driver under ZLUDA"
    try:
        return _kernels().unsupported(device)
    except Exception as error:  # Triton builds its driver with the machine's C compiler, which may be missing
        return f"Triton cannot drive {device}: {type(error).__name__}: {error}"


class Triton(Backend):
    name = "triton"
    priority = 80
    replayable = True
    operations = ("attention", "neighborhood", "merge")
    capabilities = LAYOUTS + FEATURES
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def unavailable(self) -> str | None:
        if not settings.triton_disabled() and not settings.triton_interpreted() and not torch.cuda.device_count():
            return "needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
        return triton_failure() or import_failure(_KERNELS)

    def by_name_only(self, device: torch.device) -> str | None:
        return "Triton's interpreter runs only when asked for by name" if device.type == "cpu" else None

    @functools.cache  # noqa: B019 (there is one instance)
    def serves(self, device: torch.device) -> bool:
        """Whether our other Triton kernels, such as padding's, should run on this device."""
        return device.type == "cuda" and not (self.unavailable() or _device_failure(device))

    def constraints(self, traits: Traits) -> Iterator[str]:
        size = max(traits.head_size, traits.value_size)
        if reason := _device_failure(traits.device):
            yield reason
        elif size > _MAX_HEAD_SIZE:
            yield f"head size {size} is above {_MAX_HEAD_SIZE}"
        elif traits.dtype in self.dtypes and (reason := _kernels().unsupported(traits.device, size, traits.dtype)):
            yield reason
        if traits.device.type == "cpu" and traits.dtype == torch.bfloat16:
            yield "Triton's interpreter computes bfloat16 wrongly"
        tokens = max(traits.q_length, traits.k_length)
        if tokens > _MAX_TOKENS or tokens * (traits.heads // traits.kv_heads) > _MAX_ROWS:
            yield f"{tokens} tokens are above {_MAX_TOKENS}, or above {_MAX_ROWS} times the heads in a group"
        if traits.layout == "paged" and (traits.training or traits.dropout):
            yield "a paged cache is served without gradients or dropout"

    def defers(self, traits: Traits) -> str | None:
        if traits.device.type != "cuda" or torch.version.hip is not None or traits.q_length < DECODING_QUERIES:
            return None
        size, reason = max(traits.head_size, traits.value_size), None
        if size > 128:
            reason = "cuDNN is faster on heads above 128"
        elif size == 64 and traits.k_length > _VERY_LONG and not (traits.training or traits.causal):
            reason = "cuDNN's forward is faster on very long sequences at head size 64"
        return None if reason is None or cudnn.refusal(traits) or cudnn.defers(traits) else reason

    def forward(self, call: Call) -> Attended:
        return _kernels().forward(call)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        return _kernels().backward(call, attended, grad_out, grad_lse)


backend = Triton()


def runs_kernels(x: Tensor) -> bool:
    return is_plain(x) and backend.serves(x.device)


@functools.cache
def kernels(name: str) -> ModuleType:
    """A module of kernels, imported on first need since that imports Triton."""
    return importlib.import_module(f"anyattn.kernels.common.{name}")
