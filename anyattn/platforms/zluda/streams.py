"""Turns ZLUDA's stream handles into HIP's, for code that calls HIP directly, as Triton's AMD driver does."""

import ctypes
import inspect
from collections.abc import Callable
from contextlib import ExitStack

import torch

from anyattn.compat.devices import gpu_stream_getter, stream_getter_holders
from anyattn.core.errors import PlatformError
from anyattn.platforms import libraries
from anyattn.platforms.patches import Patch, replace

DRIVER_NAMES = "nvcuda.dll", "libcuda.so.1", "libcuda.so"
_STREAM_KIND = 1


class _Result(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("value", ctypes.c_void_p))


def _translator() -> Callable[[int], int] | None:
    """None for ZLUDA 4 and later, whose handles are HIP's already."""
    driver = libraries.loaded(*DRIVER_NAMES)
    export = getattr(driver, "zluda_get_hip_object", None)
    if export is None:
        return None
    export.argtypes, export.restype = [ctypes.c_void_p, ctypes.c_int], _Result

    def translate(handle: int) -> int:
        result = export(handle, _STREAM_KIND)
        if result.code != 0:
            raise PlatformError(f"ZLUDA cannot give the HIP stream behind {handle:#x}: error {result.code}")
        return result.value or 0

    return translate


def _translate_streams(undo: ExitStack) -> None:
    translate = _translator()
    if translate is None:
        return
    original = gpu_stream_getter()
    # A host program may translate already, and ZLUDA would read a HIP handle as a pointer to its own object.
    untranslated = original if inspect.isbuiltin(original) else lambda at: torch.cuda.current_stream(at).cuda_stream

    def hip_stream(index: int) -> int:
        return translate(untranslated(index))

    def restore_later_imports() -> None:
        for owner, name, wrap in stream_getter_holders():
            if getattr(owner, name) is hip_stream:
                setattr(owner, name, wrap(original))

    undo.callback(restore_later_imports)
    for owner, name, wrap in stream_getter_holders():
        replace(undo, owner, name, wrap(hip_stream))


HIP_STREAMS = Patch("HIP streams", "translates raw streams to HIP's, where ZLUDA's differ", _translate_streams)
