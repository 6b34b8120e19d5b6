"""ALiBi, and a bias for each key."""

from unittest import mock

import pytest
import torch

from tests import harness
from tests.harness import DEVICE, check, inputs
from tests.kernels.hopper.running import matches_the_reference

# isort: split
from anyattn.kernels import portable


@pytest.fixture(autouse=True)
def _only_these_kernels(monkeypatch, kernels):
    for name in ("forward", "backward"):
        monkeypatch.setattr(portable, name, mock.Mock(side_effect=AssertionError("the portable kernels ran")))


def slopes(*shape):
    return torch.rand(shape, device=DEVICE) / 8


@pytest.mark.parametrize("size, options", [(128, {"causal": True}), (64, {"window": (150, 30), "softcap": 3.0})])
def test_alibi_in_a_packed_call(size, options):
    tensors = inputs(DEVICE, (450,), (500,), heads=4, kv_heads=1, size=size)
    check("hopper", *tensors, lengths=[300, 0, 140], kv_lengths=[400, 5, 70], alibi_slopes=slopes(3, 4), **options)


def test_negative_slopes_give_nothing_to_queries_past_the_end():
    check("hopper", *inputs(DEVICE, (2, 5), (2, 70), heads=2, size=80), alibi_slopes=-4 * slopes(2) - 0.5)


def padding(hidden, keys, heads=1):
    """Rows that are padded on the right, on the left, and throughout."""
    bias = torch.randn(3, heads, 1, keys, device=DEVICE)
    bias[0, ..., keys // 3 :], bias[1, ..., : keys // 2], bias[2] = hidden, hidden, hidden
    return bias


@pytest.mark.parametrize("size, keys", [(64, 200), (64, 600), (96, 300)])
def test_additive_padding(size, keys):
    tensors = inputs(DEVICE, (3, 70), (3, keys), heads=2, kv_heads=1, size=size)
    for hidden in (-torch.inf, torch.finfo(harness.HALF).min):
        check("hopper", *tensors, bias=padding(hidden, keys).to(harness.HALF), lse_grad=hidden == -torch.inf)


@pytest.mark.parametrize("size", [64, 128])
def test_a_float32_bias_for_each_head_and_key(size):
    bias = padding(torch.finfo(torch.float32).min, 270, heads=2)
    bias[0, 1, :, -3:], bias[1] = 1, bias[1] + 100
    tensors = inputs(DEVICE, (3, 70), (3, 270), heads=2, kv_heads=2, size=size)
    check("hopper", *tensors, bias=bias.expand(-1, -1, 70, -1), sinks=torch.randn(2, device=DEVICE))
    check("hopper", *tensors, bias=bias[2:])


def test_additive_padding_with_dropout():
    bias = padding(-10000.0, 140)[:2].to(harness.HALF)
    matches_the_reference(inputs(DEVICE, (2, 140), heads=2), bias=bias, dropout=0.2)
