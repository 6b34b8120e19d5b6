"""What training code otherwise branches on: devices, their properties, streams, memory and seeds."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

Device = torch.device | str | int | None


class DeviceProperties(NamedTuple):
    """Sizes are in bytes. None marks what the hardware does not have or report."""

    name: str
    architecture: str  # such as sm_90, gfx942, Ascend910B3 or x86_64
    memory: int | None
    compute_units: int | None
    warp_size: int | None
    shared_memory: int | None  # the most that one block can use
    bfloat16: bool


class Memory(NamedTuple):
    """Bytes: the device's free and total, then the current, highest and reserved figures of torch's allocator."""

    free: int
    total: int
    allocated: int
    peak: int
    reserved: int


class Devices:
    """A platform's runtime services. A `device` is an index, a name or a `torch.device`; None is the current one."""

    device_type: str
    communication_backend = "gloo"  # for `torch.distributed.init_process_group`
    visible_devices_variable: str | None = None

    @property
    def device(self) -> torch.device:
        """It has no index, so it follows `set_device`."""
        return torch.device(self.device_type)

    @property
    def module(self) -> Any:
        """`torch.cuda`, `torch.npu` or `torch.cpu`, for what `torch.accelerator` lacks in torch 2.7."""
        return getattr(torch, self.device_type)

    def device_count(self) -> int:
        return self.module.device_count()

    def device_index(self, device: Device = None) -> int:
        if isinstance(device, str):
            text = "".join(device.split()).lower()
            device = int(text) if text.isdecimal() else torch.device(text)
        if isinstance(device, torch.device):
            if device.type != self.device_type:
                raise ValueError(f"device must be a {self.device_type} device, got {device}")
            device = device.index
        if device is None:
            return self._current_index()
        if not 0 <= device < self.device_count():
            raise ValueError(f"device must be from 0 to {self.device_count() - 1}, got {device}")
        return int(device)

    def set_device(self, device: Device) -> None:
        torch.accelerator.set_device_index(self.device_index(device))

    def properties(self, device: Device = None) -> DeviceProperties:
        raise NotImplementedError

    def synchronize(self, device: Device = None) -> None:
        torch.accelerator.synchronize(self.device_index(device))

    def new_stream(self, device: Device = None) -> Any:
        return self.module.Stream(self.device_index(device))

    def current_stream(self, device: Device = None) -> Any:
        return self.module.current_stream(self.device_index(device))

    def use_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.module.stream(stream)

    def raw_stream(self, device: Device = None) -> int:
        """The current stream's handle, as the vendor's own runtime takes it."""
        raise NotImplementedError

    def new_event(self) -> Any:
        """An event with `record`, `wait`, `query`, `synchronize` and `elapsed_time` (in milliseconds)."""
        return self.module.Event(enable_timing=True)

    def memory(self, device: Device = None) -> Memory | None:
        """None where torch keeps no account, as on the CPU."""
        module, index = self.module, self.device_index(device)
        free, total = module.mem_get_info(index)
        allocated, peak = module.memory_allocated(index), module.max_memory_allocated(index)
        return Memory(free, total, allocated, peak, module.memory_reserved(index))

    def reset_peak_memory(self, device: Device = None) -> None:
        self.module.reset_peak_memory_stats(self.device_index(device))

    def empty_cache(self) -> None:
        self.module.empty_cache()

    def manual_seed(self, seed: int) -> None:
        """Seeds the CPU's generator and every device's."""
        torch.manual_seed(seed)

    def _current_index(self) -> int:
        return torch.accelerator.current_device_index()
