"""What a new process pays: the import, and the first calls with a cold and a warm disk cache."""

import json
import os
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

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        """These are compile times, so they are taken while the other workers compile."""
        with tempfile.TemporaryDirectory() as cache, _start(cache) as first, _start(cache) as second:
            cold, warm = _result(first), _result(second)
        note = (
            f"cold cache; {warm['both']:.0f} ms with a warm one; {cold['batches']} batches of new lengths then compile "
            f"{cold['compiled']} kernels; the import takes {warm['import']:.0f} ms"
        )
        return {"forward": cold["forward"], "both": cold["both"], "backend": cold["backend"], "note": note}

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        return {}


def _start(cache: str) -> subprocess.Popen[str]:
    """It imports torch now, and makes its first call once its input is closed."""
    paths = os.pathsep.join(filter(None, [str(_PROBE.parents[4]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONPATH": paths}
    command = [sys.executable, "-c", _PROBE.read_text("utf-8")]  # as a module, it would import anyattn too early
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def _result(probe: subprocess.Popen[str]) -> dict[str, Any]:
    output, errors = probe.communicate()
    if probe.returncode:
        raise RuntimeError(f"the probe failed: {errors[-1500:]}")
    return json.loads(output.splitlines()[-1])
