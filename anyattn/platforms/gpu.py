"""What CUDA, ROCm and ZLUDA share: torch drives all three through `torch.cuda`."""

from collections.abc import Callable

import torch

from anyattn.compat.devices import gpu_stream_getter, when_started
from anyattn.platforms.base import Platform
from anyattn.platforms.devices import Device

ZLUDA_SUFFIX = " [ZLUDA]"


class Gpu(Platform):
    device_type = "cuda"
    communication_backend = "nccl"

    def missing(self) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not a CUDA build"
        return self._no_device()

    def when_started(self, callback: Callable[[], object]) -> None:
        when_started(torch.cuda, callback)

    def raw_stream(self, device: Device = None) -> int:
        return gpu_stream_getter()(self.device_index(device))

    def _no_device(self) -> str | None:
        if torch.cuda.device_count():
            return None
        return f"torch sees no GPU: check the driver and {self.visible_devices_variable}"


def is_zluda() -> bool:
    """Starts the device. Only the name tells: the compute capability that ZLUDA reports varies."""
    return torch.cuda.get_device_name(0).endswith(ZLUDA_SUFFIX)
