"""What the backend refuses, and its check of a new Triton release."""

import pytest
import torch

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.backends.triton import backend as portable
from anyattn.core.describe import describe
from tests.harness import DEVICE, inputs

# isort: split
from anyattn.backends.hopper import self_check

pytestmark = pytest.mark.usefixtures("kernels")


def broken(*_):
    raise RuntimeError("no such operation")


def doubled(*arguments):
    gradients = type(backend).backward(backend, *arguments)
    return gradients._replace(k=2 * gradients.k)


@pytest.mark.parametrize(
    "faults, reason", [({}, None), ({"forward": broken}, "no such operation"), ({"backward": doubled}, "disagrees")]
)
def test_a_new_triton_release_is_checked_once(monkeypatch, faults, reason):
    monkeypatch.setattr("anyattn.backends.hopper._device_failure", lambda device: None)
    monkeypatch.setattr(self_check, "_RUN_ON_HARDWARE", ())
    monkeypatch.setattr(self_check, "_LENGTHS", [130, 20])
    for name, fault in faults.items():
        monkeypatch.setattr(backend, name, fault)
    self_check.disagreement.cache_clear()
    for length in (10, 900):
        q, k, v = inputs(DEVICE, (length,), heads=2, kv_heads=1)
        call = describe(q.requires_grad_(), k, v, packing=aa.Packing.from_lengths([length]), causal=True)
        found = list(backend.constraints(call.traits()))
        assert found == [] if reason is None else reason in found[0]
    assert self_check.disagreement.cache_info().misses == 1
    self_check.disagreement.cache_clear()


@pytest.mark.parametrize("name, axis", [("mask", 2), ("bias", 1)])
@pytest.mark.parametrize("shared", [False, True])
def test_the_check_tries_each_form_that_has_its_own_kernels(name, axis, shared):
    """A call's traits do not say whether queries share its mask, or heads its bias."""

    class Faulty:
        def forward(self, call):
            if (getattr(call, name).shape[axis] == 1) == shared:
                broken()
            return portable.forward(call)

    q, k, v = inputs(DEVICE, (1, 8), heads=2, kv_heads=2)
    given = torch.ones(1, 2, 8, 8, dtype=torch.bool if name == "mask" else q.dtype, device=DEVICE)
    call = describe(q.detach(), k.detach(), v.detach(), **{name: given})
    assert "no such operation" in self_check.disagreement(Faulty(), call.traits()._replace(k_length=64))


def traits(tokens, size=128, **options):
    q = torch.empty(*tokens, 16, size, dtype=torch.bfloat16, device="meta")
    return describe(q, q, q, **options).traits()


@pytest.mark.parametrize(
    "size, options, reason",
    [
        (100, {}, "multiples of 8"),
        (520, {}, "up to 512"),
        (128, {"scale": -1.0}, "positive"),
        (128, {"bias": torch.empty(8, 8, device="meta", requires_grad=True)}, "with a learned bias"),
    ],
)
def test_refusals_say_why(monkeypatch, size, options, reason):
    monkeypatch.setattr("anyattn.backends.hopper._device_failure", lambda device: None)
    call = traits((1, 8), size, **options)._replace(device=DEVICE)
    assert reason in "; ".join(backend.constraints(call))
