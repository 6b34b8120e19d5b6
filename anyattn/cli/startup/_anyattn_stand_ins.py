"""Serves other packages' modules from anyattn's shims, without misleading a program that worked before.

Three rules see to that. A name that a shim lacks comes from the real package, where it is installed. Code that wants
flash-attn's compiled extension is told the truth about what is installed. And a last resort is served only to an import
that would otherwise stop the program.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from _anyattn_triggers import PACKAGE, find_after

_VERSIONS = {"flash_attn": "2.8.3", "xformers": "0.0.35"}
_LAST_RESORTS = {"flash_attn_interface": "flash_attn_interface", "torch.nn.attention.varlen": "varlen"}
_EXTENSION = r"\bflash_attn_(2_cuda|cuda|gpu)\b"


def install(options: list[str]) -> None:
    finder = _Finder(["flash_attn", "xformers"] if "xformers" in options else ["flash_attn"])
    sys.meta_path.insert(0, finder)
    find_spec = importlib.util.find_spec

    def find_spec_truthfully(name: str, package: str | None = None) -> ModuleSpec | None:
        """The original answers from `sys.modules` without asking any finder."""
        if name == "flash_attn" and _caller_wants_extension():
            return find_after(finder, name, None)
        return find_spec(name, package)

    # Dynamo goes by the file's name. It cannot trace importlib, and so takes this function's answers for constants.
    find_spec_truthfully.__code__ = find_spec_truthfully.__code__.replace(co_filename=find_spec.__code__.co_filename)
    importlib.util.find_spec = functools.update_wrapper(find_spec_truthfully, find_spec)


class _Finder:
    def __init__(self, packages: list[str]) -> None:
        self.packages = packages
        self.real: dict[str, ModuleType] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in self.packages:
            return self._stand_in(name, name, path)
        if name in _LAST_RESORTS and find_after(self, name, path) is None and not _caller_has_fallback():
            return self._stand_in(name, _LAST_RESORTS[name], path)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Installers look folder by folder, so they do not take the packages for installed."""
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if getattr(context, "path", sys.path) == sys.path:
            for package in self.packages:
                if wanted in ("", package) and not (package == "flash_attn" and _caller_wants_extension()):
                    yield _distribution(package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        shim = importlib.import_module(f"anyattn.shims.{_LAST_RESORTS.get(module.__name__, module.__name__)}")
        for name, value in list(vars(shim).items()):
            if not isinstance(value, ModuleType):
                if name == "__doc__" or name not in vars(module):
                    setattr(module, name, value)
            elif value.__name__.startswith(f"{shim.__name__}.") and not name.startswith("_"):
                setattr(module, name, importlib.import_module(value.__name__.removeprefix("anyattn.shims.")))
        vars(module)["__getattr__"] = functools.partial(self._from_real, module.__name__)

    def _stand_in(self, name: str, shim: str, path: Any) -> ModuleSpec | None:
        """What the shim lacks, such as FA4's `flash_attn.cute`, is still found where it is installed."""
        stem = os.path.join(PACKAGE, "shims", *shim.split("."))
        is_package = os.path.isdir(stem)
        origin = os.path.join(stem, "__init__.py") if is_package else stem + ".py"
        if not os.path.isfile(origin):
            return None
        spec = ModuleSpec(name, self, origin=origin)  # type: ignore[arg-type]
        spec.has_location = True
        if is_package:
            installed = find_after(self, name, path)
            spec.submodule_search_locations = list(getattr(installed, "submodule_search_locations", None) or ())
        return spec

    def _from_real(self, name: str, attribute: str) -> Any:
        missing = AttributeError(f"anyattn's stand-in for {name} has no {attribute!r}")
        if attribute.startswith("__"):
            raise missing
        if name not in self.real:
            spec = find_after(self, name, getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None))
            if spec is None or spec.origin is None or spec.loader is None:
                raise missing
            self.real[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(self.real[name])
            except Exception as error:  # a broken binary package can raise anything
                raise missing from error
        if attribute not in vars(self.real[name]):
            raise missing
        return vars(self.real[name])[attribute]


def _distribution(package: str) -> Any:
    from importlib.metadata import Distribution
    from pathlib import Path

    fields = f"Name: {package.replace('_', '-')}\nVersion: {_VERSIONS[package]}\nSummary: anyattn's stand-in\n"
    files = {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": f"{package}\n"}

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(PACKAGE, "shims", path)

    return StandIn()


def _callers() -> Iterator[FrameType]:
    """The frames that are asking: outwards from the import system, for as long as they are of one package."""
    frame: FrameType | None = sys._getframe()
    asker = None
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in (__name__, "importlib", "importlib_metadata", "_frozen_importlib"):
            asker = asker or package
            if package != asker:
                return
            yield frame
        frame = frame.f_back


def _source(frame: FrameType) -> str:
    import linecache

    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))


def _caller_wants_extension() -> bool:
    import re

    return any(re.search(_EXTENSION, _source(frame)) for frame in _callers())


def _caller_has_fallback() -> bool:
    """Whether the line that asks is an import statement within a `try`."""
    import ast

    frame = next(_callers(), None)
    if frame is None:
        return False
    try:
        tree = ast.parse(_source(frame))
    except SyntaxError:  # such as a notebook's cell
        return False
    guarded = (line for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers for line in node.body)
    imports = (node for line in guarded for node in ast.walk(line) if isinstance(node, (ast.Import, ast.ImportFrom)))
    return any(node.lineno <= frame.f_lineno <= (node.end_lineno or 0) for node in imports)
