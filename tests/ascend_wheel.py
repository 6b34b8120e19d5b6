"""Checks against the real torch-npu wheel, which would break every other test if it were installed beside them.

    python -m pytest tests/ascend_wheel.py

The wheel goes into a folder of its own, over this environment's CPU build of torch. Empty libraries stand in for the
CANN toolkit, which is enough for torch-npu to load and declare its operators.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
TOOLKIT = ("ascendcl", "hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
DEVICE_COUNT = """#include <stdlib.h>
int aclrtGetDeviceCount(unsigned *count) { *count = getenv("PRETEND_NPU") != 0; return 0; }"""

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(torch.version.cuda or torch.version.hip),
    reason="torch-npu needs Linux and a CPU build of torch",
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, version = tmp_path_factory.mktemp("torch_npu"), torch.__version__.split("+")[0]
    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder, f"torch-npu=={version}"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


@pytest.fixture(scope="module")
def toolkit(site, tmp_path_factory):
    folder, package = tmp_path_factory.mktemp("toolkit"), site / "torch_npu"
    libraries = [*package.glob("_C*.so"), *package.glob("lib/*.so")]
    undefined = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    # Only the toolkit's names: stubbing every undefined one would also replace dlopen and pthread_create.
    names = set(re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w+)", undefined))
    stubs = {name: f"int {name}() {{ return 0; }}" for name in names} | {"aclrtGetDeviceCount": DEVICE_COUNT}
    (folder / "stub.c").write_text("\n".join(stubs.values()))
    subprocess.run(["cc", "-shared", "-fPIC", folder / "stub.c", "-o", folder / "stub.so"], check=True)
    for name in TOOLKIT:
        shutil.copy(folder / "stub.so", folder / f"lib{name}.so")
    return folder


def python(site, *arguments, toolkit=None, succeeds=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT))), "LD_LIBRARY_PATH": str(toolkit or "")}
    environment |= variables
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stderr


def test_the_stand_in_has_the_wheels_schemas(site, toolkit):
    code = """if True:
        import anyattn, sys, torch
        from tests.stand_ins.ascend import SCHEMAS
        assert "torch_npu" in sys.modules, "importing anyattn first must still load a working torch-npu"
        for name, ours in SCHEMAS.items():
            theirs = getattr(torch.ops.npu, name).default._schema
            assert str(theirs) == f"npu::{name}{ours}", theirs
    """
    python(site, "-c", code, toolkit=toolkit)


def test_the_wheel_has_every_service_that_the_platform_uses(site, toolkit):
    code = """if True:
        import torch, torch_npu, anyattn
        from anyattn.platforms.npu import platform
        for name in '''device_count get_device_name get_device_properties is_bf16_supported _lazy_call Stream Event
                stream current_stream mem_get_info memory_allocated max_memory_allocated memory_reserved
                reset_peak_memory_stats empty_cache'''.split():
            assert callable(getattr(platform.module, name))
        assert callable(torch_npu._C._npu_getCurrentRawStream)
        assert platform.communication_backend == torch.distributed.get_default_backend_for_device("npu")
        assert "sees no NPU" in platform.absent() and anyattn.current_platform().name == "cpu"
    """
    python(site, "-c", code, toolkit=toolkit)


@pytest.mark.parametrize("imports", ["torch_npu, torch", "torch, torch_npu"])
def test_anyattn_run_chooses_the_npu_whichever_is_imported_first(site, toolkit, imports):
    code = f"import {imports}, anyattn; print(anyattn.current_platform().name)"
    assert python(site, "-m", "anyattn", "run", "-c", code, toolkit=toolkit, PRETEND_NPU="1").split()[-1] == "npu"


def test_transfer_to_npu_leads_to_no_cuda_function(site, toolkit):
    """It makes `is_cuda` mean `is_npu`. Our tensors must be the CPU's, so they claim to be the NPU's."""
    code = """if True:
        import torch, torch_npu
        from torch_npu.contrib import transfer_to_npu
        assert torch.Tensor.is_cuda is torch.Tensor.is_npu
        torch.Tensor.is_cuda = True
        torch.cuda.is_current_stream_capturing = lambda: False
        import anyattn as aa
        from anyattn.shims.flash_attn import flash_attn_varlen_func
        from tests.stand_ins.vendors import serving

        packing, x = aa.Packing.from_mask(torch.tensor([[1, 1, 0], [1, 1, 1]])), torch.randn(2, 3, 2, 8).half()
        with serving("npu"):
            for _ in range(3):
                q, offsets = aa.unpad(x.requires_grad_(), packing), torch.tensor([0, 2, 5], dtype=torch.int32)
                out = aa.attention(q, q, q, packing=packing, causal=True, backend="npu")
                assert torch.equal(out, flash_attn_varlen_func(q, q, q, offsets, offsets, 3, 3, causal=True))
                (aa.pad(out, packing) + aa.attention(x, x, x) + aa.sdpa(x, x, x)).sum().backward()
    """
    python(site, "-W", "ignore", "-c", code, toolkit=toolkit)


def test_the_shared_suites_pass_through_the_wheels_operators(site, toolkit):
    files = "tests/backends/test_vendor_conformance.py", "tests/backends/test_vendor_backends.py"
    # With torch-npu loaded, torch's own checkpointing starts the NPU even for CPU tensors.
    options = "-q", "-p", "no:cacheprovider", "-W", "ignore", "-k", "npu and not flash and not checkpointing"
    summary = python(site, "-m", "pytest", *options, *files, toolkit=toolkit)
    assert int(re.search(r"(\d+) passed", summary)[1]) >= 100


def test_without_the_toolkit_the_cpu_works_and_doctor_says_what_to_do(site):
    assert "torch_npu" in python(site, "-c", "import torch", succeeds=False)
    report = json.loads(python(site, "-m", "anyattn", "doctor", "--json"))
    assert report["ok"] and report["platform"] == "cpu" and report["self_tests"]
    assert re.search(r"libhccl.*CANN.*pip uninstall torch-npu", report["platforms"]["npu"])


def test_without_the_toolkit_anyattn_run_starts_a_program_that_imports_torch(site, tmp_path):
    (tmp_path / "train.py").write_text("import torch; print(torch.ones(2).sum().item())")
    assert python(site, "-m", "anyattn", "run", tmp_path / "train.py").strip() == "2.0"
