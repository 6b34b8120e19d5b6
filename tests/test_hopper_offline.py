"""The Gluon kernels build for the H100 on the installed Triton, fit it, and show none of the faults seen so far."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton.experimental.gluon")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds nothing to it")
def test_the_kernels_build_and_are_sound():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.hopper_offline"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    built = {line.split()[-1] for line in done.stdout.splitlines()}
    assert built == {"attend", "differentiate", "one_gradient", "attend_in_crews", "differentiate_in_crews"}
