"""The real packages that call the shims, in real processes. They are installed, so the tests run only when named:

    python -m pytest tests/consumers/doors.py tests/consumers/trainers.py

Each set goes, without its dependencies, into a folder of pytest's cache, over this environment's torch.
"""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_run import ROOT, succeeds

PROGRAMS = Path(__file__).with_name("programs")
SETS = {
    "doors": """
        xformers==0.0.35 megatron-core==0.16.1 openrlhf==0.11.2 ring-flash-attn==0.1.8 torchtitan==0.5.0
        spmd-types==0.3.1 torch-remat==0.2.2
    """,
    "transformers-4": "transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2",
    "trainers": """
        trl==1.21.0 sentence-transformers==6.3.0 peft==0.22.0 datasets==5.2.0 pandas==3.1.2 pyarrow==27.0.0
        scikit-learn==1.9.1 scipy==1.17.1 dill==0.4.1 joblib==1.6.0 multiprocess==0.70.19 narwhals==2.31.0
        threadpoolctl==3.8.0 xxhash==4.1.0 cloudpickle==3.1.3
    """,
}


@pytest.fixture(scope="session")
def program(pytestconfig):
    """Runs one of `programs/` beside a set of packages, and returns the JSON that it prints last.

    `options` are those of `anyattn run`; None runs the program on plain Python.
    """

    def installed(name):
        pins = SETS[name].split()
        folder = pytestconfig.cache.mkdir(f"{name}-{hashlib.sha256(str(pins).encode()).hexdigest()[:8]}")
        folder /= "site-packages"  # under any other name, datasets tries to pickle pyarrow's modules whole
        if not (folder / "complete").exists():
            options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--ignore-requires-python"]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", folder, *pins], check=True)
            (folder / "complete").touch()
        return folder

    def run(script, packages, *arguments, options=()):
        variables = {"PYTHONPATH": os.pathsep.join(map(str, [installed(packages), ROOT])), "CUDA_VISIBLE_DEVICES": ""}
        variables |= {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
        if options is None:
            command = [sys.executable, PROGRAMS / script, *arguments]
            printed = subprocess.check_output(command, env=os.environ | variables, text=True)
        else:
            printed = succeeds(PROGRAMS / script, *arguments, options=options, **variables)
        return json.loads(printed.splitlines()[-1])

    return run
