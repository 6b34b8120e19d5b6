"""Packed calls and dropout on torch's efficient operator: the real one on a GPU, and elsewhere its stand-in."""

import contextlib

import pytest
import torch

import anyattn as aa
from anyattn.backends import efficient
from anyattn.backends.common.torch_gpu import efficient_bias
from anyattn.backends.efficient import operator, packed
from tests import oracle
from tests.harness import DEVICE, HALF, check, compare, inputs
from tests.stand_ins.torch_gpu import serving

pytestmark = pytest.mark.usefixtures("poisoned")
KEYS = 64
LENGTHS = [64, 3, 0, 40, 1, 17, 17, 17, 64]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    seen, forward = [], operator.forward
    monkeypatch.setattr(operator, "forward", lambda call, launch: seen.append(launch) or forward(call, launch))
    with contextlib.nullcontext() if DEVICE.type == "cuda" else serving("efficient"):
        yield seen


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_packed_batch_is_one_launch_on_offsets(launches, causal, dtype):
    lengths = [200, 3, 0, 140, 1, 77] * 4
    check("efficient", *inputs(DEVICE, (sum(lengths) + 5,), dtype=dtype), lengths=lengths, causal=causal)
    assert [launch.longest for launch in launches] == [200]


@pytest.mark.parametrize("causal", [False, True])
def test_one_long_sequence_among_short_ones_is_not_padded_to(launches, causal):
    lengths = [2, 900, *[5, 3] * 20]
    check("efficient", *inputs(DEVICE, (sum(lengths) + 5,), size=16), lengths=lengths, causal=causal, lse_grad=True)
    assert len(launches) == 2 and sum(launch.q.shape[:2].numel() for launch in launches) < 6 * sum(lengths)


def dropping(*tensors, **options):
    torch.manual_seed(1)
    return aa.attention(*tensors, dropout=0.25, backend="efficient", **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 4)}], ids=str)
@pytest.mark.parametrize("free_padding", [0, 4096], ids=["batches", "one batch"])
def test_packed_dropout_is_independent_and_its_gradients_follow_it(launches, monkeypatch, options, free_padding):
    monkeypatch.setattr(packed, "_FREE_PADDING", free_padding)
    packing, tensors = aa.Packing.from_lengths(LENGTHS), inputs(DEVICE, (sum(LENGTHS),), size=KEYS)
    one_hot = torch.eye(KEYS)[packing.position_ids].to(tensors[2])[:, None].expand_as(tensors[2])
    kept = (dropping(tensors[0] * 0, tensors[1], one_hot, packing=packing, **options) > 0).split(LENGTHS)
    assert "window" in options or (len(launches) == 1) == bool(free_padding)
    assert not torch.equal(kept[0], kept[-1]) and not torch.equal(kept[0][:, 0], kept[0][:, 1])
    assert options or abs(kept[0].double().mean() - 0.75) < 0.02

    def definition(*tensors):
        keeps = (own.transpose(0, 1)[..., : len(own)] / 0.75 for own in kept)
        sequences = zip(keeps, *(x.split(LENGTHS) for x in tensors))
        results = [oracle.one_sequence(*own, keep=keep, **options) for keep, *own in sequences]
        return tuple(map(torch.cat, zip(*results)))

    compare(lambda *x: (dropping(*x, packing=packing, **options), None), definition, tensors)


@pytest.mark.parametrize("case", ["mask", "bias", "faint row", "too many scores"])
def test_dense_dropout_gradients_follow_the_forward(monkeypatch, case):
    tensors, bias = inputs(DEVICE, (2, 40), (2, KEYS), size=KEYS), torch.randn(1, 4, 40, KEYS, device=DEVICE)
    options = {"mask": bias > -1} if case == "mask" else {"bias": bias.to(HALF)}
    if case == "faint row":
        options = {"bias": bias.index_fill(2, torch.tensor(3, device=DEVICE), torch.finfo(torch.float32).min)}
    if case == "too many scores":
        monkeypatch.setattr(efficient, "MOST_DROPOUT_SCORES", 1000)
    one_hot = torch.eye(KEYS).to(tensors[2])[:, None].expand_as(tensors[2])
    keep = (dropping(tensors[0] * 0, tensors[1], one_hot, **options) > 0).transpose(1, 2) / 0.75
    compare(lambda *x: (dropping(*x, **options), None), lambda *x: oracle.attention(*x, keep=keep, **options), tensors)


@pytest.mark.parametrize("keys", [8, 13])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_reaches_the_operator_with_aligned_rows(keys, additive):
    seen = (torch.rand(2, 1, keys, 3, device=DEVICE) < 0.5).mT
    expected = torch.where(seen, 0.0, -torch.inf).to(HALF)
    bias = efficient_bias(expected if additive else seen, HALF, (2, 4, 3, keys))
    assert torch.equal(bias, expected.expand(2, 4, 3, keys))
    assert bias.stride(3) == 1 and not any(stride % 8 for stride in bias.stride()[:3])
