"""Heads above 256, whose scores go through memory a slab at a time."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anyattn as aa
from tests import harness
from tests.harness import DEVICE, check, inputs
from tests.kernels.hopper.running import matches_the_reference, random_band, run

# isort: split
from anyattn.kernels import portable
from anyattn.kernels.hopper import choice
from anyattn.kernels.hopper.materialized import launchers, slabs


@pytest.fixture(autouse=True)
def room(monkeypatch, kernels):
    """A slab has room for `room.items`. The portable kernels would hide a call that these left to them."""
    room = SimpleNamespace(items=2)
    monkeypatch.setattr(slabs, "_MOST_BYTES", 0)
    monkeypatch.setattr(launchers, "target", lambda device: SimpleNamespace(num_sms=2 * room.items))
    monkeypatch.setattr(choice, "_MATERIALIZED_MEAN", 0)
    for name in ("forward", "backward"):
        monkeypatch.setattr(portable, name, mock.Mock(side_effect=AssertionError("the portable kernels ran")))
    return room


@pytest.mark.parametrize("seed", range(6))
def test_random_dense_calls(room, seed):
    draw, (size, value_size) = random.Random(seed), [(512, 512), (264, 40), (64, 392)][seed % 3]
    room.items, shapes = draw.choice([2, 4, 12]), [(2, draw.choice([1, 130, 390])) for _ in "qk"]
    tensors = inputs(DEVICE, *shapes, heads=2, kv_heads=1 + seed % 2, size=size, value_size=value_size)
    check("hopper", *tensors, lse_grad=seed == 0, **random_band(draw))


@pytest.mark.parametrize("seed", range(4))
def test_random_packed_calls(room, seed):
    draw = random.Random(seed)
    room.items, lengths = draw.choice([2, 4, 6]), [draw.choice([0, 1, 128, 129, 300, 520]) for _ in range(3)]
    tensors = inputs(DEVICE, (sum(lengths) + draw.choice([1, 140]),), heads=2, kv_heads=1, size=264, value_size=40)
    check("hopper", *tensors, lengths=lengths, **random_band(draw))


def test_every_score_option():
    options = {"softcap": 2.0, "sinks": torch.randn(2, device=DEVICE) + 2, "window": (100, 10), "dropout": 0.2}
    options |= {"alibi_slopes": torch.rand(2, device=DEVICE) / 8, "packing": aa.Packing.from_lengths([700, 60])}
    matches_the_reference(inputs(DEVICE, (760,), heads=2, kv_heads=1, size=320), lse_grad=True, **options)


@pytest.mark.parametrize("kind", ["mask", "bias", "blocks", "ranges"])
def test_masks_skip_blocks_across_slabs(kind):
    key, lowest = torch.arange(390, device=DEVICE), torch.finfo(torch.float32).min
    hidden = (key > key[:, None]) | torch.stack([key < 140, key >= 300])[:, None, None]
    options = {
        "mask": {"mask": ~hidden},
        "bias": {"bias": torch.zeros(hidden.shape, device=DEVICE).masked_fill(hidden, lowest)},
        "blocks": {"block_mask": aa.BlockMask(torch.rand(2, 2, 4, 4, device=DEVICE) < 0.5, 128)},
        "ranges": {"mask": aa.RangeMask.block_diffusion(195, 15).to(DEVICE)},
    }
    matches_the_reference(inputs(DEVICE, (2, 390), heads=2, kv_heads=1, size=264, value_size=40), **options[kind])


def test_a_tree():
    packing = aa.Packing.from_groups([200, 3], [[150, 0, 70], [130]])
    tensors = inputs(DEVICE, (packing.total + 5,), heads=2, kv_heads=1, size=264, value_size=40)
    matches_the_reference(tensors, packing=packing, causal=True, window=(170, 0))


def test_hidden_keys_reach_nothing():
    q, k, v = inputs(DEVICE, (1, 40), (1, 200), heads=1, kv_heads=1, size=264)
    hidden = torch.tensor([3, 70, 199], device=DEVICE)
    mask = torch.ones(200, dtype=torch.bool, device=DEVICE).index_fill(0, hidden, False)
    spoiled = q, k.index_fill(1, hidden[:2], torch.nan), v.index_fill(1, hidden[1:], torch.inf)
    assert all(map(torch.equal, run(spoiled, q, mask=mask), run((q, k, v), q, mask=mask)))


def test_a_sequences_bits_do_not_depend_on_where_slabs_cut_it(room):
    room.items, tensors = 4, inputs(DEVICE, (800,), heads=2, kv_heads=1, size=264)
    alone = run([x[:300] for x in tensors], tensors[0][:300], packing=aa.Packing.from_lengths([300]), causal=True)
    among = run(tensors, tensors[0], packing=aa.Packing.from_lengths([300, 380, 120]), causal=True)
    assert all(torch.equal(one, other[:300]) for one, other in zip(alone, among))


def test_a_huge_logit_passes_its_gradient_whole_to_one_value():
    q, k, v = inputs(DEVICE, (1, 140), heads=1, kv_heads=1, size=264)
    out, _, _, grad_v = run((q * 1000, k * 1000, v), torch.ones_like(v))
    chosen = (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)
    assert torch.equal(out[0], v[0, chosen])
    assert torch.equal(grad_v[0, :, 0, 0], chosen.bincount(minlength=140).to(harness.HALF))
