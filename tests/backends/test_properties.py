"""Seeded random calls: shapes, strides, lengths and options, all at once."""

import random

import pytest
import torch

from anyattn import BlockMask
from tests.harness import BACKENDS, HALF, check, device_for


def strided(rng, device, *shape):
    """Random values in a random memory order, sometimes with gaps."""
    order = [*rng.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    gap = rng.choice([0, 0, 8, 1])
    stored = torch.randn([shape[axis] for axis in order[:-1]] + [shape[-1] + gap]).to(device, HALF)
    return stored[..., : shape[-1]].permute([order.index(axis) for axis in range(len(shape))])


def draw(seed, device, rate):
    """Each option is on with probability `rate`."""
    rng = random.Random(seed)
    kv_heads, size = rng.choice([1, 2]), rng.choice([8, 24, 64, 64, 80, 128])
    heads, value_size = kv_heads * rng.choice([1, 2, 3]), rng.choice([size, size, size, 16])
    options = {"causal": rng.choice([False, True, "top_left"])}

    def length():
        return rng.choice([1, 2, 31, 33, 64, 65, rng.randint(1, 140)])

    def maybe(name, make):
        if rng.random() < rate:
            options[name] = make()

    def scores():
        shape = [rng.choice([1, full]) for full in (count, heads, q_shape[1], k_shape[1])]
        return torch.randn(shape, device=device)

    def blocks():
        rows, keys = rng.choice([16, 64, 50]), rng.choice([64, 128, 7])
        shape = rng.choice([1, count]), rng.choice([1, heads]), -(-q_shape[1] // rows), -(-k_shape[1] // keys)
        return BlockMask(torch.rand(shape, device=device) < 0.7, (rows, keys))

    count = rng.randint(1, 3)
    if rng.random() < 0.5:
        options["lengths"] = [length() * (rng.random() < 0.85) for _ in range(count)]
        q_shape = k_shape = (sum(options["lengths"]) + rng.choice([0, 5]),)
        if rng.random() < 0.4:
            options["kv_lengths"] = [length() * (rng.random() < 0.85) for _ in range(count)]
            k_shape = (sum(options["kv_lengths"]) + rng.choice([0, 70]),)
    else:
        q_shape, k_shape = (count, length()), (count, length())
        maybe("mask", lambda: scores() < 0.8)
        maybe("bias", lambda: scores().to(rng.choice([HALF, torch.float32])).requires_grad_(rng.random() < 0.5))
        maybe("block_mask", blocks)
        if "bias" in options and options["bias"].shape[-1] == 1:  # its gradient cancels, down to rounding error
            options["bias"].requires_grad_(False)
    maybe("window", lambda: tuple(rng.choice([None, 0, 5, 70]) for _ in "lr"))
    maybe("scale", lambda: rng.uniform(-0.2, 0.3))
    maybe("softcap", lambda: rng.choice([0.5, 30.0]))
    maybe("sinks", lambda: torch.randn(heads, device=device))
    maybe("alibi_slopes", lambda: torch.rand(rng.choice([(heads,), (count, heads)]), device=device) / 8)
    maybe("lse_grad", lambda: True)
    maybe("deterministic", lambda: True)
    shapes = (*q_shape, heads, size), (*k_shape, kv_heads, size), (*k_shape, kv_heads, value_size)
    return [strided(rng, device, *shape) for shape in shapes], options


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(32))
def test_random_calls(backend, seed):
    tensors, options = draw(seed, device_for(backend), rate=0.4 if seed % 2 else 0.1)
    check(backend, *tensors, **options)
