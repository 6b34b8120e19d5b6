"""Range masks against the same mask written out, and trees against each path computed alone."""

import itertools
import random

import pytest
import torch

import anyattn as aa
from tests import harness, oracle
from tests.harness import BACKENDS, compare, device_for, inputs
from tests.trees import dense_mask, paths_of, random_ranges, random_tree

BANDS = [{}, {"causal": True}, {"window": (70, 20)}, {"causal": "top_left", "softcap": 5.0}]


def check_dense_ranges(backend, device, seed, size=64):
    rng = random.Random(seed)
    batch, queries, keys = rng.choice([1, 2]), rng.randint(100, 300), rng.randint(100, 300)
    starts, ends = random_ranges(rng, rng.choice([1, batch]), queries, keys, 1 + seed % 2)
    mask, shown, options = aa.RangeMask(starts, ends), dense_mask(starts, ends, queries).to(device), BANDS[seed % 4]
    compare(
        lambda *x: harness.attend(backend, *x, mask=mask, return_lse=True, **options),
        lambda *x: oracle.attention(*x, mask=shown, **options),
        inputs(device, (batch, queries), (batch, keys), heads=2, kv_heads=1, size=size),
    )


def check_packed_ranges(backend, device, seed, size=64):
    """Odd seeds are cross attention. The last tokens belong to no sequence."""
    rng, options = random.Random(seed), BANDS[seed // 2 % 4]
    lengths = [rng.choice([0, 1, 128, rng.randint(2, 200)]) for _ in range(3)] + [rng.randint(130, 270)]
    kv_lengths = rng.sample(lengths, 4) if seed % 2 else lengths
    total, packing = sum(lengths) + 5, aa.Packing.from_lengths(lengths).to(device)
    if seed % 3 == 0:  # the host does not know the lengths
        packing = aa.Packing(packing.cu_seqlens)
    kv_packing = aa.Packing.from_lengths(kv_lengths) if seed % 2 else None
    starts, ends = random_ranges(rng, 1, total, total, 2)
    mask, shown = aa.RangeMask(starts[0].to(device), ends[0].to(device)), dense_mask(starts, ends, total).to(device)

    def definition(q, k, v):
        spans = (
            itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(n)])) for n in (lengths, kv_lengths)
        )
        outs = [
            oracle.attention(q[None, a], k[None, b], v[None, b], mask=shown[..., a, b], **options)[0][0]
            for a, b in zip(*spans)
        ]
        return torch.cat([*outs, q[-5:] * 0]), torch.zeros(())

    compare(
        lambda *x: (harness.attend(backend, *x, packing=packing, kv_packing=kv_packing, mask=mask, **options), None),
        definition,
        inputs(device, (total,), heads=2, kv_heads=1, size=size),
    )


def check_tree(backend, device, seed, size=64, deterministic=False, **options):
    lengths, parents = random_tree(random.Random(seed), 7, 150)
    packing, paths = aa.Packing.from_tree(lengths, parents), paths_of(lengths, parents)

    def definition(q, k, v):
        alone = (oracle.attention(*(x[path][None] for x in (q, k, v)), causal=True, **options)[0][0] for path in paths)
        return torch.cat([out[len(out) - length :] for out, length in zip(alone, lengths)]), torch.zeros(())

    tensors = inputs(device, (sum(lengths),), heads=2, kv_heads=1, size=size)
    given = {"packing": packing, "causal": True, "deterministic": deterministic, **options}
    compare(lambda *x: (harness.attend(backend, *x, **given), None), definition, tensors)


