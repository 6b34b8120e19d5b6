"""Our portable Triton kernels: every option, on NVIDIA and AMD GPUs, and in Triton's interpreter."""

import functools
import importlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from anyattn.backends.base import FEATURES, LAYOUTS, import_failure, triton_failure
from anyattn.backends.common.kernel_passes import KernelBackend, Launchers
from anyattn.compat.modes import is_plain
from anyattn.core import settings
from anyattn.core.call import Call, Traits

_KERNELS = "anyattn.kernels.portable"
_MAX_HEAD_SIZE = 512
_MAX_ROWS = 2**30  # tokens times the heads that share a key head: kernels count them in int32
_MAX_TOKENS = 2**28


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


class Triton(KernelBackend):
    name = "triton"
    priority = 80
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

    def launchers(self, call: Call) -> Launchers:
        return _kernels().forward, _kernels().backward


backend = Triton()


def runs_kernels(x: Tensor) -> bool:
    return is_plain(x) and backend.serves(x.device)


def asserts_by_kernels(x: Tensor) -> bool:
    return runs_kernels(x) and kernels("checks").suits(x.device)


@functools.cache
def kernels(name: str, folder: str = "common") -> ModuleType:
    """A module of kernels, imported on first need since that imports Triton."""
    return importlib.import_module(f"anyattn.kernels.{folder}.{name}")
