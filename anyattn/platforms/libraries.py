"""Finds a native library that the process has already loaded. A fresh load could find another copy."""

import ctypes
import os
import sys


def loaded(*names: str) -> ctypes.CDLL | None:
    return next((library for library in map(_loaded, names) if library is not None), None)


def _loaded(name: str) -> ctypes.CDLL | None:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.argtypes, find.restype = [ctypes.c_wchar_p], ctypes.c_void_p
        handle = find(name)
        return ctypes.CDLL(name, handle=handle) if handle else None
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
