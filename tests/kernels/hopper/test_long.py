"""The kernels with two consumer warpgroups, and their schedules."""

import random
from unittest import mock

import pytest
import torch

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.core.call import Attended, Gradients
from anyattn.core.describe import describe
from anyattn.kernels import portable
from anyattn.kernels.plan import Plan
from tests import harness
from tests.harness import DEVICE, check, compare, inputs
from tests.kernels.hopper.running import random_band, run

# isort: split
from anyattn.kernels.hopper import launchers

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("seed", range(9))
def test_random_packed_calls(seed):
    draw = random.Random(seed)
    lengths, kv_lengths = ([draw.choice([0, 1, 64, 127, 129, 256, 300, 400]) for _ in range(3)] for _ in "qk")
    shapes = (sum(lengths) + draw.choice([1, 140]),), (sum(kv_lengths) + draw.choice([1, 140]),)
    tensors = inputs(DEVICE, *shapes, heads=2, kv_heads=1, size=[64, 128, 256][seed % 3])
    check("hopper", *tensors, lengths=lengths, kv_lengths=kv_lengths, deterministic=seed > 5, **random_band(draw))


@pytest.mark.parametrize("seed", range(6))
def test_random_dense_calls(seed):
    draw = random.Random(seed)
    shapes = [(2, draw.choice([1, 130, 256, 390])) for _ in "qk"]
    check("hopper", *inputs(DEVICE, *shapes, heads=2, kv_heads=1, size=[64, 128, 256][seed % 3]), **random_band(draw))


@pytest.mark.parametrize("size, value_size", [(40, 24), (128, 72), (192, 128), (256, 256)])
def test_every_score_option(size, value_size):
    tensors = inputs(DEVICE, (450,), heads=4, kv_heads=1, size=size, value_size=value_size)
    options = {
        "causal": True,
        "window": (150, 0) if size > 64 else None,
        "softcap": 2.0,
        "sinks": torch.randn(4, device=DEVICE) + 2,
    }
    check("hopper", *tensors, lengths=[300, 140], lse_grad=True, **options)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_heads_spread_over_programs(monkeypatch, size, deterministic):
    monkeypatch.setattr(launchers.heuristics, "_LONGEST_WALK", 1)
    tensors = inputs(DEVICE, (1, 200), heads=6, kv_heads=2, size=size)
    check("hopper", *tensors, causal=True, deterministic=deterministic)


@pytest.mark.parametrize("size, value_size", [(72, 32), (96, 40), (160, 160), (56, 88), (160, 192), (136, 80)])
def test_heads_that_are_multiplied_in_two_parts(size, value_size):
    check("hopper", *inputs(DEVICE, (1, 200), (1, 270), heads=2, kv_heads=1, size=size, value_size=value_size))


