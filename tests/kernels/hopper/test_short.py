"""The short-sequence kernels, and the options that only they have."""

import random

import pytest
import torch

import anyattn as aa
from anyattn.kernels.hopper.short import biases
from tests import harness
from tests.harness import DEVICE, check, inputs
from tests.kernels.hopper.running import matches_the_reference, random_band

# isort: split

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("seed", range(14))
def test_random_calls_with_few_keys(seed):
    draw = random.Random(seed)
    options = random_band(draw) if seed % 3 == 0 else {}
    options |= {"dropout": 0.3 if seed % 4 < 2 else 0.0, "softcap": 2.0 if seed % 7 == 0 else None}
    sizes = [1, 5, 64, 65, 128, 197, 330]
    if seed % 2:
        lengths = [[draw.choice([0, *sizes, 530]) for _ in range(4)] for _ in "qk"]
        options["packing"], options["kv_packing"] = map(aa.Packing.from_lengths, lengths)
        shapes = [(sum(side) + 3,) for side in lengths]
    else:
        shapes = [(3, draw.choice(sizes)) for _ in "qk"]
        if seed % 4 == 0 or seed > 8:
            key = torch.arange(shapes[1][1], device=DEVICE)
            shown = [(key >= draw.randrange(len(key))) & (key % 7 != 3), key < draw.randrange(len(key)), key < 0]
            options["mask"] = torch.stack(shown)[:, None, None]
    heads = {"heads": draw.choice([2, 4, 6]), "kv_heads": 2, "size": draw.choice([64, 40]), "value_size": 56}
    matches_the_reference(inputs(DEVICE, *shapes, **heads), lse_grad=seed % 5 == 0, **options)


