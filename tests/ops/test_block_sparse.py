"""Flex attention's block masks, and top-k blocks."""

import itertools
import math
import random
from fractions import Fraction

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import anyattn as aa
from tests import harness, oracle
from tests.harness import DEVICE
from tests.paths import both_paths  # noqa: F401


def tensors(q_length, k_length=None, device="cpu"):
    return harness.inputs(device, (2, q_length), (2, k_length or q_length), size=8, dtype=torch.float64)


def flex_mask(mask_mod, q_length, k_length, batch=None, heads=None, size=(8, 16)):
    return flex.create_block_mask(mask_mod, batch, heads, q_length, k_length, "cpu", BLOCK_SIZE=size)


def assert_means(mask_mod, block_mask, q_length, k_length, **options):
    q, k, v = tensors(q_length, k_length)
    expected, _ = oracle.attention(q, k, v, mask=flex.create_mask(mask_mod, 2, 4, q_length, k_length, "cpu"), **options)
    torch.testing.assert_close(aa.attention(q, k, v, block_mask=block_mask, **options), expected)


GRID = torch.rand(2, 4, 8, 4, generator=torch.Generator().manual_seed(0)) < 0.5


def by_grid(b, h, q, k):
    return GRID[b, h, q // 8, k // 16]


def causal(b, h, q, k):
    return q >= k


@pytest.mark.parametrize("lengths", [(64, 64), (59, 50), (5, 3)])
def test_a_flex_mask_of_whole_blocks(lengths):
    assert_means(by_grid, flex_mask(by_grid, *lengths, 2, 4), *lengths)


@pytest.mark.parametrize(
    ("inner", "lengths", "options"),
    [
        (causal, (60, 60), {"causal": True}),
        (causal, (40, 60), {"causal": "top_left"}),
        (lambda b, h, q, k: q + 20 >= k, (40, 60), {"causal": True}),
        (lambda b, h, q, k: (q - k <= 19) & (k - q <= 3), (60, 60), {"window": (19, 3)}),
    ],
)
def test_a_flex_mask_whose_cuts_are_the_calls_band(inner, lengths, options):
    mask_mod = flex.and_masks(inner, by_grid)
    mask = flex_mask(mask_mod, *lengths, 2, 4)
    assert_means(mask_mod, mask, *lengths, **options)
    with pytest.raises(ValueError, match="hides only part of block"):
        aa.attention(*tensors(*lengths), block_mask=mask)


def test_the_wrong_diagonal_is_an_error():
    with pytest.raises(ValueError, match="hides only part of block"):
        aa.attention(*tensors(40, 60), block_mask=flex_mask(causal, 40, 60), causal=True)


def listed(mask_mod=None):
    """Query block 0 lists key blocks 2 and 0, and query block 1 none; the lists are narrower than the grid."""
    counts, indices = torch.tensor([[[2, 0]]], dtype=torch.int32), torch.tensor([[[[2, 0], [1, 1]]]], dtype=torch.int32)
    return flex.BlockMask(
        (16, 24), *[counts, indices, None, None] * 2, BLOCK_SIZE=(8, 8), mask_mod=mask_mod or flex.noop_mask
    )


def in_list(b, h, q, k):
    return (q < 8) & (k // 8 != 1)


def test_lists_of_blocks_compile_whole():
    assert_means(in_list, listed(), 16, 24)
    compiled, inputs = torch.compile(aa.attention, fullgraph=True, backend="eager"), tensors(16, 24)
    assert torch.equal(compiled(*inputs, block_mask=listed()), aa.attention(*inputs, block_mask=listed()))


def test_a_mask_mod_is_asked_about_every_row_and_head_of_the_call():
    def some(b, h, q, k):
        return (b + h + k // 16) % 2 == 0

    assert_means(flex.and_masks(in_list, some), listed(some), 16, 24)
    inputs, compiled = tensors(16, 24), torch.compile(aa.attention, backend="eager")
    assert torch.equal(compiled(*inputs, block_mask=listed(some)), aa.attention(*inputs, block_mask=listed(some)))


def test_other_masks_are_named():
    with pytest.raises(ValueError, match=r"made for lengths \(16, 24\), but q and k have \(16, 20\)"):
        aa.attention(*tensors(16, 20), block_mask=listed())
    with pytest.raises(ValueError, match="grid must be"):
        aa.attention(*tensors(20), block_mask=flex_mask(by_grid, 20, 20, 2, 3))
    with pytest.raises(TypeError, match=r"BlockMask\(grid, block_size\)"):
        aa.attention(*tensors(16), block_mask=GRID)


def top_blocks(q, k, budget, rows, keys, share_heads, pinned, dropped):
    shift, group = k.shape[1] - q.shape[1], q.shape[2] // k.shape[2]
    grid = torch.zeros_like(pinned)
    for b, h, i in itertools.product(*map(range, grid.shape[:3])):
        own = {(x + shift) // keys for x in range(q.shape[1])[i * rows : (i + 1) * rows]}
        allowed = [j for j in range(grid.shape[3]) if not dropped[b, h, i, j]]
        kept = [j for j in allowed if j in own or pinned[b, h, i, j]]
        heads = range(q.shape[2]) if share_heads else [h]
        scores = {
            j: sum(q[b, :, n].split(rows)[i].mean(0) @ k[b, :, n // group].split(keys)[j].mean(0) for n in heads)
            for j in allowed
            if j not in kept
        }
        grid[b, h, i, kept + sorted(scores, key=scores.get, reverse=True)[: math.ceil(budget * len(scores))]] = True
    return grid


def test_top_blocks_follow_their_definition():
    rng = random.Random(0)
    for _ in range(20):
        (q, k, _), rows, keys = tensors(rng.randint(1, 40), rng.randint(1, 60)), rng.randint(4, 12), rng.randint(2, 9)
        budget, share_heads = Fraction(rng.randint(1, 10), 10), rng.random() < 0.5
        shape = 2, 1 if share_heads else 4, -(-q.shape[1] // rows), -(-k.shape[1] // keys)
        pinned, dropped = torch.rand(2, *shape) < 0.15
        options = {"block_size": (rows, keys), "share_heads": share_heads, "pinned": pinned, "dropped": dropped}
        mask = aa.topk_block_mask(q.to(DEVICE), k.to(DEVICE), float(budget), **options)
        assert mask.block_size == (rows, keys)
        assert torch.equal(mask.grid.cpu(), top_blocks(q, k, budget, rows, keys, share_heads, pinned, dropped))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("both_paths")
def test_top_blocks_in_low_precision_are_those_of_float64(seed):
    """Small integers in blocks of a power of two: every score is exact, and many tie."""
    rng = random.Random(seed)
    rows, keys, size = rng.choice([2, 64]), rng.choice([1, 4]), rng.choice([3, 40, 136])
    blocks = (34, 5) if seed % 4 == 1 else (2, 300 if seed % 4 == 0 else 9)
    batch, share_heads = 1 + (seed % 4 > 1), rng.random() < 0.5
    q = torch.randint(-1, 2, (batch, 4, (blocks[0] - 1) * rows + 1, size), device=DEVICE).transpose(1, 2)
    k = torch.randint(-1, 2, (batch, (blocks[1] - 1) * keys + 1, 2, size), device=DEVICE)
    q, k = (x.to(harness.HALF if seed % 2 else torch.float32) for x in (q, k))
    k[0, 0, 0, 0] = math.nan if seed % 3 == 0 else 1
    options = {"budget": rng.choice([0.1, 0.5, 1]), "block_size": (rows, keys), "share_heads": share_heads}
    if rng.random() < 0.7:
        options["pinned"] = torch.rand(blocks[1]) < 0.2
        options["dropped"] = torch.rand(batch, 1 if share_heads else 4, *blocks) < 0.2
    expected = aa.topk_block_mask(q.double(), k.double(), **options).grid
    assert torch.equal(aa.topk_block_mask(q, k, **options).grid, expected)


@pytest.mark.usefixtures("both_paths")
def test_ties_go_to_earlier_blocks_and_budgets_round_as_written():
    q, k = torch.zeros(1, 1, 1, 4, device=DEVICE), torch.zeros(1, 26, 1, 4, device=DEVICE)
    assert aa.topk_block_mask(q, k, 0.28, block_size=1).grid.flatten().nonzero()[:, 0].tolist() == [*range(7), 25]


def test_top_blocks_keep_what_attention_is_concentrated_on():
    topics = 12 * torch.eye(8)
    q, k = (order.repeat_interleave(16, 0)[None, :, None] for order in (topics.roll(3, 0), topics))
    v = torch.randn(1, 128, 1, 8)
    mask = torch.compile(aa.topk_block_mask, fullgraph=True, backend="eager")(q, k, 0.1, block_size=16)
    assert mask.grid.sum() == 16
    torch.testing.assert_close(aa.attention(q, k, v, block_mask=mask), aa.attention(q, k, v))


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)])
def test_top_blocks_of_nothing(lengths):
    q, k = (torch.zeros(1, length, 2, 4) for length in lengths)
    assert not aa.attention(q, k, k, block_mask=aa.topk_block_mask(q, k)).any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 0}, ValueError, "above 0 and at most 1, got 0"),
        ({"budget": 4}, ValueError, "a share of the blocks"),
        ({"budget": math.nan}, ValueError, "got nan"),
        ({"budget": "0.3"}, TypeError, "budget must be a number"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
        ({"pinned": torch.ones(1)}, TypeError, "pinned must be a bool tensor"),
        ({"dropped": torch.ones(7, dtype=torch.bool)}, ValueError, "dropped must broadcast"),
    ],
)
def test_bad_top_block_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        aa.topk_block_mask(*tensors(16)[:2], **options)
