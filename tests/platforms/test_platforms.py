"""Which platform is chosen, when, and what each reports."""

import importlib
import inspect
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from anyattn.platforms import cpu, cuda, npu, rocm, selection, zluda
from anyattn.platforms.patches import Patch
from tests.harness import DEVICE
from tests.stand_ins import gpus
from tests.stand_ins.vendors import needs_no_gpu

MACHINES = {
    "cuda": {"device": gpus.H100, "cuda": "12.8"},
    "rocm": {"device": gpus.MI300, "hip": "6.4"},
    "zluda": {"device": gpus.RADEON, "cuda": "11.8"},
}
AOTRITON = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


@pytest.fixture
def patch():
    if torch.cuda.is_available():
        pytest.skip("the stand-ins replace parts of torch.cuda")
    with gpus.unchosen() as patch:
        patch.setenv("ANYATTN_DISABLE_TRITON", "1")
        yield patch


def pretend_npu(patch, count=2):
    found = SimpleNamespace(name="Ascend910B3", total_memory=2**36, cube_core_num=20, warp_size=None)
    module = SimpleNamespace(
        device_count=lambda: count, get_device_properties=lambda index: found, is_bf16_supported=lambda: True
    )
    patch.setattr(torch, "npu", module, raising=False)


def test_import_touches_no_device_and_chooses_nothing():
    code = (
        "import sys, torch, anyattn; from anyattn.platforms import selection, cuda, rocm, zluda, npu, cpu\n"
        "anyattn.attention(*[torch.ones(1, 2, 1, 8)] * 3); selection.launch_environment()\n"
        "assert selection._current is None and not torch.cuda.is_initialized()\n"
        "assert not {'triton', 'flash_attn', 'torch._dynamo'} & set(sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@pytest.mark.parametrize("name", MACHINES)
def test_each_gpu_is_recognised_and_the_others_say_why_not(patch, name):
    gpus.pretend(patch, **MACHINES[name])
    assert aa.current_platform().name == name and aa.current_platform().device == torch.device("cuda")
    assert [other for other, one in selection.platforms().items() if not one.absent()] == [name, "cpu"]


def test_an_npu_comes_first_even_when_torch_cuda_answers_for_it(patch):
    gpus.pretend(patch, **MACHINES["cuda"])
    pretend_npu(patch)
    platform = aa.current_platform()
    assert (platform, platform.communication_backend, platform.device_count()) == (npu.platform, "hccl", 2)
    assert platform.properties(1) == ("Ascend910B3", "Ascend910B3", 2**36, 20, None, None, True)


def test_builds_without_a_visible_device_use_the_cpu(patch):
    gpus.pretend(patch, **MACHINES["cuda"], count=0)
    pretend_npu(patch, count=0)
    assert aa.current_platform() is cpu.platform
    assert "CUDA_VISIBLE_DEVICES" in cuda.platform.absent() and "ASCEND_RT_VISIBLE_DEVICES" in npu.platform.absent()


def test_a_driver_that_raises_is_reported_and_passed_over(patch):
    gpus.pretend(patch, **MACHINES["cuda"])
    patch.setattr(torch.cuda, "_lazy_init", lambda: (_ for _ in ()).throw(RuntimeError("driver is too old")))
    with pytest.warns(UserWarning, match="driver is too old"):
        assert aa.current_platform() is cpu.platform


@pytest.mark.parametrize("value, name", [(" C pu ", "cpu"), ("", "cuda"), ("  ", "cuda"), ("CUDA", "cuda")])
def test_the_variable_ignores_case_and_spaces(patch, value, name):
    gpus.pretend(patch, **MACHINES["cuda"])
    patch.setenv("ANYATTN_PLATFORM", value)
    assert aa.current_platform().name == name


@pytest.mark.parametrize("value, message", [("tpu", "must be one of npu, zluda"), ("rocm", "not a ROCm build")])
def test_an_unknown_or_absent_platform_is_an_error_even_on_cpu_tensors(patch, value, message):
    patch.setenv("ANYATTN_PLATFORM", value)
    for use in (aa.current_platform, aa.init, lambda: aa.attention(*[torch.ones(1, 2, 1, 8)] * 3)):
        with pytest.raises(aa.PlatformError, match=message):
            use()


def test_cuda_cannot_be_forced_on_zluda(patch):
    gpus.pretend(patch, **MACHINES["zluda"])
    patch.setenv("ANYATTN_PLATFORM", "cuda")
    with pytest.raises(aa.PlatformError, match="ZLUDA"):
        aa.current_platform()


def test_a_tensor_goes_to_its_own_platform_or_is_an_error(patch):
    machine = gpus.pretend(patch, **MACHINES["rocm"])
    assert selection.platform_for(torch.device("cpu")) is cpu.platform and not machine.started
    assert selection.platform_for(torch.device("cuda", 0)) is rocm.platform
    with pytest.raises(aa.PlatformError, match="on xpu:0, but the rocm platform"):
        selection.platform_for(torch.device("xpu", 0))
    selection.deactivate()
    patch.setenv("ANYATTN_PLATFORM", "cpu")
    with pytest.raises(aa.PlatformError, match="on cuda:0, but the cpu platform"):
        selection.platform_for(torch.device("cuda", 0))


def test_eight_threads_patch_once_and_none_runs_ahead(patch):
    applied, barrier = [], threading.Barrier(8)
    patch.setattr(cpu.platform, "patches", (Patch("slow", "", lambda undo: (time.sleep(0.05), applied.append(1))),))

    def first_use(_):
        barrier.wait()
        return aa.current_platform(), len(applied)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(first_use, range(8))) == {(cpu.platform, 1)}