@pytest.mark.parametrize("seed", range(6))
def test_random_narrow_windows(seed):
    draw = random.Random(seed)
    options = {"window": (draw.choice([0, 63, 127, 200]), draw.choice([0, 56])), "dropout": 0.2 * (seed == 2)}
    if seed % 2 == 0:
        options["packing"] = aa.Packing.from_lengths(lengths := [draw.choice([0, 1, 130, 256, 600]) for _ in range(3)])
        shapes = [(sum(lengths) + 70,)]
    else:
        shapes = [(1, draw.choice([200, 640, 900])), (1, 640)]
        options["mask"] = (torch.arange(640, device=DEVICE) // 100 % 6 > 0) if seed > 1 else None
    matches_the_reference(inputs(DEVICE, *shapes, heads=2, kv_heads=1 + seed // 4), lse_grad=seed == 1, **options)


@pytest.mark.parametrize(
    "tokens, options", [((2, 150), {"lse_grad": True}), ((450,), {"lengths": [300, 140], "window": (127, 0)})]
)
def test_sinks_with_few_keys(tokens, options):
    check("hopper", *inputs(DEVICE, tokens), sinks=torch.randn(4, device=DEVICE) + 2, **options)


@pytest.mark.parametrize("keys, heads, causal", [(77, 1, False), (200, 3, False), (300, 1, "top_left")])
def test_many_queries_of_few_keys_are_shared_out(keys, heads, causal):
    check("hopper", *inputs(DEVICE, (2, 1100), (2, keys), heads=heads, kv_heads=1), causal=causal)


@pytest.mark.parametrize("seed", range(6))
def test_random_learned_biases(bias_gradients, seed):
    draw = random.Random(seed)
    batch, queries, keys = (9, 40, 70) if seed == 1 else (2, draw.choice([40, 130]), draw.choice([64, 136, 301]))
    tensors = inputs(DEVICE, (batch, queries), (batch, keys), heads=2, kv_heads=draw.choice([1, 2]), size=40)
    bias = torch.randn(queries, keys, 1 + (seed != 4)).to(tensors[0]).permute(2, 0, 1)[None]  # as T5 has it
    options = random_band(draw) if seed % 2 else {}
    if seed % 3 == 0:
        options["mask"] = torch.arange(keys, device=DEVICE) < torch.randint(keys, (batch, 1, 1, 1), device=DEVICE)
    if seed == 2:
        options |= {"sinks": torch.randn(2, device=DEVICE)}
    check("hopper", *tensors, bias=bias.requires_grad_(), lse_grad=seed == 4, deterministic=seed == 5, **options)
    assert bias_gradients.called


def test_a_learned_bias_and_dropout_at_any_length(monkeypatch, bias_gradients):
    monkeypatch.setattr(biases, "_CACHED_BLOCKS", 0)
    tensors = inputs(DEVICE, (4, 40), (4, 530), heads=2, kv_heads=2)
    matches_the_reference([*tensors, torch.randn(1, 2, 40, 530).to(tensors[0])], causal=True, dropout=0.2)
    assert bias_gradients.called


@pytest.mark.parametrize("seed", range(5))
def test_a_learned_bias_for_each_batch_row(bias_gradients, seed):
    draw = random.Random(seed)
    queries, keys = draw.choice([49, 64, 150]), draw.choice([49, 128, 201])
    tensors = inputs(DEVICE, (3, queries), (3, keys), heads=2, kv_heads=1 + seed % 2, size=32 if seed == 1 else 64)
    mask = torch.arange(keys, device=DEVICE) < torch.tensor([keys, 20, 0], device=DEVICE).view(3, 1, 1, 1)
    options = [{}, {"dropout": 0.2}, random_band(draw) | {"causal": True}, {"mask": mask}, {"lse_grad": True}][seed]
    bias = torch.randn(3, 2, queries, keys).to(tensors[0])
    bias[1, ..., keys // 3 :] = -torch.inf
    matches_the_reference([*tensors, bias], **options)
    assert bias_gradients.called


def test_long_padding_with_dropout():
    key = torch.arange(2300, device=DEVICE)
    mask = (key > 1900) & (key < 2200)
    matches_the_reference(inputs(DEVICE, (1, 20), (1, 2300), heads=1, kv_heads=1), mask=mask, dropout=0.2)


def test_a_learned_bias_with_padding_and_dropout(bias_gradients):
    tensors = [*inputs(DEVICE, (2, 140), heads=2), torch.randn(1, 2, 140, 140).to(DEVICE, harness.HALF)]
    mask = torch.arange(140, device=DEVICE) < torch.tensor([140, 50], device=DEVICE).view(2, 1, 1, 1)
    matches_the_reference(tensors, mask=mask, dropout=0.2)
    assert bias_gradients.called


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(harness.HALF).min])
def test_a_learned_bias_that_hides_keys_and_whole_rows(bias_gradients, hidden):
    bias = torch.randn(1, 2, 70, 200).to(DEVICE, harness.HALF)
    bias[..., :64], bias[:, 0, 5], bias[:, 1, 69] = hidden, hidden, hidden
    check("hopper", *inputs(DEVICE, (2, 70), (2, 200), heads=2, kv_heads=1), bias=bias.requires_grad_(), causal=True)
    assert bias_gradients.called


@pytest.mark.gpu
def test_a_learned_bias_in_float16(bias_gradients):
    bias = torch.randn(1, 4, 200, 200, device=DEVICE, dtype=torch.float16, requires_grad=True)
    check("hopper", *inputs(DEVICE, (20, 200), dtype=torch.float16), bias=bias)
    assert bias_gradients.called


@pytest.mark.parametrize("shape, dtype", [((2, 1, 70, 90), None), ((1, 2, 1, 90), None), ((70, 90), torch.float32)])
def test_other_learned_biases_run_on_the_portable_kernels(bias_gradients, shape, dtype):
    bias = torch.randn(shape).to(DEVICE, dtype or harness.HALF).requires_grad_()
    check("hopper", *inputs(DEVICE, (2, 70), (2, 90), heads=2), bias=bias)
    assert not bias_gradients.called


@pytest.mark.parametrize("queries, keys", [(70, 1), (1, 70), (1, 1)])
def test_a_learned_bias_of_one_key_or_one_query(bias_gradients, queries, keys):
    bias = torch.randn(1, 2, queries, keys).to(DEVICE, harness.HALF).requires_grad_()
    check("hopper", *inputs(DEVICE, (2, queries), (2, keys), heads=2), bias=bias, lse_grad=True)
    assert bias_gradients.called


@pytest.mark.parametrize("size, value_size, keys", [(32, 32, 330), (16, 64, 200), (48, 24, 200), (32, 32, 600)])
def test_heads_that_fill_half_a_buffer(size, value_size, keys):
    check("hopper", *inputs(DEVICE, (2, 150), (2, keys), heads=2, kv_heads=1, size=size, value_size=value_size))


@pytest.mark.parametrize("seed", range(4))
def test_packed_self_attention_of_any_length(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 130]), draw.choice([530, 700]), draw.choice([0, 64, 256])]
    options = {"packing": aa.Packing.from_lengths(lengths), "causal": seed % 2 == 1, "dropout": 0.2 * (seed == 3)}
    tensors = inputs(DEVICE, (sum(lengths) + 70 * (seed < 2),), heads=2, kv_heads=2)
    matches_the_reference(tensors, sinks=torch.randn(2, device=DEVICE) if seed == 0 else None, **options)
