"""Imports go one way, and only `compat` knows torch's private names."""

import ast
import re
from pathlib import Path

import anyattn

ROOT = Path(anyattn.__file__).parent
LAYERS = ["compat", "core", "kernels", "backends", "dispatch", "platforms", "ops"]
SOURCES = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_layer_imports_a_higher_one():
    upward = [
        (str(path), name)
        for path, source in SOURCES.items()
        if path.parts[0] in LAYERS
        for name in imported(source)
        if name.startswith("anyattn.") and name.split(".")[1] not in LAYERS[: LAYERS.index(path.parts[0]) + 1]
    ]
    assert not upward


def test_private_names_of_torch_and_triton_are_all_in_compat():
    private = re.compile(r"^(torch|triton)(\.\w+)*\._[a-zA-Z]")
    found = [
        (str(path), name)
        for path, source in SOURCES.items()
        if path.parts[0] != "compat"
        for name in (
            *imported(source),
            *[ast.unparse(x) for x in ast.walk(ast.parse(source)) if type(x) is ast.Attribute],
        )
        if private.match(name)
    ]
    assert not found
