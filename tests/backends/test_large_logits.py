"""Logits so large that each query takes one key. Its weight must be exactly 1 in the backward too."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import anyattn as aa
from tests import oracle
from tests.harness import BACKENDS, HALF, attend, device_for, inputs

OURS = [name for name in BACKENDS if name in ("reference", "cpu", "triton", "hopper")]
CASES = {
    "dense": ((1, 150), (1, 150), {}),
    "few keys": ((2, 40), (2, 40), {}),
    "packed": ((190,), (190,), {"lengths": [150, 40], "causal": True}),
    "split-KV": ((1, 2), (1, 1100), {}),
    "sinks": ((1, 150), (1, 150), {"sinks": torch.tensor([0.5, -2.0])}),
    "alibi": ((1, 150), (1, 150), {"alibi_slopes": torch.tensor([0.5, 0.25])}),
    "bias": ((1, 150), (1, 150), {"bias": torch.linspace(-3, 3, 150)}),
}
MANY_QUERIES = (64, 128), (64, 16), {}  # terms added in another order change about one logit in a thousand


@pytest.fixture
def symmetric_matmul(monkeypatch):
    """On a GPU `q @ k.T` and `k @ q.T` add in one order. NumPy's do not, so Triton's interpreter adds in float64."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        exact = SimpleNamespace(**vars(np))
        exact.matmul = lambda a, b, dtype: np.matmul(a, b, dtype=np.float64).astype(dtype)
        monkeypatch.setattr(interpreter, "np", exact)


@pytest.mark.usefixtures("symmetric_matmul")
@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    "size, logit, case",  # only the scale of 64 is a power of two
    [(64, 1e6, "dense"), (64, 1e8, "few keys"), (48, 1e8, "dense"), *((128, 4e8, case) for case in CASES)],
)
def test_each_query_passes_its_gradient_whole_to_one_value(backend, size, logit, case):
    check_one_hot_weights(backend, size, logit, CASES[case], HALF)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [48, 128, 256])
def test_so_it_does_in_float32_whose_products_are_sums_of_several(size):
    check_one_hot_weights("triton", size, 4e8, MANY_QUERIES, torch.float32)


def check_one_hot_weights(backend, size, logit, case, dtype):
    device, (q_shape, k_shape, options) = device_for(backend), case
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    q, k, v = inputs(device, q_shape, k_shape, heads=2, kv_heads=1, size=size, dtype=dtype)
    leaves = [x.requires_grad_() for x in (q * (logit / 4) ** 0.5, k * (logit / 4) ** 0.5, v)]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    expected, _ = oracle.attention(*exact, **options)
    if lengths := options.pop("lengths", None):
        options["packing"] = aa.Packing.from_lengths(lengths)
    out, grad = attend(backend, *leaves, **options), torch.randn_like(q)
    dq, dk, dv = torch.autograd.grad(out, leaves, grad)
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(out.double(), expected, atol=0, rtol=step)
    torch.testing.assert_close(dv.double(), torch.autograd.grad(expected, exact[2], grad)[0], atol=1e-3, rtol=step)
    assert dq.isfinite().all() and dk.isfinite().all()


@pytest.mark.parametrize("backend", [name for name in OURS if name in ("reference", "triton")])
@pytest.mark.parametrize("lse", [1e6, 1e9, -1e9])
def test_a_merge_of_huge_lses(backend, lse):
    device = device_for(backend)
    outs = [torch.randn(5, 2, 64, device=device, requires_grad=True) for _ in range(3)]
    lses = [torch.full((5, 2), value, device=device) for value in (lse - 1e3, lse, lse)]
    merged, _ = aa.merge_attention(outs, lses, backend=backend)
    torch.testing.assert_close(merged, (outs[1] + outs[2]) / 2)
    for grad, weight in zip(torch.autograd.grad(merged.sum(), outs), (0, 0.5, 0.5)):
        torch.testing.assert_close(grad, torch.full_like(grad, weight))
