"""Sums across tiles and sequences are float32, and the backward finds the forward's weights at any size of logit."""

import pytest
import torch

from tests import oracle
from tests.harness import DEVICE, inputs
from tests.kernels.hopper.running import run

pytestmark = pytest.mark.usefixtures("kernels")


def errors(tensors, grad, deterministic=False, **options):
    """The relative error of the output and of each gradient."""
    leaves = [x.double().requires_grad_() for x in tensors]
    out = oracle.attention(*leaves[:3], **dict(zip(["bias"], leaves[3:])), **options)[0]
    exact = out, *torch.autograd.grad(out, leaves, grad.double())
    ours = run(tensors, grad, deterministic=deterministic, **options)
    return [((x - y).norm() / y.norm()).item() for x, y in zip(ours, exact)]


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("keys, window", [(256, None), (512, None), (640, (192, 63))])
def test_parts_of_dq_may_cancel_beyond_the_range_of_float16(keys, window, size):
    """The keys share an offset, and neighbouring tiles have opposite values. Each tile's part is then over 1e5."""
    q, k, v = inputs(DEVICE, (1, 64), (1, keys), heads=1, kv_heads=1, size=size, dtype=torch.float16)
    sign = 1 - 2 * (torch.arange(keys, device=DEVICE) // 128 % 2)
    grad = torch.zeros_like(q)
    q[..., 0], k[..., 0], v[..., 0], grad[..., 0] = 0, 4096, 8 * sign[:, None], 256
    assert run((q, k, v), grad, window=window)[1].isfinite().all()


@pytest.mark.parametrize("deterministic", [False, True])
def test_parts_of_the_bias_gradient_may_cancel_beyond_the_range_of_float16(bias_gradients, deterministic):
    """Each sequence gives the first key 35,840, or takes about that away."""
    q = torch.zeros(8, 8, 1, 64, device=DEVICE, dtype=torch.float16)
    v = q.index_fill(1, torch.tensor(0, device=DEVICE), 128)
    grad = torch.tensor([40, 40, 40, 40, -40, -40, -40, -39]).to(q).view(8, 1, 1, 1).expand_as(q)
    assert errors((q, q, v, q.new_zeros(1, 1, 8, 8)), grad, deterministic)[4] < 2e-3
    assert bias_gradients.called


@pytest.mark.parametrize("scale", [1e3, 2.0**14, 1e7])
@pytest.mark.parametrize("keys, size", [(200, 64), (2100, 48), (200, 128), (200, 192)])
def test_huge_logits(keys, size, scale):
    """At logits of 1e6 to 1e10 each query has one key, whose value is its output and takes its gradient whole.

    The inputs are integers, so that their products do not depend on the order of a sum.
    """
    q, k, v = inputs(DEVICE, (1, 70), (1, keys), heads=1, kv_heads=1, size=size)
    q, k = (10 * q).round(), (10 * k).round()
    best = (q[0, :, 0].double() @ k[0, :, 0].double().T).topk(2).values
    q = q[:, best[:, 0] > best[:, 1]]
    out, *_, grad_v = errors((q, k, v), torch.randn_like(q), scale=scale)
    assert out < 1e-6 and grad_v < torch.finfo(q.dtype).eps