@pytest.mark.parametrize("first_use", ["program", "anyattn"])
def test_patches_can_wait_for_the_device_to_start(patch, first_use):
    machine = gpus.pretend(patch, **MACHINES["zluda"])
    selection.init_when_device_starts()
    assert torch.backends.cudnn.enabled and not machine.started
    (torch.cuda.init if first_use == "program" else aa.current_platform)()
    assert not torch.backends.cudnn.enabled
    selection.deactivate()
    assert torch.backends.cudnn.enabled


def test_launch_variables_start_no_device_and_respect_the_users(patch):
    machine = gpus.pretend(patch, **MACHINES["rocm"])
    assert selection.launch_environment() == {AOTRITON: "1"}
    patch.setenv(AOTRITON, "0")
    assert selection.launch_environment() == {} and not machine.started
    with aa.init():
        assert os.environ[AOTRITON] == "0"


def test_zluda_variables_are_not_given_to_what_may_be_cuda(patch):
    gpus.pretend(patch, **MACHINES["cuda"])
    assert selection.launch_environment() == {}
    patch.setenv("ANYATTN_PLATFORM", "zluda")
    assert selection.launch_environment() == zluda.platform.variables


@pytest.mark.parametrize(
    "reported, expected",
    [
        ("gfx942:sramecc+:xnack-", ("gfx942", 64, 65536, True)),
        ("gfx90a", ("gfx90a", 64, 65536, True)),
        ("gfx906", ("gfx906", 64, 65536, False)),
        ("gfx950", ("gfx950", 64, 163840, True)),
        ("gfx1030", ("gfx1030", 32, 65536, False)),
        ("gfx1201", ("gfx1201", 32, 65536, True)),
        ("gfx13ff", ("gfx13ff", 32, 65536, True)),
        ("AMD Radeon RX 9070", ("unknown", None, None, False)),
    ],
)
def test_rocm_properties(patch, reported, expected):
    device = gpus.properties("AMD", gcnArchName=reported)
    gpus.pretend(patch, device, hip="6.4")
    found = aa.current_platform().properties()
    assert (found.architecture, found.warp_size, found.shared_memory, found.bfloat16) == expected
    assert torch.cuda.get_device_properties(0) is device


def test_devices_as_people_name_them(patch):
    gpus.pretend(patch, **MACHINES["cuda"], count=2)
    assert {cuda.platform.device_index(x) for x in (1, "1", " CUDA:1", torch.device("cuda:1"), torch.tensor(1))} == {1}
    assert cuda.platform.properties("cuda") == ("NVIDIA H100", "sm_90", 2**34, 48, 32, 232448, True)
    for bad, message in ((2, "from 0 to 1"), (-1, "from 0 to 1"), ("cpu", "must be a cuda device")):
        with pytest.raises(ValueError, match=message):
            cuda.platform.device_index(bad)


@needs_no_gpu
def test_the_first_use_may_be_inside_a_compiled_graph(patch):
    @torch.compile(fullgraph=True, backend="eager")
    def shifted(x):
        return x + torch.ones(2, device=aa.current_platform().device) + len(selection.platform_for(x.device).name)

    assert shifted(torch.zeros(2)).tolist() == [4, 4]


@pytest.mark.parametrize("name", ["cuda", "rocm", "zluda", "npu", "xpu", "mps", "generic", "cpu"])
def test_every_platform_exports_the_facades_functions(name):
    platform = importlib.import_module(f"anyattn.platforms.{name}").platform
    for function in ("pad", "unpad", "sdpa"):
        ours, facade = (inspect.signature(getattr(owner, function)).parameters for owner in (platform, aa))
        assert [(p.name, p.kind, p.default) for p in ours.values()] == [
            (p.name, p.kind, p.default) for p in facade.values()
        ]
    assert platform.backends[-1].name == "reference"


def test_this_machines_services():
    platform = aa.current_platform()
    platform.set_device(0)
    platform.manual_seed(3)
    x = torch.randn(2, 2, 5, 8, device=platform.device)
    platform.manual_seed(3)
    assert x.device.type == DEVICE.type and torch.equal(x, torch.randn_like(x))
    packing = aa.Packing.from_mask(torch.tensor([[1, 0], [1, 1]]))
    assert torch.equal(platform.pad(platform.unpad(x, packing), packing), aa.pad(aa.unpad(x, packing), packing))
    assert torch.equal(platform.sdpa(x, x, x, is_causal=True), aa.sdpa(x, x, x, is_causal=True))

    start, end, stream = platform.new_event(), platform.new_event(), platform.new_stream()
    with platform.use_stream(stream):
        assert platform.current_stream() == stream
        assert platform.raw_stream() == getattr(stream, "cuda_stream", 0)
        start.record()
        end.record()
    platform.synchronize()
    assert end.query() and start.elapsed_time(end) >= 0

    platform.empty_cache()
    platform.reset_peak_memory()
    memory, properties = platform.memory(), platform.properties()
    assert properties.compute_units > 0 and platform.device_count() > 0
    if DEVICE.type == "cuda":
        assert 0 < memory.allocated <= memory.peak <= memory.reserved < memory.total and memory.free < memory.total
        assert properties.shared_memory >= 65536 and properties.warp_size in (32, 64)
    else:
        assert memory is None


def test_the_package_never_trusts_is_cuda():
    """torch-npu's `transfer_to_npu` makes it true of NPU tensors."""
    sources = Path(aa.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if ".is_cuda" in path.read_text(encoding="utf-8")]