def check_hidden_nan(backend, device, packed, size=64):
    """In keys that no query sees, and in the neighbouring sequence."""
    starts, ends = torch.zeros(230, 1, dtype=torch.int64), torch.full((230, 1), 230)
    ends[[3, 70, 139]] = 0
    tensors = inputs(device, (230,) if packed else (1, 230), heads=2, kv_heads=1, size=size)
    options = {
        "mask": aa.RangeMask(starts, ends),
        "packing": aa.Packing.from_lengths([30, 150, 50]) if packed else None,
    }
    hidden, results = torch.tensor([3, 70, 139, *[29, 180] * packed], device=device), []
    for q, k, v in (tensors, (tensors[0], *(x.index_fill(-3, hidden, torch.nan) for x in tensors[1:]))):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = harness.attend(backend, *leaves, **options)
        results.append([x.narrow(-3, 30, 150) for x in (out, *torch.autograd.grad(out, leaves, tensors[0]))])
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", BACKENDS)
class TestEveryBackend:
    @pytest.mark.parametrize("seed", range(4))
    def test_dense_ranges(self, backend, seed):
        check_dense_ranges(backend, device_for(backend), seed)

    @pytest.mark.parametrize("seed", range(6))
    def test_packed_ranges(self, backend, seed):
        check_packed_ranges(backend, device_for(backend), seed)

    @pytest.mark.parametrize("seed, options", [*enumerate([{}, {}, {"window": (90, 0)}, {"softcap": 5.0}])])
    def test_trees(self, backend, seed, options):
        check_tree(backend, device_for(backend), seed, **options)

    def test_alibi_follows_each_path(self, backend):
        device = device_for(backend)
        check_tree(backend, device, 4, alibi_slopes=torch.tensor([0.1, 0.02], device=device))

    @pytest.mark.parametrize("packed", [False, True])
    def test_hidden_nan_reaches_nothing(self, backend, packed):
        check_hidden_nan(backend, device_for(backend), packed)

    @pytest.mark.parametrize("other", ["fixed bias", "learned bias", "block_mask", "sinks"])
    def test_ranges_beside_other_options(self, backend, other):
        device = device_for(backend)
        starts, ends = random_ranges(random.Random(1), 2, 140, 170, 2)
        tensors, shown = (
            inputs(device, (2, 140), (2, 170), heads=2, kv_heads=1),
            dense_mask(starts, ends, 140).to(device),
        )
        options, learned = {}, []
        if other == "block_mask":
            grid = torch.rand(1, 2, 3, 3, device=device) < 0.7
            options["block_mask"] = aa.BlockMask(grid, 64)
            shown = shown & grid.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., :140, :170]
        name, extra = ("sinks", torch.randn(2)) if other == "sinks" else ("bias", torch.randn(1, 2, 140, 170))
        fixed = {name: extra.to(device)} if other == "fixed bias" else {}
        if other in ("sinks", "learned bias"):
            tensors, learned = [*tensors, extra.to(device)], [name]
        mask = aa.RangeMask(starts, ends)
        compare(
            lambda *x: (
                harness.attend(backend, *x[:3], mask=mask, **dict(zip(learned, x[3:])), **fixed, **options),
                None,
            ),
            lambda *x: oracle.attention(*x[:3], mask=shown, **dict(zip(learned, x[3:])), **fixed),
            tensors,
            ["dq", "dk", "dv", *learned],
        )


@pytest.mark.parametrize("case", ["dense", "tree"])
def test_a_compiled_call_agrees(case):
    tensors = [x.requires_grad_() for x in inputs(harness.DEVICE, (12,) if case == "tree" else (1, 12))]
    packing, ids = aa.Packing.from_tree([4, 3, 2, 3], [-1, 0, 1, 0]), torch.tensor([[-1, 0, 0, 0] * 3])

    def attend(*x):
        if case == "tree":
            return aa.attention(*x, packing=packing, causal=True, window=(4, 0))
        return aa.attention(*x, mask=aa.RangeMask.from_blocks(ids))

    outs = attend(*tensors), torch.compile(attend, backend="aot_eager", fullgraph=True)(*tensors)
    torch.testing.assert_close(*[(out, *torch.autograd.grad(out.sum(), tensors)) for out in outs], atol=1e-2, rtol=1e-2)
