"""Python runs this at the start of every process under `anyattn run`.

It imports neither torch nor anyattn, so that a program can still set its variables first, and one that never uses torch
pays nothing. It then runs the sitecustomize that it stands in front of.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: flash-attn\nVersion: 2.8.3\nSummary: anyattn's stand-in\n",
    "top_level.txt": "flash_attn\n",
}


class _Finder:
    """Serves `flash_attn` and its metadata, and switches anyattn on once torch is imported."""

    def __init__(self) -> None:
        self.switched_on = False
        self.importing = 0  # each of the three that are watched may be imported in the middle of another

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "flash_attn" or name.startswith("flash_attn."):
            return self._stand_in(name, path)
        if name not in ("torch", "torch_npu", "anyattn") or self.switched_on:
            return None
        spec = self._installed(name, path)
        if name == "anyattn" and (spec is None or spec.origin is None):  # launched from a checkout
            spec = PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)])
        if spec is not None and spec.origin is not None:
            self._watch(spec.loader)
        return spec

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Installers look folder by folder, so they do not take flash-attn for installed."""
        from importlib.metadata import Distribution
        from pathlib import Path

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return _METADATA.get(filename)

            def locate_file(self, path: Any) -> Any:
                return Path(_PACKAGE, "shims", path)

        name = (getattr(context, "name", None) or "flash-attn").lower().replace("_", "-")
        if name == "flash-attn" and getattr(context, "path", sys.path) == sys.path:
            yield StandIn()

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        shim = importlib.import_module(f"anyattn.shims.{module.__name__}")
        for name, value in vars(shim).items():
            if not isinstance(value, ModuleType) and (name == "__doc__" or name not in vars(module)):
                setattr(module, name, value)
        if module.__name__ == "flash_attn":  # the real one's import binds this too
            importlib.import_module("flash_attn.flash_attn_interface")

    def _installed(self, name: str, path: Any) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)

    def _stand_in(self, name: str, path: Any) -> ModuleSpec | None:
        """What the shim lacks, such as FA4's `flash_attn.cute`, is still found where it is installed."""
        stem = os.path.join(_PACKAGE, "shims", *name.split("."))
        is_package = os.path.isdir(stem)
        origin = os.path.join(stem, "__init__.py") if is_package else stem + ".py"
        if not os.path.isfile(origin):
            return None
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location = True
        if is_package:
            spec.submodule_search_locations = list(
                getattr(self._installed(name, path), "submodule_search_locations", None) or ()
            )
        return spec

    def _watch(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_switch_on(module: ModuleType) -> None:
            loader.exec_module = execute
            self.importing += 1
            try:
                execute(module)
            finally:
                self.importing -= 1
                # A program may go on without a torch-npu that fails to load.
                if not self.importing and not self.switched_on and "torch" in sys.modules:
                    self._switch_on()

        loader.exec_module = execute_then_switch_on

    def _switch_on(self) -> None:
        try:
            self.importing += 1
            importlib.import_module("anyattn")
        except (ImportError, AttributeError) as error:  # a child may be another environment's Python
            warnings.warn(
                f"anyattn run: {sys.executable} runs without anyattn, which it cannot import: {error}", stacklevel=2
            )
            return
        finally:
            self.switched_on = True
        from anyattn.ops.sdpa.patch import install
        from anyattn.platforms.selection import init_when_device_starts

        install()
        init_when_device_starts()


def _run_hidden_sitecustomize() -> None:
    places = [os.path.abspath(entry) for entry in sys.path]
    later = [place for place in places[places.index(_HERE) :] if place != _HERE]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036, since a child may be any Python
        sys.meta_path.insert(0, _Finder())
    _run_hidden_sitecustomize()
