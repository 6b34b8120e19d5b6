"""Runs the Gluon kernels: on a Hopper GPU as they are, and elsewhere in a stand-in that runs their source."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.core.describe import describe
from anyattn.dispatch.attention import attend_call
from tests import harness
from tests.harness import DEVICE, compare, device_for

pytest.importorskip("triton", minversion="3.6")

from anyattn.kernels import launch
from anyattn.kernels.hopper import launchers
from anyattn.kernels.hopper.short import biases
from anyattn.kernels.hopper.short import launchers as short


def use_kernels(monkeypatch):
    if DEVICE.type == "cuda":
        device_for("hopper")
        return
    from tests.stand_ins import gluon

    real, target = launch.interpret, launch.target(DEVICE)

    def interpret(kernel, *arguments):
        (gluon.interpret if type(kernel).__name__.startswith("Gluon") else real)(kernel, *arguments)

    def attend(_, *tensors, **options):
        results = attend_call(SimpleNamespace(backends=[backend]), describe(*tensors, **options), "hopper")
        return results if options.get("return_lse") else results[0]

    monkeypatch.setattr(launch, "interpret", interpret)
    monkeypatch.setattr(backend, "refusal", lambda traits: None)
    for module in (launchers, short):
        monkeypatch.setattr(module, "target", lambda device: target._replace(num_sms=4))
    monkeypatch.setattr(harness, "attend", attend)


def spy_on_bias_gradients(monkeypatch):
    """The portable kernels take any bias that these leave, so a test must see which ran."""
    monkeypatch.setattr("anyattn.kernels.plan.Plan.rehearse", lambda *given: None)
    monkeypatch.setattr(biases, "gradient", spy := mock.Mock(wraps=biases.gradient))
    return spy


def run(tensors, grad, **options):
    """The output and the gradients. A fourth tensor is a bias."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = harness.attend("hopper", *leaves[:3], **dict(zip(["bias"], leaves[3:])), **options)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def matches_the_reference(tensors, lse_grad=False, **options):
    """Both draw the same dropout noise. A fourth tensor is a bias."""

    def seeded(attend):
        def attend_seeded(q, k, v, *learned):
            torch.manual_seed(1)
            return attend(q, k, v, **dict(zip(["bias"], learned)), return_lse=True, **options)

        return attend_seeded

    ours, theirs = functools.partial(harness.attend, "hopper"), functools.partial(aa.attention, backend="reference")
    compare(seeded(ours), seeded(theirs), tensors, ["dq", "dk", "dv", "bias"], lse_grad)


def random_band(draw):
    window = draw.choice([None, (draw.randrange(300), draw.choice([None, draw.randrange(200)]))])
    return {"causal": draw.choice([False, True, "top_left"]), "window": window}
