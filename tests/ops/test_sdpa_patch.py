"""`patch_sdpa`."""

import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

import anyattn as aa
from anyattn.ops.sdpa import patch as router_module

TORCH = torch._C._nn.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _leaves_torch_as_it_was():
    yield
    assert F.scaled_dot_product_attention is TORCH


@pytest.fixture
def x():
    return torch.randn(2, 2, 6, 8)


def attend(x, **options):
    return F.scaled_dot_product_attention(query=x, key=x, value=x, **options)


def test_reports_routes_and_counts(x):
    long = torch.randn(2, 400, 8)
    with aa.patch_sdpa() as router:
        results = [attend(x), attend(x, is_causal=True), attend(long)]
    attend(x)
    torch.testing.assert_close(results, [attend(x), attend(x, is_causal=True), attend(long)])
    assert router.routes == {"torch:cpu": 2, "cpu": 1}
    assert router.report() == "torch:cpu: 2\ncpu: 1"


@pytest.mark.parametrize("first", [0, 1])
def test_nested_patches_are_undone_in_any_order(x, first):
    routers = [aa.patch_sdpa(), aa.patch_sdpa(" Reference ")]
    attend(x)
    assert routers[0].routes == routers[1].routes == {"reference": 1}
    routers[first].undo()
    routers[first].undo()
    attend(x)
    assert routers[first].routes.total() == 1
    assert routers[1 - first].routes == ({"reference": 1, "torch:cpu": 1} if first else {"reference": 2})
    routers[1 - first].undo()


def test_init_is_called_and_lasts_until_the_last_patch_ends(monkeypatch):
    events = []

    def init():
        events.append("init")
        return router_module.Undo(lambda: events.append("undo"))

    monkeypatch.setattr(router_module, "init", init)
    outer, inner = aa.patch_sdpa(), aa.patch_sdpa()
    outer.undo()
    assert events == ["init", "init"]
    inner.undo()
    assert events == ["init", "init", "undo", "undo"]


def test_patching_again_uses_the_same_function():
    with aa.patch_sdpa():
        first = F.scaled_dot_product_attention
    with aa.patch_sdpa():
        assert F.scaled_dot_product_attention is first


def test_a_bad_filter_patches_nothing():
    with pytest.raises(ValueError, match="unknown backends"):
        aa.patch_sdpa("trtion")


def test_another_librarys_patch_on_top_survives(x):
    router = aa.patch_sdpa()
    ours = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = theirs = lambda *arguments, **options: 2 * ours(*arguments, **options)
    try:
        router.undo()
        assert F.scaled_dot_product_attention is theirs
        torch.testing.assert_close(attend(x), 2 * TORCH(x, x, x))
        assert not router.routes
        with aa.patch_sdpa() as again:
            torch.testing.assert_close(attend(x), 2 * TORCH(x, x, x))
        assert F.scaled_dot_product_attention is theirs and again.routes.total() == 1
    finally:
        F.scaled_dot_product_attention = TORCH


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_subclasses_and_nested_tensors_go_to_the_original(x):
    class Marked(torch.Tensor):
        pass

    nested = torch.nested.nested_tensor([x[0].transpose(0, 1), x[1, :, :3].transpose(0, 1)], layout=torch.jagged)
    with aa.patch_sdpa() as router:
        marked, jagged = attend(x.as_subclass(Marked)), attend(nested.transpose(1, 2))
        assert attend(x.to("meta")).is_meta
    assert router.routes == {"original": 3}
    assert type(marked) is Marked
    torch.testing.assert_close(jagged.unbind()[0], attend(x)[0])


def test_dtensor_goes_to_the_original(x):
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        spread = DTensor.from_local(x[0], init_device_mesh("cpu", (1,)), [Replicate()])
        with aa.patch_sdpa() as router:
            out = attend(spread)
    finally:
        torch.distributed.destroy_process_group()
    assert router.routes == {"original": 1}
    torch.testing.assert_close(out.to_local(), attend(x[0]))


@pytest.mark.parametrize("backends", [None, "cudnn"], ids=["served", "left_to_the_original"])
def test_causal_bias_is_recognised(x, backends):
    arguments = x[:, :, :2], x, x, causal_lower_right(2, 6)
    with aa.patch_sdpa(backends) as router:
        out = F.scaled_dot_product_attention(*arguments)
    assert list(router.routes) == ["original" if backends else "cpu"]
    torch.testing.assert_close(out, F.scaled_dot_product_attention(*arguments))


@pytest.mark.parametrize("imported", ["before", "after"])
def test_causal_bias_reaches_a_function_imported_before_the_patch(x, imported, monkeypatch):
    expected, name = attend(x, is_causal=True), "torch.nn.attention.bias"
    if imported == "after":
        monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr(torch.nn.attention, "bias")
    finders = list(sys.meta_path)
    with aa.patch_sdpa():
        bias = importlib.import_module(name).causal_lower_right(6, 6)
        torch.testing.assert_close(TORCH(x, x, x, bias), expected)
    assert sys.meta_path == finders and type(bias).__torch_function__.__module__ == name


def test_torchs_own_modules_are_routed():
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    with aa.patch_sdpa("reference") as router:
        out = layer(x, src_key_padding_mask=padding)
    assert router.routes == {"reference": 1}
    torch.testing.assert_close(out, layer(x, src_key_padding_mask=padding))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_still_works(x):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x)

    with aa.patch_sdpa():
        scripted, traced = torch.jit.script(model), torch.jit.trace(model, x[:1, :, :3])
    torch.testing.assert_close([scripted(x), traced(x)], [attend(x)] * 2)


@pytest.mark.parametrize(("backends", "ours"), [(None, True), ("cpu", True), ("cudnn", False)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_without_a_break_and_follows_the_patch(x, backends, ours, dynamic):
    graphs = []

    def record(graph, inputs):
        graphs.append("anyattn" in graph.code)
        return graph

    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=dynamic, backend=record)
    with aa.patch_sdpa(backends):
        outs = [compiled(x, is_causal=True) for _ in range(3)]
    outs.append(compiled(x, is_causal=True))
    assert graphs == [ours, False]
    torch.testing.assert_close(outs, [attend(x, is_causal=True)] * 4)


def test_causal_bias_under_compile(x):
    bias = causal_lower_right(2, 6)
    expected = F.scaled_dot_product_attention(x[:, :, :2], x, x, bias)
    torch._dynamo.reset()
    with aa.patch_sdpa():
        model = torch.compile(lambda x: F.scaled_dot_product_attention(x[:, :, :2], x, x, bias), backend="eager")
        torch.testing.assert_close(model(x), expected)
