"""Intel's and Apple's GPUs and any other accelerator, on a torch that pretends."""

import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import anyattn as aa
from anyattn.backends import torch_sdpa
from anyattn.compat import modes
from anyattn.platforms import generic, selection
from tests.harness import check, inputs
from tests.stand_ins import gpus
from tests.stand_ins.torch_gpu import lending
from tests.stand_ins.vendors import needs_no_gpu

pytestmark = needs_no_gpu
ARC = SimpleNamespace(
    name="Intel(R) Arc(TM) B580",
    platform_name="Level-Zero",
    total_memory=12 * 2**30,
    gpu_subslice_count=20,
    sub_group_sizes=[16, 32],
    has_bfloat16_conversions=True,
)
PLATFORMS = {"xpu": "xpu", "mps": "mps", "hpu": "generic", "mtia": "generic"}


@pytest.fixture
def pretend():
    def pretend(device_type, count=1):
        asked = []
        patch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(device_type))
        patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        for module in (torch.accelerator, torch.xpu, torch.mps):
            patch.setattr(module, "device_count", lambda: asked.append(1) or count)
        patch.setattr(torch.xpu, "get_device_properties", lambda index: ARC)
        patch.setattr(torch.mps, "recommended_max_memory", lambda: 2**34)
        patch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: True)
        return asked

    with gpus.unchosen() as patch:
        yield pretend


@pytest.mark.parametrize("device_type", PLATFORMS)
def test_a_tensor_finds_its_platform(pretend, device_type):
    pretend(device_type)
    platform = selection.platform_for(torch.device(device_type, 0))
    assert (platform.name, platform.device) == (PLATFORMS[device_type], torch.device(device_type))
    assert [name for name, one in selection.platforms().items() if not one.absent()] == [platform.name, "cpu"]
    assert [one.name for one in platform.backends] == ["torch_sdpa", "reference"]
    assert platform.properties().bfloat16 == (platform.name != "generic")


@pytest.mark.parametrize("device_type", PLATFORMS)
def test_a_build_without_a_device_uses_the_cpu_and_a_launch_asks_no_driver(pretend, device_type):
    asked = pretend(device_type, count=0)
    selection.launch_environment()
    selection.init_when_device_starts()
    assert not asked and aa.current_platform().name == "cpu"


def test_a_launch_waits_for_an_extension_that_the_program_imports_after_torch(pretend):
    selection.init_when_device_starts()
    pretend("hpu")
    assert aa.current_platform().name == "generic"


def test_the_cpu_gives_way_to_a_device_that_comes_after_it(pretend):
    assert aa.current_platform().name == "cpu"
    pretend("hpu")
    assert selection.platform_for(torch.device("hpu", 0)).name == aa.current_platform().name == "generic"


def test_services_that_a_device_lacks_do_nothing(pretend):
    pretend("hpu")
    platform = aa.current_platform()
    platform.empty_cache()
    platform.reset_peak_memory()
    assert platform.memory() is None


def test_a_compiled_graph_can_ask_for_the_generic_device():
    compiled = torch.compile(lambda x: x + len(generic.platform.device_type), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == len(generic.platform.device_type)


def test_sdpa_is_torchs_own(pretend):
    pretend("mps")
    x = torch.randn(2, 2, 400, 8).half()
    assert torch.equal(
        aa.current_platform().sdpa(x, x, x, scale=0.3), F.scaled_dot_product_attention(x, x, x, scale=0.3)
    )


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"mask": torch.arange(300) % 3 > 0}], ids=lambda x: str([*x])
)
def test_torchs_function_is_never_given_more_scores_than_the_limit(options):
    sizes, function = [], torch_sdpa.TORCH_SDPA

    def recording(q, k, *rest, **options):
        sizes.append(q.shape[:3].numel() * k.shape[2])
        return function(q, k, *rest, **options)

    with lending("torch_sdpa") as patch:
        patch.setattr(torch_sdpa, "MOST_SCORES", 100_000)
        patch.setattr(torch_sdpa, "TORCH_SDPA", recording)
        check("torch_sdpa", *inputs("cpu", (2, 300), size=8, dtype=torch.float32), **options)
    assert 0 < max(sizes) <= 100_000


def test_autocast_on_a_mac_is_seen(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    is_on = runpy.run_path(modes.__file__)["is_any_autocast_enabled"]
    assert not is_on()
    torch.set_autocast_enabled("mps", True)
    try:
        assert is_on()
    finally:
        torch.set_autocast_enabled("mps", False)


class OnMps(torch.Tensor):
    """As in torch 2.7, whose table of operators has no MPS kernel for these."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("_assert_async", "cummax", "cummin"):
            raise NotImplementedError(func.__name__)
        out = super().__torch_function__(func, types, args, kwargs)
        return out.as_subclass(torch.Tensor) if func.__name__ == "cpu" else out


def test_the_host_stands_in_for_operators_that_a_device_lacks():
    mask, ids = (torch.tensor(x).as_subclass(OnMps) for x in ([[0, 1, 1], [1, 0, 0]], [[-1, 0, 0, -1]]))
    assert aa.Packing.from_mask(mask, capacity=4).indices.tolist() == [1, 2, 3, -1]
    assert aa.RangeMask.from_blocks(ids).starts.flatten().tolist() == [0, 1, 1, 3]
    with pytest.raises(RuntimeError, match="must not exceed capacity"):
        aa.Packing.from_mask(mask, capacity=2)
