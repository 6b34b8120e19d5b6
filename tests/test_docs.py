"""The manual's examples run, its links lead somewhere, and the public names explain themselves."""

import importlib
import importlib.util
import inspect
import os
import pkgutil
import re
import subprocess
import sys

import pytest

import anyattn as aa
from tests import pages

WITH_EXAMPLES = [page for page in pages.PAGES if pages.examples(page.read_text("utf-8"))]
PUBLIC_PACKAGES = ["anyattn.shims.flash_attn", "anyattn.shims.xformers"]
PUBLIC_MODULES = ["anyattn", "anyattn.distributed", "anyattn.shims.transformers", "anyattn.shims.verl"]
PUBLIC_MODULES += ["anyattn.shims.flash_attn_interface", "anyattn.shims.varlen"]


def test_blocks_keep_their_lines_and_marked_ones_are_left_out():
    text = "```python\na = 1\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n  ```python\n  d = a\n  ```\n"
    assert pages.program(pages.examples(text)).split("\n") == ["", "a = 1", *[""] * 9, "d = a", ""]


def test_the_readme_has_an_example():
    assert pages.PAGES[0] in WITH_EXAMPLES


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """Each page has its own process, since examples patch torch and register with other libraries."""
    source = pages.program(pages.examples(page.read_text("utf-8")))
    for library in ("transformers", "diffusers"):
        if re.search(rf"^\s*(import|from) {library}\b", source, re.MULTILINE) and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(source, "utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(pages.ROOT)}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def _public_modules():
    yield from map(importlib.import_module, PUBLIC_MODULES)
    for package in map(importlib.import_module, PUBLIC_PACKAGES):
        yield package
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if "._" not in found.name:
                yield importlib.import_module(found.name)


def _public_objects():
    """What each module exports or defines, and the methods and properties of those classes."""
    for module in _public_modules():
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                for member in vars(value):
                    found = getattr(value, member)
                    if not member.startswith("_") and (inspect.isroutine(found) or isinstance(found, property)):
                        yield f"{module.__name__}.{name}.{member}", found


def test_public_functions_have_docstrings():
    objects = dict(_public_objects())
    assert {"anyattn.attention", "anyattn.Packing.from_mask", "anyattn.Packing.indices"} <= objects.keys()
    assert [name for name, value in objects.items() if not (value.__doc__ or "").strip()] == []


def test_the_facade_lists_all_its_functions():
    assert {name for name, value in vars(aa).items() if callable(value) and name[0] != "_"} == set(aa.__all__)
