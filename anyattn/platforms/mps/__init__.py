"""Apple's GPUs, through Metal Performance Shaders."""

import platform as host

import torch

from anyattn.platforms.devices import Device, DeviceProperties
from anyattn.platforms.generic import Accelerator


class Mps(Accelerator):
    """Torch keeps no peak figure here, so `memory` is None."""

    name = device_type = "mps"

    def device_count(self) -> int:
        return torch.mps.device_count()

    def properties(self, device: Device = None) -> DeviceProperties:
        self.device_index(device)
        memory, bfloat16 = torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)
        return DeviceProperties("Apple GPU", host.machine(), memory, None, None, None, bfloat16)


platform = Mps()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
