"""Compiled dropout on torch's efficient operator: the real one on a GPU, and elsewhere its stand-in."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from anyattn.dispatch import replay
from tests.harness import DEVICE, inputs
from tests.stand_ins.torch_gpu import serving

KEYS = 64


@pytest.fixture(autouse=True)
def _a_gpu_without_our_kernels(monkeypatch):
    monkeypatch.setattr(replay, "is_wanted", lambda device: True)
    with contextlib.nullcontext() if DEVICE.type == "cuda" else serving("efficient"):
        yield


@pytest.mark.parametrize("case", ["dense", "packed", "checkpointed"])
def test_each_call_drops_anew_and_its_gradient_follows_it(case):
    packing = aa.Packing.from_lengths([KEYS] * 2).to(DEVICE) if case == "packed" else None
    q, k, _ = inputs(DEVICE, (2, KEYS), size=KEYS, kv_heads=4)
    one_hot = torch.eye(KEYS).to(q)[:, None].expand_as(q).clone().requires_grad_()  # the output is then the weights

    def layer(*tensors):
        tensors = [x.flatten(0, 1) for x in tensors] if packing else tensors
        return aa.attention(*tensors, packing=packing, dropout=0.25, backend="efficient").view(q.shape)

    @torch.compile(backend="inductor" if DEVICE.type == "cuda" else "aot_eager", fullgraph=True)
    def twice(*tensors):
        return [
            checkpoint(layer, *tensors, use_reentrant=False) if case == "checkpointed" else layer(*tensors)
            for _ in range(2)
        ]

    first, second = twice(q, k, one_hot)
    assert not torch.equal(first, second) and not torch.equal(first, twice(q, k, one_hot)[0])
    assert abs((first > 0).double().mean() - 0.75) < 0.02
    grad = torch.randn_like(first)
    expected = torch.einsum("bqhk,bqhd->bkhd", first.detach().float(), grad.float())
    torch.testing.assert_close(torch.autograd.grad(first, one_hot, grad)[0].float(), expected, atol=0.02, rtol=0.02)
