"""Packings of trees, given or found in a padded batch."""

import pickle
import random

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE
from tests.trees import paths_of, random_tree


@pytest.mark.parametrize("seed", range(40))
def test_positions_previous_and_rows_follow_each_path(seed):
    lengths, parents = random_tree(random.Random(seed), 1 + seed % 12, 5)
    packing, paths = pickle.loads(pickle.dumps(aa.Packing.from_tree(lengths, parents))), paths_of(lengths, parents)
    for path in paths:
        assert packing.position_ids[path].tolist() == list(range(len(path)))
        assert packing.previous[path].tolist() == [-1, *path][:-1]
    rows, tokens = [path for at, path in enumerate(paths) if at not in parents], torch.arange(1, sum(lengths) + 1)
    padded = aa.pad(tokens, packing)
    assert (padded - 1).tolist() == [row + [-1] * (max(map(len, rows)) - len(row)) for row in rows]
    assert torch.equal(aa.unpad(padded, packing), tokens)


@pytest.mark.parametrize(
    "lengths, parents, message",
    [
        ([1, 1], [-1], "2"),
        ([1, 1], [1, -1], "depth-first"),
        ([1, 1], [-1, -2], "depth-first"),
        ([1, 1, 1, 1], [-1, 0, 0, 1], "1 for segment 3"),
        ([1, -1], [-1, 0], "lengths"),
    ],
)
def test_bad_trees(lengths, parents, message):
    with pytest.raises(ValueError, match=message):
        aa.Packing.from_tree(lengths, parents)


@pytest.mark.parametrize("seed", range(40))
def test_found_prefixes_hold_each_beginning_once(seed):
    torch.manual_seed(seed)
    batch, width = 1 + seed % 9, 1 + seed % 7
    ids, keep = torch.randint(2, (batch, width)), torch.rand(batch, width) < (0.7 if seed % 10 else 0)
    packing = aa.Packing.from_shared_prefixes(ids.to(DEVICE), keep.to(DEVICE))
    rows = [tuple(row[own].tolist()) for row, own in zip(ids, keep)]
    assert packing.total == len({row[: at + 1] for row in rows for at in range(len(row))})
    assert torch.equal(aa.pad(aa.unpad(ids, packing), packing), ids * keep)
    assert torch.equal(aa.pad(packing.position_ids, packing).cpu(), (keep.cumsum(1) - 1) * keep)

    table, results = torch.randn(2, 3, 1, 8, dtype=torch.float64, requires_grad=True), []
    for one in (packing, aa.Packing.from_mask(keep)):
        out = aa.pad(aa.attention(*table[aa.unpad(ids, one)].unbind(1), packing=one, causal=True), one)
        results.append((out, *torch.autograd.grad(out.sin().sum(), table)))
    torch.testing.assert_close(*results)


def test_tokens_are_shared_only_where_all_that_is_given_is_equal():
    ids, positions = torch.ones(2, 4, dtype=torch.int64), torch.tensor([[0, 1, 2, 3], [0, 1, 5, 6]])
    assert aa.Packing.from_shared_prefixes(ids).total == 4
    assert aa.Packing.from_shared_prefixes(ids, position_ids=positions[:1]).total == 4
    assert aa.Packing.from_shared_prefixes(ids, position_ids=positions).total == 6
    assert aa.Packing.from_shared_prefixes(ids, position_ids=torch.stack([ids, ids, positions])).total == 6
    assert aa.Packing.from_shared_prefixes(torch.stack([ids, positions], -1)).total == 6
    with pytest.raises(ValueError, match="additive"):
        aa.Packing.from_shared_prefixes(ids, -1e4 * ids)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.float16])
def test_found_prefixes_take_a_mask_of_any_type(dtype):
    mask = torch.tensor([[1, 0, 1]]).to(dtype)
    assert aa.Packing.from_shared_prefixes([[4, 5, 6]], mask).indices.tolist() == [0, 2]


def test_found_prefixes_refuse_an_additive_mask():
    with pytest.raises(ValueError, match="additive"):
        aa.Packing.from_shared_prefixes(torch.ones(1, 3, device=DEVICE).long(), torch.tensor([[0, 0, -10000]]))


def test_shifting_the_position_ids_in_place_changes_nothing_else():
    packing = aa.Packing.from_groups([2], [[1, 1]])
    packing.position_ids.add_(2)
    assert packing.previous.tolist() == [-1, 0, 1, 1]
    assert aa.pad(torch.arange(4), packing).tolist() == [[0, 1, 2], [0, 1, 3]]
