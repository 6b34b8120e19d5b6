"""Installs the package as users do, in a new environment outside the checkout.

It downloads torch, so it runs only when named: `pytest tests/installs.py`. The git install takes the last commit.
"""

import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests import pages

TRITON = "triton==3.6.0"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def pip(scripts, *arguments):
    run(scripts / "python", "-m", "pip", *arguments, cwd=scripts.parent)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, pages.ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The scripts folder of an environment that starts empty. The tests share it, since torch is slow to install."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return folder / ("Scripts" if os.name == "nt" else "bin")


def test_the_wheel_is_one_pure_python_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packaged = {name for name in names if ".dist-info/" not in name}
    sources = {path.relative_to(pages.ROOT).as_posix() for path in (pages.ROOT / "anyattn").rglob("*.py")}
    assert wheel.name.endswith("-py3-none-any.whl")
    assert packaged == sources | {"anyattn/py.typed"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("triton", [False, True], ids=["without_triton", "with_triton"])
def test_doctor_and_the_first_example_run(wheel, scripts, source, triton, tmp_path):
    if triton and sys.platform != "linux":
        pytest.skip("Triton has wheels only for Linux")
    requirement = wheel if source == "wheel" else f"git+{pages.ROOT.as_uri()}"
    pip(scripts, "uninstall", "--yes", "anyattn")
    pip(scripts, "install", "--no-compile", "--constraint", pages.ROOT / "constraints.txt", requirement)
    pip(scripts, *(["install", "--no-compile", TRITON] if triton else ["uninstall", "--yes", "triton"]))

    probe = "import anyattn, importlib.util as u; print(anyattn.__file__); print(bool(u.find_spec('triton')))"
    location, found = run(scripts / "python", "-c", probe, cwd=tmp_path).splitlines()
    assert Path(location).is_relative_to(scripts.parent)
    assert found == str(triton)
    assert json.loads(run(scripts / "anyattn", "doctor", "--json", cwd=tmp_path))
    examples = (code for _, code in pages.examples(pages.PAGES[0].read_text("utf-8")))
    first_example = next(code for code in examples if "transformers" not in code)  # which is only an extra
    run(scripts / "python", "-c", first_example, cwd=tmp_path)
