"""Intel's GPUs."""

import torch

from anyattn.platforms.devices import Device, DeviceProperties
from anyattn.platforms.generic import Accelerator


class Xpu(Accelerator):
    name = device_type = "xpu"
    visible_devices_variable = "ZE_AFFINITY_MASK"

    def device_count(self) -> int:
        return torch.xpu.device_count()

    def properties(self, device: Device = None) -> DeviceProperties:
        found = torch.xpu.get_device_properties(self.device_index(device))
        return DeviceProperties(
            found.name,
            found.platform_name,
            found.total_memory,
            found.gpu_subslice_count,
            max(found.sub_group_sizes),
            None,
            found.has_bfloat16_conversions,
        )

    def raw_stream(self, device: Device = None) -> int:
        return torch.xpu.current_stream(self.device_index(device)).sycl_queue


platform = Xpu()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
