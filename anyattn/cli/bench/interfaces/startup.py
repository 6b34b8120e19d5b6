"""What a new process pays: the import, and the first calls with a cold and a warm disk cache."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anyattn.cli.bench.rows import OURS

_PROBE = Path(__file__).with_name("probe.py")


@dataclass(frozen=True)
class Startup:
    seed: int
    name: str = "first-call"
    contenders: tuple[str, ...] = (OURS,)
    counts_host = True

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        return {}

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as name:
            _install(folder := Path(name))
            with _start(folder) as first, _start(folder) as second:
                cold, warm = _result(first), _result(second)
        note = (
            f"cold cache; {warm['both']:.0f} ms with a warm one; {cold['batches']} batches of new lengths then compile "
            f"{cold['compiled']} kernels; the import takes {warm['import']:.0f} ms"
        )
        return {"forward": cold["forward"], "both": cold["both"], "backend": cold["backend"], "note": note}


def _install(folder: Path) -> None:
    """A copy of the package with bytecode, which pip writes and a checkout may lack, beside the probe."""
    package = shutil.copytree(_PROBE.parents[3], folder / "anyattn", ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(package, quiet=2)
    shutil.copy(_PROBE, folder)
    (folder / "cache").mkdir()


def _start(folder: Path) -> subprocess.Popen[str]:
    """It imports torch now, and goes on once its input is closed."""
    environment = os.environ | {"TRITON_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, str(folder / _PROBE.name)]  # as a module, it would import anyattn too early
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def _result(probe: subprocess.Popen[str]) -> dict[str, Any]:
    output, errors = probe.communicate()
    if probe.returncode:
        raise RuntimeError(f"the probe failed: {errors[-1500:]}")
    return json.loads(output.splitlines()[-1])
