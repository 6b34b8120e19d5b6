"""ZLUDA's patches, against real libraries that the tests build and a torch that pretends."""

import _ctypes
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.core.describe import describe
from anyattn.dispatch import routing
from anyattn.platforms import selection, zluda
from anyattn.platforms.zluda.triton_driver import bus_width
from tests.stand_ins import gpus
from tests.stand_ins.vendors import needs_no_gpu

pytestmark = [needs_no_gpu, pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc")]

BUILDS = {
    "fork": ("libcuda.so.1", "-DDRIVER"),
    "stable": ("libcuda.so.1", "-DDRIVER", "-DNIGHTLY=0"),
    "nightly": ("libcuda.so.1", "-DDRIVER", "-DNIGHTLY=1"),
    "miopen": ("libMIOpen.so.1",),
    "upstream": ("libcuda.so.1",),
    "hip6": ("libamdhip64.so.6", "-DHIP=1160", "-DPROPERTIES=hipGetDevicePropertiesR0600"),
    "hip5": ("libamdhip64.so.5", "-DHIP=396", "-DPROPERTIES=hipGetDeviceProperties"),
}
HIP_STREAM = 0x7F12_3456_7890
SIDE_STREAM = ctypes.c_void_p(HIP_STREAM)  # ZLUDA's own object, which holds HIP's handle


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("zluda"), Path(__file__).parents[1] / "stand_ins" / "zluda.c"
    for name, (soname, *flags) in BUILDS.items():
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", *flags, source, "-o", folder / f"{name}.so"]
        subprocess.run(command, check=True)
    return folder


@pytest.fixture
def load(built):
    """Loads a library by its path, as ZLUDA's launchers do; anyattn must then find it by name."""
    loaded = []
    yield lambda *names: loaded.extend(ctypes.CDLL(str(built / f"{name}.so")) for name in names)
    for library in loaded:
        while _is_loaded(library._name):
            _ctypes.dlclose(library._handle)


def _is_loaded(path):
    return path in Path("/proc/self/maps").read_text()


@pytest.fixture
def machine(load):
    with gpus.unchosen() as patch:
        patch.setenv("ANYATTN_DISABLE_TRITON", "1")
        state = gpus.pretend(patch, gpus.RADEON, cuda="11.8")
        state.patch = patch
        yield state


def everything_patched():
    from torch._dynamo import device_interface
    from torch._inductor import config

    switches = torch.backends.cuda
    return (
        dict(os.environ),
        torch.backends.cudnn.enabled,
        *(switches.flash_sdp_enabled(), switches.mem_efficient_sdp_enabled(), switches.cudnn_sdp_enabled()),
        torch.version.hip,
        torch.cuda._get_device_properties,
        torch._C._cuda_getCurrentRawStream,
        device_interface.get_cuda_stream,
        vars(device_interface.CudaInterface)["get_raw_stream"],
        getattr(config, "use_static_cuda_launcher", None),
    )


@pytest.mark.parametrize("hip", [None, "6.2"], ids=["plain", "host_set_hip"])
def test_it_comes_before_rocm_and_cuda(machine, hip):
    machine.patch.setattr(torch.version, "hip", hip)
    assert aa.current_platform() is zluda.platform
    assert aa.current_platform().communication_backend == "gloo"
    assert "ZLUDA" in selection.platforms()["cuda"].absent()
    assert "not a ROCm build" in selection.platforms()["rocm"].absent()


@pytest.mark.parametrize("libraries", ["nightly miopen", "nightly", "stable miopen", "fork miopen"])
def test_cudnn_stays_on_for_a_nightly_build_with_miopen(machine, load, libraries):
    load(*libraries.split())
    with aa.init():
        assert (
            torch.backends.cudnn.enabled == torch.backends.cuda.cudnn_sdp_enabled() == (libraries == "nightly miopen")
        )
        assert not torch.backends.cuda.flash_sdp_enabled()


def test_init_switches_off_what_fails_and_undo_is_exact(machine, load):
    load("fork", "hip6")
    torch.cuda.init()
    before = everything_patched()
    with aa.init():
        switches = torch.backends.cuda
        assert not torch.backends.cudnn.enabled and switches.math_sdp_enabled()
        assert not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())
        assert not switches.cudnn_sdp_enabled()
        assert not getattr(torch._inductor.config, "use_static_cuda_launcher", False)
        assert (os.environ["DISABLE_ADDMM_CUDA_LT"], torch.version.hip) == ("1", "6.2.41134")
        once = everything_patched()
        aa.init().undo()
        assert everything_patched() == once
    assert everything_patched() == before