@pytest.mark.parametrize("size", [64, 128])
def test_longer_sequences_spread_their_heads_further(monkeypatch, size):
    monkeypatch.setattr(launchers.heuristics, "_LONGEST_WALK", 320 // size)
    monkeypatch.setattr(launchers.heuristics, "_SHORTEST_PART", 0)
    lengths = [400, 60, 0, 200, 130]
    check("hopper", *inputs(DEVICE, (sum(lengths),), heads=5, kv_heads=1, size=size), lengths=lengths, causal=True)


def test_few_masked_keys_split_their_queries(monkeypatch):
    monkeypatch.setattr(launchers.heuristics, "_SHORTEST_WALK", 1)
    mask = torch.arange(400, device=DEVICE) < torch.tensor([200, 30], device=DEVICE).view(2, 1, 1, 1)
    check("hopper", *inputs(DEVICE, (2, 400), heads=1, kv_heads=1, size=128), mask=mask)


def test_spread_tiles_that_no_query_reads(monkeypatch):
    monkeypatch.setattr(launchers.heuristics, "_LONGEST_WALK", 1)
    tensors = inputs(DEVICE, (4300 if DEVICE.type == "cuda" else 300,), heads=4, kv_heads=1)
    for _ in range(20 if DEVICE.type == "cuda" else 1):
        check("hopper", *tensors, lengths=[0, 10], causal=True)


def test_the_last_causal_tiles_are_cut_by_head(monkeypatch):
    monkeypatch.setattr(launchers.heuristics, "_SHORTEST_PART", 1)
    monkeypatch.setattr(launchers.heuristics, "_NEIGHBOR_STEPS", 0)
    rows = 200 if DEVICE.type == "cuda" else 6
    check("hopper", *inputs(DEVICE, (rows, 260), heads=2, kv_heads=1, size=128), causal=True)


@pytest.mark.parametrize("window", [None, (500, 200)])
def test_runs_of_blocks_that_need_no_mask(window):
    tensors = inputs(DEVICE, (1, 200), (1, 1100), heads=1, kv_heads=1, size=128)
    check("hopper", *tensors, causal=window is None, window=window)


@pytest.mark.parametrize("causal", [False, True])
def test_slots_are_used_again(monkeypatch, causal):
    monkeypatch.setattr(launchers.heuristics, "_REUSE_WAVES", 0)
    monkeypatch.setattr(launchers.heuristics, "_NEIGHBOR_STEPS", 0)
    check("hopper", *inputs(DEVICE, (3, 130), (3, 300), heads=2, kv_heads=2, size=128), causal=causal)


@pytest.mark.parametrize("keys, size", [(77, 64), (600, 128)])
def test_the_last_wave_is_cut(monkeypatch, keys, size):
    monkeypatch.setattr(launchers.heuristics, "_SHORTEST_PART", 1)
    check("hopper", *inputs(DEVICE, (1, 400), (1, keys), heads=1, kv_heads=1, size=size))


@pytest.mark.parametrize("queries, heads, size, value_size", [(600, 1, 128, 128), (30, 4, 96, 80), (100, 1, 256, 256)])
def test_the_forwards_last_wave_is_cut(monkeypatch, queries, heads, size, value_size):
    monkeypatch.setattr(launchers.split_kv, "_LEAST_SAVED", 1)
    monkeypatch.setattr(launchers.split_kv, "join", join := mock.Mock(wraps=launchers.split_kv.join))
    tensors = inputs(DEVICE, (1, queries), (1, 530), heads=heads, kv_heads=1, size=size, value_size=value_size)
    check("hopper", *tensors, lse_grad=True)
    assert join.call_args[0][0].parts > 1


GROUPS = [400, 0, 3], [[300, 0, 70, 0], [9], [130]]


@pytest.mark.parametrize(
    "groups, window, size", [(GROUPS, None, 128), (GROUPS, (170, 0), 64), (([7], [[9]]), None, 64)]
)
def test_shared_prompts(monkeypatch, groups, window, size):
    monkeypatch.setattr(launchers.heuristics, "_LONGEST_WALK", 1 if size == 128 else 1000)
    packing = aa.Packing.from_groups(*groups)
    tensors = inputs(DEVICE, (packing.total + 5,), heads=2, kv_heads=1, size=size)
    options = {"packing": packing, "causal": True, "window": window}
    compare(
        lambda *x: (harness.attend("hopper", *x, **options), None),
        lambda *x: aa.attention(*x, backend="reference", return_lse=True, **options),
        tensors,
    )


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("shape", [(2, 1, 300, 400), (2, 1, 1, 400), (300, 1)], ids=str)
def test_masks_with_empty_full_and_partial_mask_blocks(shape, size):
    mask = torch.rand(shape, device=DEVICE) < 0.7
    if len(shape) == 4:
        mask[..., :128], mask[0, ..., 128:256], mask[1, :, 128:256], mask[1, ..., 384:] = True, False, False, False
    tensors = inputs(DEVICE, (2, 300), (2, 400), heads=2, kv_heads=1, size=size)
    check("hopper", *tensors, mask=mask, causal=size == 64)


@pytest.mark.parametrize(
    "heads, block_size, size", [(2, (128, 128), 64), (1, (128, 256), 128), (1, (128, 128), 160)], ids=str
)
def test_blocks_of_whole_mask_blocks(heads, block_size, size):
    grid = torch.rand(2, heads, 3, -(-520 // block_size[1]), device=DEVICE) < 0.5
    grid[0, 0, 1] = grid[1, 0, :, 1] = False
    tensors = inputs(DEVICE, (2, 300), (2, 520), heads=2, kv_heads=1, size=size)
    check("hopper", *tensors, block_mask=aa.BlockMask(grid, block_size), causal=size == 128)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_hidden_keys_reach_nothing(size):
    q, k, v = inputs(DEVICE, (1, 140), (1, 400), heads=2, kv_heads=1, size=size)
    hidden = torch.tensor([3, 70, 139, 399], device=DEVICE)
    options = {"mask": torch.ones(400, dtype=torch.bool, device=DEVICE).index_fill(0, hidden, False)}
    clean = run((q, k, v), q, deterministic=True, **options)
    spoiled = q, k.index_fill(1, hidden[:3], torch.nan), v.index_fill(1, hidden[1:], torch.inf)
    assert all(map(torch.equal, run(spoiled, q, deterministic=True, **options), clean))


@pytest.mark.parametrize("most_bytes, heads", [(0, None), (1, 2), (6, 3)])
@pytest.mark.parametrize("packed", [False, True])
def test_wide_heads_go_through_a_workspace_as_far_as_it_fits(monkeypatch, most_bytes, heads, packed):
    plan, plans = launchers.ds_workspace.room, []
    monkeypatch.setattr(launchers.ds_workspace, "_MOST_BYTES", most_bytes)
    monkeypatch.setattr(launchers.ds_workspace, "room", lambda *given: plans.append(plan(*given[:2], 1)) or plans[-1])
    tensors = inputs(DEVICE, (300,) if packed else (1, 300), heads=3, kv_heads=3, size=184, value_size=128)
    check("hopper", *tensors, lengths=[297, 1] if packed else None, causal=True)
    assert (plans[-1] and plans[-1][0]) == heads


@pytest.mark.parametrize("seed", range(30))
def test_a_workspace_has_room_for_every_step(seed):
    draw = random.Random(seed)
    lengths, left, right = [draw.randrange(700) for _ in range(3)], draw.randrange(800), draw.randrange(300)
    q, steps = torch.empty(sum(lengths), 1, 256), 0
    for length in lengths:
        seen = torch.ones(length, length).tril(right).triu(-left)
        steps += sum(bool(tile.any()) for block in seen.split(64) for tile in block.split(128, 1))
    packing = aa.Packing.from_lengths(lengths).snapshot(q.device)
    for kv_packing, fits in ((packing, steps.__eq__), (aa.Packing.from_lengths(lengths), steps.__le__)):
        queries, keys = Plan([q], False, (packing, kv_packing.snapshot(q.device))).packings
        call = describe(q, q, q, packing=packing, window=(left, right))._replace(packing=queries, kv_packing=keys)
        assert fits(launchers.ds_workspace._steps(call, launchers.heuristics.measure(call))[0])


@pytest.mark.parametrize("heads", [1, 4])
def test_a_causal_mask_with_left_padding(heads):
    """Whole tiles with no keys, runs of full blocks, and blocks whose corner is hidden."""
    key = torch.arange(528, device=DEVICE)
    mask = (key <= key[:, None]) & (key >= torch.tensor([0, 290], device=DEVICE).view(2, 1, 1, 1))
    tensors = inputs(DEVICE, (2, 528), heads=heads, kv_heads=1, size=96)
    check("hopper", *tensors, mask=mask, lse_grad=True, **{"sinks": torch.randn(4, device=DEVICE)} if heads > 1 else {})


def test_a_mask_inside_a_window():
    mask = torch.ones(200, 1104, dtype=torch.bool, device=DEVICE)
    mask[:, 700] = False
    check("hopper", *inputs(DEVICE, (1, 200), (1, 1104), heads=1, kv_heads=1, size=128), mask=mask, window=(700, 0))


@pytest.mark.parametrize("size, options", [(128, {"causal": True}), (64, {"causal": True}), (64, {}), (256, {})])
def test_the_backwards_memory_does_not_grow_with_empty_sequences(monkeypatch, size, options):
    q = inputs(DEVICE, (1024,), heads=2, kv_heads=2, size=size)[0]
    call = describe(q, q, q, packing=aa.Packing.from_lengths([0] * 500 + [64] * 16), **options)
    attended, sizes, declare = Attended(q, q[..., 0].float()), [], Plan.empty

    def counted(*given):
        buffer = declare(*given)
        sizes.append(buffer.numel() * buffer.element_size())
        return buffer

    monkeypatch.setattr(Plan, "empty", counted)
    monkeypatch.setattr(Plan, "launch", mock.Mock())
    monkeypatch.setattr(portable, "backward", lambda *given: Gradients(*given[4].grads))
    backend.backward(call, attended, q, None)
    assert 3 * q.nbytes <= sum(sizes) < 8 * q.nbytes  # three are the gradients
