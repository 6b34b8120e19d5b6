"""Points Triton at the AMD GPU. Its NVIDIA driver would compile for a made-up target, which can abort the process."""

import importlib
import sys
from contextlib import ExitStack
from typing import Any

import torch

from anyattn.backends import triton as triton_backend
from anyattn.backends.base import triton_failure
from anyattn.core import settings
from anyattn.platforms import amd
from anyattn.platforms.gpu import ZLUDA_SUFFIX
from anyattn.platforms.patches import Patch, replace

_OLDEST_HIP = "5.7.0"
_RADEON_BY_BUS_WIDTH = {
    384: ("7900 XTX",),
    320: ("7900 XT",),
    256: ("9070 XT", "9070", "7900 GRE", "7800 XT", "6950 XT", "6900 XT", "6800 XT", "6800"),
    192: ("9070 GRE", "7700 XT", "6750 XT", "6700 XT"),
    160: ("6700",),
    64: ("6500 XT", "6400"),
}


def bus_width(device_name: str) -> int:
    """In bits. Only bandwidth estimates read it, so every other card gets the commonest width."""
    model = device_name.removesuffix(ZLUDA_SUFFIX).rpartition("RX ")[2].strip()
    return next((width for width, models in _RADEON_BY_BUS_WIDTH.items() if model in models), 128)


def _set_hip_version(undo: ExitStack) -> None:
    if torch.version.hip is None:
        replace(undo, torch.version, "hip", amd.hip_version() or _OLDEST_HIP)


def _forget_driver() -> None:
    """And whether our kernels can run on it, which may have been asked before the patches."""
    if runtime := sys.modules.get("triton.runtime"):
        runtime.driver.__init__()
    triton_backend._device_failure.cache_clear()
    triton_backend.Triton.serves.cache_clear()


def _select_amd_driver(undo: ExitStack) -> None:
    # A driver keeps the stream function that it found when it was made, so none may outlive a change of patches.
    if runtime := sys.modules.get("triton.runtime"):
        undo.callback(vars(runtime.driver).update, dict(vars(runtime.driver)))
    undo.callback(_forget_driver)
    _forget_driver()
    if triton_failure():
        return
    try:
        driver = importlib.import_module("triton.backends").backends["amd"].driver()
    except Exception as error:  # the triton backend meets the same error, and gives it as its reason
        settings.logger().info("Triton's AMD driver does not start: %s: %s", type(error).__name__, error)
        return
    original = driver.utils.get_device_properties

    def get_device_properties(index: int) -> dict[str, Any]:
        found = original(index)
        return {**found, "mem_bus_width": found["mem_bus_width"] or bus_width(torch.cuda.get_device_name(index))}

    replace(undo, driver.utils, "get_device_properties", get_device_properties)
    sys.modules["triton.runtime"].driver.set_active(driver)


HIP_VERSION = Patch("HIP version", "sets torch.version.hip, so that compilers target AMD", _set_hip_version)
AMD_DRIVER = Patch("Triton driver", "selects Triton's AMD driver, and fills in its bus width", _select_amd_driver)
