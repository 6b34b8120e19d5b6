"""Turns ZLUDA's stream handles into HIP's, for code that calls HIP directly, as Triton's AMD driver does."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from anyattn.core.errors import PlatformError
from anyattn.platforms import libraries
from anyattn.platforms.patches import Patch, replace

_STREAM_KIND = 1


class _Result(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int), ("value", ctypes.c_void_p))


def _translator() -> Callable[[int], int] | None:
    """None for ZLUDA 4 and later, whose handles are HIP's already."""
    driver = libraries.loaded("nvcuda.dll", "libcuda.so.1", "libcuda.so")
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


def _holders() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Each name that was bound to torch's function at import, and how its value is wrapped."""
    yield torch._C, "_cuda_getCurrentRawStream", lambda function: function
    if interface := sys.modules.get("torch._dynamo.device_interface"):
        yield interface, "get_cuda_stream", lambda function: function
        yield interface.CudaInterface, "get_raw_stream", staticmethod


def _translate_streams(undo: ExitStack) -> None:
    translate = _translator()
    if translate is None:
        return
    original = torch._C._cuda_getCurrentRawStream
    # A host program may translate already, and ZLUDA would read a HIP handle as a pointer to its own object.
    untranslated = original if inspect.isbuiltin(original) else lambda at: torch.cuda.current_stream(at).cuda_stream

    def hip_stream(index: int) -> int:
        return translate(untranslated(index))

    def restore_later_imports() -> None:
        for owner, name, wrap in _holders():
            if getattr(owner, name) is hip_stream:
                setattr(owner, name, wrap(original))

    undo.callback(restore_later_imports)
    for owner, name, wrap in _holders():
        replace(undo, owner, name, wrap(hip_stream))


HIP_STREAMS = Patch("HIP streams", "translates raw streams to HIP's, where ZLUDA's differ", _translate_streams)
