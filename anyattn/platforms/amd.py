"""What ROCm and ZLUDA share: an AMD GPU's real properties, which HIP knows when torch does not."""

import ctypes
import functools
import re
from contextlib import ExitStack
from typing import Any

import torch

from anyattn.compat.devices import PROPERTIES_GETTER, forget_cached_properties
from anyattn.platforms import libraries
from anyattn.platforms.devices import Device, DeviceProperties
from anyattn.platforms.gpu import ZLUDA_SUFFIX, Gpu
from anyattn.platforms.patches import Patch, replace

_HIP_NAMES = (
    *("amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"),
    *("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"),
)
# The last two characters are hexadecimal; the digits before them are the major version.
_ARCHITECTURE = re.compile(r"gfx(\d+)([0-9a-f]{2})\b")
_REGISTERS = 65536


class Amd(Gpu):
    visible_devices_variable = "HIP_VISIBLE_DEVICES"

    def properties(self, device: Device = None) -> DeviceProperties:
        index = self.device_index(device)
        found = torch.cuda.get_device_properties(index)
        known = found.name.removesuffix(ZLUDA_SUFFIX), found.total_memory, found.multi_processor_count
        match = _ARCHITECTURE.match(_repairs(found, index).get("gcnArchName") or getattr(found, "gcnArchName", ""))
        if match is None:
            return DeviceProperties(known[0], "unknown", *known[1:], None, None, False)
        major, model = int(match[1]), int(match[2], 16)
        # ZLUDA reports a warp of 32 on every card, so these follow from the architecture.
        warp_size, shared_memory = 64 if major < 10 else 32, 163840 if match[0] == "gfx950" else 65536
        bfloat16 = major >= 11 or (major == 9 and (model in (0x08, 0x0A) or model >= 0x40))
        return DeviceProperties(known[0], match[0], *known[1:], warp_size, shared_memory, bfloat16)


def hip_version() -> str | None:
    hip, number = libraries.loaded(*_HIP_NAMES), ctypes.c_int()
    if hip is None or hip.hipRuntimeGetVersion(ctypes.byref(number)) != 0:
        return None
    return f"{number.value // 10**7}.{number.value // 10**5 % 100}.{number.value % 10**5}"


def _hip_architecture(index: int) -> str | None:
    hip = libraries.loaded(*_HIP_NAMES)
    if hip is None or hip.hipInit(0) != 0:
        return None
    # The struct's size and the name's place in it differ between HIP releases, so the name is searched for.
    struct = ctypes.create_string_buffer(8192)
    read = getattr(hip, "hipGetDevicePropertiesR0600", None) or hip.hipGetDeviceProperties
    match = _ARCHITECTURE.search(struct.raw.decode("ascii", "replace")) if read(struct, index) == 0 else None
    return match[0] if match else None


def _repairs(found: Any, index: int) -> dict[str, Any]:
    repairs: dict[str, Any] = {}
    if not getattr(found, "gcnArchName", "").startswith("gfx") and (architecture := _hip_architecture(index)):
        repairs["gcnArchName"] = architecture
    if not getattr(found, "regs_per_multiprocessor", 0):
        repairs["regs_per_multiprocessor"] = _REGISTERS
    return repairs


class _Repaired:
    """torch's own property object is read-only."""

    def __init__(self, found: Any, repairs: dict[str, Any]) -> None:
        vars(self).update(repairs, _found=found)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_found"), name)

    def __repr__(self) -> str:
        return repr(self._found)


def _repair_properties(undo: ExitStack) -> None:
    original = getattr(torch.cuda, PROPERTIES_GETTER)

    @functools.cache
    def get_device_properties(index: int) -> Any:
        found = original(index)
        repairs = _repairs(found, index)
        return _Repaired(found, repairs) if repairs else found

    undo.callback(forget_cached_properties)
    replace(undo, torch.cuda, PROPERTIES_GETTER, get_device_properties)
    forget_cached_properties()


DEVICE_PROPERTIES = Patch(
    "device properties", "fills in the architecture and register count where torch lacks them", _repair_properties
)
