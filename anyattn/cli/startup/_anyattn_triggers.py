"""Patches each library as soon as the program has imported it."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

# A module, the function of anyattn.cli.patches that follows it, and the packages that the function must not interrupt.
_TRIGGERS = {
    "torch": ("patch_torch", ("torch", "torch_npu", "anyattn")),
    "torch.nn.attention.varlen": ("patch_varlen", ("torch", "anyattn")),
    "transformers.modeling_utils": ("patch_transformers", ("transformers", "anyattn")),
}


def install(options: list[str]) -> None:
    sys.meta_path.insert(0, _Watcher(options))


def find_after(finder: object, name: str, path: Any) -> ModuleSpec | None:
    """What an import would find if `finder` declined."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (one.find_spec(name, path) for one in later if hasattr(one, "find_spec"))
    return next(filter(None, specs), None)


class _Watcher:
    def __init__(self, options: list[str]) -> None:
        self.options, self.waiting = options, dict(_TRIGGERS)
        self.importing: list[str] = []  # each package may be imported in the middle of another

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        watched = name in (*_TRIGGERS, "torch_npu") or package in ("anyattn", "transformers")
        if not watched or not any(package in packages for _, packages in self.waiting.values()):
            return None
        spec = find_after(self, name, path)
        if name == "anyattn" and (spec is None or spec.origin is None):  # launched from a checkout
            spec = PathFinder.find_spec(name, [os.path.dirname(PACKAGE)])
        if spec is not None and spec.origin is not None:
            self._watch(package, spec.loader)
        return spec

    def _watch(self, package: str, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_patch(module: ModuleType) -> None:
            loader.exec_module = execute
            self.importing.append(package)
            try:
                execute(module)
            finally:
                self.importing.remove(package)
                if package == "torch_npu":  # a program may go on without one that fails to load
                    self._patch_what_is_ready()
            self._patch_what_is_ready()

        loader.exec_module = execute_then_patch

    def _patch_what_is_ready(self) -> None:
        for trigger, (function, packages) in _TRIGGERS.items():
            ready = trigger in sys.modules and not any(one in self.importing for one in packages)
            if ready and trigger in self.waiting:
                del self.waiting[trigger]
                self._patch(function)

    def _patch(self, function: str) -> None:
        self.importing.append("anyattn")
        try:
            patches = importlib.import_module("anyattn.cli.patches")
        except (ImportError, AttributeError) as error:  # a child may be another environment's Python
            self.waiting.clear()
            message = f"anyattn run: {sys.executable} runs without anyattn, which it cannot import: {error}"
            warnings.warn(message, stacklevel=2)
        else:
            getattr(patches, function)(self.options)
        finally:
            self.importing.remove("anyattn")
