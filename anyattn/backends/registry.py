"""Backends by name: the built-in ones, and plugins from the `anyattn.backends` entry-point group."""

import functools
import importlib
import importlib.metadata

from anyattn.backends.base import Backend

BUILT_IN = (
    "hopper",
    "triton",
    "flash4",
    "flash3",
    "flash2",
    "cudnn",
    "torch_flash",
    "efficient",
    "npu",
    "cpu",
    "natten",
    "flex",
    "torch_sdpa",
    "sage",
    "reference",
)


class _BrokenPlugin(Backend):
    priority = 1

    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, reason

    def unavailable(self) -> str:
        return self.reason


def _load_plugin(entry: importlib.metadata.EntryPoint) -> Backend:
    try:
        return entry.load()
    except Exception as error:
        return _BrokenPlugin(entry.name, f"cannot load {entry.value}: {type(error).__name__}: {error}")


@functools.cache
def backends() -> dict[str, Backend]:
    """Every platform's backends, highest priority first. This imports no optional package."""
    found = [importlib.import_module(f"anyattn.backends.{name}").backend for name in BUILT_IN]
    found += map(_load_plugin, importlib.metadata.entry_points(group="anyattn.backends"))
    by_name: dict[str, Backend] = {}
    for backend in sorted(found, key=lambda backend: -backend.priority):
        if backend.name in by_name:
            raise ValueError(f"the backend name {backend.name!r} is registered twice")
        by_name[backend.name] = backend
    return by_name
