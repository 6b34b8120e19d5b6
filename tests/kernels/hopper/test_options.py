"""ALiBi, a fixed bias, and dropout."""

import random
from unittest import mock

import pytest
import torch

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.core.describe import describe
from tests import harness
from tests.harness import DEVICE, check, inputs
from tests.kernels.hopper.running import matches_the_reference, random_band

# isort: split
from anyattn.kernels import portable


@pytest.fixture(autouse=True)
def _only_these_kernels(monkeypatch, kernels):
    for name in ("forward", "backward"):
        monkeypatch.setattr(portable, name, mock.Mock(side_effect=AssertionError("the portable kernels ran")))


def slopes(*shape):
    return torch.rand(shape, device=DEVICE) / 8


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((128, 128), {"causal": True}),
        ((64, 64), {"window": (250, 30), "softcap": 3.0}),
        ((256, 256), {"causal": True}),
        ((192, 128), {"window": (250, 30), "deterministic": True}),
    ],
    ids=str,
)
def test_alibi_in_a_packed_call(sizes, options):
    tensors = inputs(DEVICE, (450,), (500,), heads=4, kv_heads=1, size=sizes[0], value_size=sizes[1])
    options = options | {"alibi_slopes": slopes(3, 4), "sinks": torch.randn(4, device=DEVICE)}
    check("hopper", *tensors, lengths=[300, 0, 140], kv_lengths=[400, 5, 70], **options)


@pytest.mark.parametrize("size", [80, 160])
def test_negative_slopes_give_nothing_to_queries_past_the_end(size):
    check("hopper", *inputs(DEVICE, (2, 5), (2, 70), heads=2, size=size), alibi_slopes=-4 * slopes(2) - 0.5)


def padding(hidden, keys, heads=1):
    """Rows that are padded on the right, on the left, and throughout."""
    bias = torch.randn(3, heads, 1, keys, device=DEVICE)
    bias[0, ..., keys // 3 :], bias[1, ..., : keys // 2], bias[2] = hidden, hidden, hidden
    return bias


@pytest.mark.parametrize("size, keys", [(64, 200), (64, 600), (96, 300), (192, 300)])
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


@pytest.mark.parametrize("size, rows", [(64, 1), (128, 140), (256, 140)])
@pytest.mark.parametrize("low", [-1e4, torch.finfo(torch.float32).min])
def test_a_sink_as_low_as_the_bias_of_whole_rows(size, rows, low):
    """In the second sequence the sink is all that a query sees."""
    bias = torch.tensor([low, -torch.inf, 0], device=DEVICE).view(3, 1, 1, 1).repeat(1, 1, rows, 8)
    tensors = inputs(DEVICE, (3, 140), (3, 8), heads=2, kv_heads=2, size=size)
    check("hopper", *tensors, bias=bias, sinks=torch.tensor([low, 0.5], device=DEVICE))


def test_additive_padding_with_dropout():
    bias = padding(-10000.0, 140)[:2].to(harness.HALF)
    matches_the_reference(inputs(DEVICE, (2, 140), heads=2), bias=bias, dropout=0.2)


@pytest.mark.parametrize("size, options", [(64, {}), (32, {"window": (100, 20), "dropout": 0.2})])
def test_alibi_with_few_keys(size, options):
    tensors = inputs(DEVICE, (2, 150), (2, 200), heads=4, kv_heads=2, size=size)
    matches_the_reference(tensors, alibi_slopes=slopes(2, 4), **options)


@pytest.mark.parametrize("size, dtype", [(64, torch.float32), (128, None), (256, None), (160, None)])
def test_an_additive_causal_mask_with_padding_on_either_side(size, dtype):
    """Blocks that are skipped, full or partial, and rows that have nothing but `finfo.min`."""
    key, dtype = torch.arange(390, device=DEVICE), dtype or harness.HALF
    hidden = (key > key[:, None]) | torch.stack([key < 70, key >= 300])[:, None, None]
    bias = torch.zeros(hidden.shape, dtype=dtype, device=DEVICE).masked_fill(hidden, torch.finfo(dtype).min)
    check("hopper", *inputs(DEVICE, (2, 390), heads=2, kv_heads=1, size=size), bias=bias)


@pytest.mark.parametrize("seed", range(6))
def test_random_fixed_biases(seed):
    draw, size = random.Random(seed), [64, 80, 256][seed % 3]
    queries, keys = draw.choice([70, 200]), draw.choice([128, 141, 300])
    shape = draw.choice([1, 2]), 2 if seed < 3 else 1, 1 if seed == 4 else queries, keys
    bias = torch.randn(shape).to(DEVICE, harness.HALF).masked_fill(torch.rand(shape, device=DEVICE) < 0.2, -torch.inf)
    tensors = inputs(DEVICE, (2, queries), (2, keys), heads=2, kv_heads=2 if size == 256 else 1, size=size)
    matches_the_reference(tensors, lse_grad=seed == 1, bias=bias, dropout=0.2 * (seed % 2), **random_band(draw))


@pytest.mark.parametrize("seed", range(8))
def test_random_dropout_at_any_head_size(seed):
    draw, options = random.Random(seed), {"dropout": 0.3, "softcap": 2.0 if seed == 5 else None}
    shapes = [(2, draw.choice([70, 260])), (2, 530 if seed == 0 else 200)]
    if seed > 3:
        options |= {"packing": aa.Packing.from_lengths([130, 0, 267]), "causal": True, "deterministic": seed == 7}
        shapes = [(400,)]
    elif seed < 2:
        options["mask"] = torch.rand(shapes[0][1], shapes[1][1], device=DEVICE) < 0.7
    elif seed == 2:
        options |= {"alibi_slopes": slopes(2), "sinks": torch.randn(2, device=DEVICE)}
    tensors = inputs(DEVICE, *shapes, heads=2, kv_heads=1 + (seed == 4), size=[64, 128, 96, 256][seed % 4])
    matches_the_reference(tensors, lse_grad=seed in (3, 4), **options)


def test_dropout_under_ranges():
    mask = aa.RangeMask.block_diffusion(160, 32).to(DEVICE)
    matches_the_reference(inputs(DEVICE, (1, 320), heads=2, kv_heads=1, size=128), mask=mask, dropout=0.2)


@pytest.mark.parametrize("size", [64, 128])
def test_a_backward_that_was_saved_nothing_finds_the_same_gains(size):
    q, k, v = inputs(DEVICE, (3, 70), (3, 200), heads=2, kv_heads=2, size=size)
    bias = padding(torch.finfo(torch.float32).min, 200)
    call = describe(q, k, v, bias=bias)._replace(training=True)
    attended = backend.forward(call)
    saved, found = (backend.backward(call, one, q, None) for one in (attended, attended._replace(saved=None)))
    assert saved.v[2].abs().max() > 0.01
    torch.testing.assert_close(found[:3], saved[:3], atol=1e-2, rtol=1e-2)
