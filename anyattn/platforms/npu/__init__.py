"""Huawei's Ascend NPUs, through torch-npu."""

import importlib.util
from collections.abc import Callable

import torch

from anyattn.backends.base import import_failure
from anyattn.compat.devices import npu_stream, when_started
from anyattn.platforms.base import Platform
from anyattn.platforms.devices import Device, DeviceProperties

_ADVICE = (
    "To use an NPU, install the CANN toolkit and source its set_env.sh, beside a CPU build of torch. "
    "Otherwise run `pip uninstall torch-npu`, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
)


class Npu(Platform):
    name = device_type = "npu"
    communication_backend = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    backend_names = ("npu", "reference")

    def load_failure(self) -> str | None:
        """Why an installed torch-npu does not load."""
        if hasattr(torch, "npu") or importlib.util.find_spec("torch_npu") is None:
            return None
        if torch.version.cuda or torch.version.hip:
            return f"torch-npu does not load beside torch {torch.__version__}"
        return import_failure("torch_npu")

    def missing(self) -> str | None:
        if failure := self.load_failure():
            return f"{failure.rstrip('. ')}. {_ADVICE}"
        if not hasattr(torch, "npu"):
            return "torch-npu is not installed"
        if self.device_count():
            return None
        return f"torch-npu sees no NPU: check the driver and {self.visible_devices_variable}"

    def when_started(self, callback: Callable[[], object]) -> None:
        when_started(self.module, callback)

    def properties(self, device: Device = None) -> DeviceProperties:
        found = self.module.get_device_properties(self.device_index(device))
        cores, bfloat16 = getattr(found, "cube_core_num", None), self.module.is_bf16_supported()
        return DeviceProperties(found.name, found.name, found.total_memory, cores, None, None, bfloat16)

    def raw_stream(self, device: Device = None) -> int:
        return npu_stream(self.device_index(device))


platform = Npu()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
