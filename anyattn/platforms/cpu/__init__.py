"""The CPU, which serves CPU tensors whichever platform is chosen."""

import os
import platform as host
import time
from typing import Any

from anyattn.platforms.base import Platform
from anyattn.platforms.devices import Device, DeviceProperties


class _Event:
    """torch's CPU event cannot time."""

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Cpu(Platform):
    """Its work is done when a call returns, so there is nothing to order or wait for."""

    name = device_type = "cpu"
    backend_names = ("triton", "cpu", "natten", "reference")

    def missing(self) -> None:
        return None

    def device_index(self, device: Device = None) -> int:
        """Always 0, so that every rank can pass its local rank."""
        return 0

    def set_device(self, device: Device) -> None:
        pass

    def properties(self, device: Device = None) -> DeviceProperties:
        return DeviceProperties(host.processor() or "CPU", host.machine(), None, os.cpu_count(), None, None, True)

    def synchronize(self, device: Device = None) -> None:
        pass

    def raw_stream(self, device: Device = None) -> int:
        return 0

    def new_event(self) -> _Event:
        return _Event()

    def memory(self, device: Device = None) -> None:
        return None

    def reset_peak_memory(self, device: Device = None) -> None:
        pass

    def empty_cache(self) -> None:
        pass


platform = Cpu()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
