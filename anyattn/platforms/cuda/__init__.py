"""NVIDIA GPUs."""

import torch

from anyattn.platforms.devices import Device, DeviceProperties
from anyattn.platforms.gpu import Gpu, is_zluda


class Cuda(Gpu):
    name = "cuda"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    backend_names = (
        *("hopper", "triton", "flash4", "flash3", "flash2", "cudnn", "torch_flash", "efficient"),
        *("natten", "flex", "sage", "reference"),
    )

    def absent(self) -> str | None:
        return self.missing() or ("the device is an AMD GPU behind ZLUDA" if is_zluda() else None)

    def properties(self, device: Device = None) -> DeviceProperties:
        found = torch.cuda.get_device_properties(self.device_index(device))
        return DeviceProperties(
            found.name,
            f"sm_{found.major}{found.minor}",
            found.total_memory,
            found.multi_processor_count,
            found.warp_size,
            found.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            found.major >= 8,
        )


platform = Cuda()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