def test_a_failing_patch_rolls_back_the_others(machine, load):
    load("fork", "hip6")
    torch.cuda.init()
    before = everything_patched()
    machine.patch.setenv("ANYATTN_DISABLE_TRITON", "perhaps")  # which only the last patch reads
    with pytest.raises(aa.PlatformError, match=r"Triton driver: ValueError.*perhaps"):
        aa.init()
    machine.patch.setenv("ANYATTN_DISABLE_TRITON", "1")
    assert everything_patched() == before


@pytest.mark.parametrize("handle, expected", [(0, 0), (1, 0), (2, 2), (ctypes.addressof(SIDE_STREAM), HIP_STREAM)],
                         ids=["null", "legacy", "per_thread", "side"])  # fmt: skip
@pytest.mark.parametrize("torch_function", ["builtin", "host_translates"])
def test_streams_are_translated_once_under_every_name(machine, load, handle, expected, torch_function):
    from torch._dynamo import device_interface

    load("fork")
    machine.stream = handle
    function = {0: handle}.get if torch_function == "builtin" else lambda index: expected
    machine.patch.setattr(torch._C, "_cuda_getCurrentRawStream", function)
    aa.init()
    assert aa.current_platform().raw_stream() == torch._C._cuda_getCurrentRawStream(0) == expected
    assert device_interface.get_cuda_stream(0) == device_interface.CudaInterface().get_raw_stream(0) == expected


def test_a_failed_translation_is_an_error_and_not_the_default_stream(machine, load):
    load("fork")
    machine.stream = 3
    with pytest.raises(aa.PlatformError, match="error 400"):
        aa.current_platform().raw_stream()


def test_upstream_streams_pass_through(machine, load):
    load("upstream")
    machine.stream = HIP_STREAM
    assert aa.current_platform().raw_stream() == HIP_STREAM


def test_dynamo_imported_while_patched_is_restored_too(machine, load):
    load("fork")
    original = torch._C._cuda_getCurrentRawStream
    machine.patch.delitem(sys.modules, "torch._dynamo.device_interface")
    with aa.init():
        bound = torch._C._cuda_getCurrentRawStream
        late = SimpleNamespace(get_cuda_stream=bound, caching_worker_device_properties={"cuda": ["stale"]})
        late.CudaInterface = type("CudaInterface", (), {"get_raw_stream": staticmethod(bound)})
        sys.modules["torch._dynamo.device_interface"] = late
    assert bound is not original and late.get_cuda_stream is late.CudaInterface().get_raw_stream is original
    assert not late.caching_worker_device_properties


@pytest.mark.parametrize("hip", ["hip6", "hip5"])
def test_properties_are_filled_in_for_torch_and_inductor(machine, load, hip):
    from torch._inductor.runtime.hints import DeviceProperties

    load("fork", hip)
    device = torch.device("cuda", 0)
    assert DeviceProperties.create(device).regs_per_multiprocessor == 0
    with aa.init():
        found = torch.cuda.get_device_properties(0)
        assert (found.gcnArchName, found.regs_per_multiprocessor, found.total_memory) == ("gfx1100", 65536, 2**34)
        seen = DeviceProperties.create(device)
        assert (seen.type, seen.cc, seen.regs_per_multiprocessor) == ("hip", "gfx1100", 65536)
        assert aa.current_platform().properties() == ("AMD Radeon RX 7900 XT", "gfx1100", 2**34, 48, 32, 65536, True)
    assert torch.cuda.get_device_properties(0) is gpus.RADEON
    assert DeviceProperties.create.cache_info().currsize == 0


