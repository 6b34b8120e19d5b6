"""Races: results must not depend on timing."""

import itertools

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE, inputs
from tests.kernels.hopper.running import run

# isort: split

pytestmark = pytest.mark.usefixtures("kernels")


def test_deterministic_gradients_do_not_depend_on_timing():
    tensors = inputs(DEVICE, (1, 70), (1, 640), heads=2, kv_heads=1, size=128)
    runs = [run(tensors, tensors[0], deterministic=True) for _ in range(3)]
    assert all(all(map(torch.equal, a, b)) for a, b in itertools.pairwise(runs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, size",
    [
        *itertools.product(["packed", "window", "masked", "dense"], [64, 128]),
        ("packed", 256),
        ("short", 64),
        ("padded", 64),
        ("biased", 64),
        ("dense", 256),
        ("dense", 512),
    ],
)
def test_a_thousand_repeats(kind, size):
    """Ordered sums give the same bits every time, and unordered ones differ from them only by rounding."""
    lengths = [2100, 1, 63, 700, 0, 129, 1300, 256, 40]
    if kind == "short":
        lengths = [1, 63, 700, 0, 129, 200, 256, 40] * 8
    packed = kind in ("packed", "window", "short")
    dense = (40, 330) if kind in ("padded", "biased") else (5, 1100)
    tensors = inputs(DEVICE, (sum(lengths),) if packed else dense, heads=16, kv_heads=8, size=size)
    options = {"packing": aa.Packing.from_lengths(lengths), "causal": kind != "short"} if packed else {}
    if kind == "padded":
        options["mask"] = torch.arange(330, device=DEVICE) < torch.randint(330, (40, 1, 1, 1), device=DEVICE)
    if kind == "window":
        options["window"] = (200, 0)
    if kind == "masked":
        options["mask"] = torch.ones(1100, 1100, dtype=torch.bool, device=DEVICE).tril()
        options["mask"][:, :300] = False
    if kind == "biased":
        tensors.append(torch.randn(1, 16, 330, 330).to(tensors[0]))
    grad = torch.randn_like(tensors[0])

    def results(deterministic):
        return torch.cat([x.flatten() for x in run(tensors, grad, deterministic=deterministic, **options)])

    ordered = unordered = results(True)
    if (kind, size) == ("packed", 256):  # other passes serve it, which round the weights once more
        unordered = results(False)
        assert (unordered - ordered).float().norm() < ordered.float().norm() / 256
    changed = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for _ in range(500):
        changed += (results(True) != ordered).sum()
        changed += (~((results(False) - unordered).abs() <= unordered.abs() / 64 + 1e-4)).sum()
    assert changed.item() == 0
