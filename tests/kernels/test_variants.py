"""After a first step, no length or batch size needs a kernel that is not compiled. And what a mask's scan keeps."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from tests.harness import HALF, device_for, inputs
from tests.trees import random_tree

pytest.importorskip("triton")

from anyattn.kernels import launch

# Across every threshold: tiles, vectors, split-KV, split queries, and the batch that shares a bias.
SIZES = [(3, 200, 300), (1, 7, 5000), (1, 3000, 77), (8, 64, 64), (2, 1024, 1024), (5, 1031, 1029), (64, 33, 2)]


def dense(batch, queries, keys, device):
    return inputs(device, (batch, queries), (batch, keys), heads=4, kv_heads=2)


def tokens_first(batch, queries, keys, device):
    return [x.transpose(0, 1) for x in inputs(device, (queries, batch), (keys, batch))]


def heads_first(batch, queries, keys, device):
    return [torch.zeros(batch, 2, n, 20, device=device, dtype=HALF).transpose(1, 2) for n in (queries, keys, keys)]


def flags(*shape, device):
    return torch.ones(shape, dtype=torch.bool, device=device)


DENSE = {
    "tokens first": (tokens_first, lambda b, q, k, device: {"causal": True}),
    "heads first": (heads_first, lambda b, q, k, device: {}),
    "dropout": (dense, lambda b, q, k, device: {"dropout": 0.1}),
    "mask": (dense, lambda b, q, k, device: {"mask": flags(b, 1, q, k, device=device)}),
    "padding": (dense, lambda b, q, k, device: {"mask": flags(b, 1, 1, k, device=device)}),
    "fixed bias": (dense, lambda b, q, k, device: {"bias": torch.zeros(b, 1, q, k, device=device)}),
    "learned bias": (dense, lambda b, q, k, device: {"bias": torch.zeros(4, q, k, device=device, requires_grad=True)}),
    "blocks": (
        dense,
        lambda b, q, k, device: {
            "block_mask": aa.BlockMask(flags(b, 1, -(-q // 128), -(-k // 128), device=device), 128)
        },
    ),
    "ranges": (dense, lambda b, q, k, device: {"mask": aa.RangeMask(*torch.zeros(2, b, k, 2, dtype=torch.int64))}),
}


def variants_after(tensors, **options):
    assert aa.explain(*(x.requires_grad_() for x in tensors), backend="triton", **options).kernels["backward"]
    return sorted(one.name for one in launch._variants.values())


@pytest.mark.parametrize("case", DENSE)
def test_dense_batches(case, monkeypatch):
    device, (make, options) = device_for("triton"), DENSE[case]
    monkeypatch.setattr(launch, "_variants", {})
    found = [variants_after(make(*sizes, device), **options(*sizes, device)) for sizes in SIZES]
    assert found[-1] == found[0]


@pytest.mark.parametrize("case", ["self", "cross", "tree"])
def test_packed_batches(case, monkeypatch):
    device, rng, found = device_for("triton"), random.Random(0), []
    monkeypatch.setattr(launch, "_variants", {})
    for count, queries, keys in SIZES:
        packing = kv_packing = aa.Packing.from_lengths([queries] * count)
        if case == "cross":
            kv_packing = aa.Packing.from_lengths([keys] * count)
        elif case == "tree":
            packing = kv_packing = aa.Packing.from_tree(*random_tree(rng, count + 3, queries))
        tensors = inputs(device, (packing.total,), (kv_packing.total,))
        found.append(variants_after(tensors, packing=packing, kv_packing=kv_packing, causal=True, dropout=0.1))
    assert found[-1] == found[0]


def check_what_a_mask_keeps(attend, device):
    """A byte for each block and each key, and only where checkpointing can free it."""
    tensors, saved = [x.requires_grad_() for x in inputs(device, (1, 256), heads=1, kv_heads=1, size=128)], []
    mask = torch.rand(256, 256, device=device) < 0.5
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = attend(*tensors, mask=mask)
    assert 0 < sum(x.nbytes for x in saved[6:]) <= 16 + 256  # after the output, the LSE, q, k, v and the mask
    grads = [
        torch.autograd.grad(x.sum(), tensors)
        for x in (out, checkpoint(attend, *tensors, mask=mask, use_reentrant=False))
    ]
    torch.testing.assert_close(*grads, atol=1e-2, rtol=1e-2)


def test_what_a_mask_keeps():
    check_what_a_mask_keeps(lambda *x, mask: aa.attention(*x, mask=mask, backend="triton"), device_for("triton"))
