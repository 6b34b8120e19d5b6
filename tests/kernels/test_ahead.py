"""A training step's kernels are compiled side by side, and they are the ones that it then launches."""

import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

import triton
from triton.runtime import _async_compile

import anyattn as aa
from anyattn.core.describe import describe
from anyattn.core.dropout import draw_noise
from anyattn.kernels import ahead, launch
from anyattn.kernels.portable import launchers
from tests.stand_ins import driver

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the driver is a stand-in")
CASES = {
    "packed": ((300,), {"packing": aa.Packing.from_lengths([200, 100]), "causal": True}),
    "groups": ((300,), {"packing": aa.Packing.from_groups([100], [[150, 50]]), "causal": True}),
    "dense": ((2, 300), {"dropout": 0.1, "sinks": torch.ones(4), "return_lse": True}),
    "masked": ((2, 300), {"mask": torch.ones(2, 1, 300, 300, dtype=torch.bool)}),
}


def training_call(tokens, options):
    q, k = (torch.zeros(*tokens, heads, 64, dtype=torch.float16, requires_grad=True) for heads in (4, 2))
    call = describe(q, k, k, **options)
    return call._replace(noise=draw_noise(q, k)) if call.dropout else call


@pytest.mark.parametrize("case", CASES)
def test_the_rehearsal_names_the_kernels_of_the_step(case, monkeypatch):
    found, target = {"cpu": set(), "meta": set()}, launch.target(torch.device("cpu"))

    def note(kernel, device, examples, constants):
        found[device.type].add((kernel, launch._signature(examples), tuple(constants.items())))
        return lambda grid, arguments: None

    monkeypatch.setattr(launch, "runner", note)
    monkeypatch.setattr("anyattn.kernels.portable.configs.target", lambda device: target)
    call = training_call(*CASES[case])
    ahead.compile_step(launchers.forward, launchers.backward, call)
    assert not found["cpu"]
    with torch.no_grad():
        attended = launchers.forward(call)
        grad_lse = torch.ones(attended.lse.shape) if call.return_lse else None
        launchers.backward(call, attended, torch.ones_like(attended.out), grad_lse)
    assert found["meta"] == found["cpu"] != set()


def test_kernels_and_launchers_build_side_by_side_and_leave_nothing_behind(monkeypatch):
    built, both = [], threading.Barrier(2, timeout=30)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(launcher_cls=lambda *x: built.append(x)))

    def compile_kernel(name):
        warnings.simplefilter("ignore", DeprecationWarning)
        both.wait()
        return SimpleNamespace(src=name, metadata=None)

    def forward(call):
        _async_compile.active_mode.get().executor.submit(lambda: compile_kernel("forward"))
        return SimpleNamespace(out=None)

    def backward(*_):
        _async_compile.active_mode.get().executor.submit(lambda: compile_kernel("backward"))
        raise NotImplementedError("no meta kernel")

    before = list(warnings.filters), threading.active_count()
    ahead.compile_step(forward, backward, training_call(*CASES["packed"]))
    assert sorted(built) == [("backward", None), ("forward", None)]
    assert (warnings.filters, threading.active_count()) == before


@pytest.mark.skipif(launch.TRITON_VERSION != (3, 6), reason="the stand-in is 3.6's driver")
def test_only_a_training_call_that_lacks_a_kernel_rehearses(monkeypatch):
    driver.install(monkeypatch).computes = False
    steps = []
    monkeypatch.setattr(ahead, "compile_step", lambda forward, backward, call: steps.append(backward))
    inner = ahead.compiling_ahead(lambda call: launchers.forward(call.real), "inner")
    forward = ahead.compiling_ahead(inner, "outer")
    for case, training, expected in (("dense", False, []), ("packed", True, ["outer"]), ("packed", True, ["outer"])):
        real, q = training_call(*CASES[case]), SimpleNamespace(is_cuda=True)
        forward(SimpleNamespace(real=real, q=q, training=training, neighborhood=None))
        assert steps == expected
