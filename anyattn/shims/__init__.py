"""Other libraries' interfaces, written on the public functions."""

import importlib
from types import ModuleType

_SHIMS = ("flash_attn", "flash_attn_interface", "transformers", "varlen", "verl", "xformers")


def __getattr__(name: str) -> ModuleType:
    if name in _SHIMS:  # imported on first need
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