@pytest.fixture
def triton_runtime(machine):
    """Triton's real choice of driver and its real AMD driver, but for the part that is compiled against HIP."""
    runtime = pytest.importorskip("triton.runtime")
    amd_driver = pytest.importorskip("triton.backends").backends["amd"].driver
    utils = SimpleNamespace(get_device_properties=lambda index: {"arch": "gfx1100", "warpSize": 32, "mem_bus_width": 0})
    machine.patch.setitem(amd_driver.__init__.__globals__, "HIPUtils", lambda: utils)
    machine.patch.setattr(torch.cuda, "is_available", lambda: True)
    machine.patch.setattr(torch.cuda, "current_device", lambda: 0)
    machine.patch.delenv("ANYATTN_DISABLE_TRITON")
    machine.amd_globals, before = amd_driver.__init__.__globals__, dict(vars(runtime.driver))
    yield runtime
    selection.deactivate()
    vars(runtime.driver).update(before)


@pytest.mark.parametrize("used_before", [False, True])
def test_triton_gets_its_amd_driver_with_translated_streams(machine, load, triton_runtime, used_before):
    load("fork", "hip6")
    machine.stream, driver = ctypes.addressof(SIDE_STREAM), triton_runtime.driver
    if used_before:
        driver.set_active(SimpleNamespace(name="NVIDIA's"))
    before = dict(vars(driver))
    with aa.init():
        target = driver.active.get_current_target()
        assert (target.backend, target.arch) == ("hip", "gfx1100")
        assert driver.active.get_current_stream(0) == HIP_STREAM
        utils = driver.active.utils
        assert utils.get_device_properties(0)["mem_bus_width"] == 320
    assert all(vars(driver)[name] is value for name, value in before.items())
    assert utils.get_device_properties(0)["mem_bus_width"] == 0


def test_our_kernels_serve_exactly_while_the_patches_hold(machine, load, triton_runtime):
    from anyattn.kernels import launch

    load("fork", "hip6")
    device, backend = torch.device("cuda", 0), registry.backends()["triton"]
    machine.patch.setattr(torch.cuda, "_exchange_device", lambda index: -1)
    q = torch.ones(1, 8, 9, 59, dtype=torch.float16, requires_grad=True)
    traits = describe(q, q[:, :, :3], q[:, :, :3], causal=True).traits()._replace(device=device)
    assert not backend.serves(device)
    with aa.init():
        assert backend.serves(device) and routing.explain(zluda.platform, traits, None).backend == "triton"
        assert launch.target(device) == ("hip", "gfx1100", 48)
    launch.target.cache_clear()
    assert not backend.serves(device)


def test_triton_never_falls_back_to_its_nvidia_driver(machine, triton_runtime):
    def no_hip():
        raise OSError("cannot locate libamdhip64.so")

    machine.patch.setitem(machine.amd_globals, "HIPUtils", no_hip)
    triton_runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: "sm_88"))
    aa.init()
    with pytest.raises(OSError, match="libamdhip64"):
        triton_runtime.driver.active.get_current_target()


def test_without_triton_attention_takes_the_plain_torch_route(machine):
    q = torch.ones(1, 8, 6, 40, dtype=torch.float16, requires_grad=True)
    traits = describe(q, q[:, :, :2], q[:, :, :2], causal=True).traits()._replace(device=torch.device("cuda", 0))
    route = routing.explain(aa.current_platform(), traits, None)
    assert route == ("reference", {"triton": "ANYATTN_DISABLE_TRITON is set"})


@pytest.mark.parametrize(
    "model, width", [("RX 7900 XTX", 384), ("RX 7900 XT", 320), ("RX 9060 XT", 128), ("RX 6700", 160), ("780M", 128)]
)
def test_bus_width_matches_the_whole_model(model, width):
    assert bus_width(f"AMD Radeon {model} [ZLUDA]") == width
