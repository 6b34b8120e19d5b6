"""The Gluon kernels: on a Hopper GPU as they are, and elsewhere in a stand-in that runs their source."""

import itertools
import random
from unittest import mock

import pytest
import torch

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.core.call import Attended, Gradients
from anyattn.core.describe import describe
from anyattn.kernels import portable
from anyattn.kernels.hopper.short import biases
from anyattn.kernels.plan import Plan
from tests import harness
from tests.harness import DEVICE, check, compare, inputs
from tests.kernels.hopper.running import matches_the_reference, run

# isort: split
from anyattn.backends.hopper import self_check
from anyattn.kernels.hopper import launchers

pytestmark = pytest.mark.usefixtures("kernels")


def random_band(draw):
    window = draw.choice([None, (draw.randrange(300), draw.choice([None, draw.randrange(200)]))])
    return {"causal": draw.choice([False, True, "top_left"]), "window": window}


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


@pytest.mark.parametrize("size, value_size", [(72, 72), (96, 40), (56, 88), (160, 192), (136, 80)])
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


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("shape", [(2, 1, 300, 400), (2, 1, 1, 400), (300, 1)], ids=str)
def test_masks_with_empty_full_and_partial_mask_blocks(shape, size):
    mask = torch.rand(shape, device=DEVICE) < 0.7
    if len(shape) == 4:
        mask[..., :128], mask[0, ..., 128:256], mask[1, :, 128:256], mask[1, ..., 384:] = True, False, False, False
    tensors = inputs(DEVICE, (2, 300), (2, 400), heads=2, kv_heads=1, size=size)
    check("hopper", *tensors, mask=mask, causal=size == 64)


@pytest.mark.parametrize("heads, block_size, size", [(2, (128, 128), 64), (1, (128, 256), 128)], ids=str)
def test_blocks_of_whole_mask_blocks(heads, block_size, size):
    grid = torch.rand(2, heads, 3, -(-520 // block_size[1]), device=DEVICE) < 0.5
    grid[0, 0, 1] = grid[1, 0, :, 1] = False
    tensors = inputs(DEVICE, (2, 300), (2, 520), heads=2, kv_heads=1, size=size)
    check("hopper", *tensors, block_mask=aa.BlockMask(grid, block_size), causal=size == 128)


@pytest.mark.parametrize("size", [64, 128])
def test_hidden_keys_reach_nothing(size):
    q, k, v = inputs(DEVICE, (1, 140), (1, 400), heads=2, kv_heads=1, size=size)
    hidden = torch.tensor([3, 70, 139, 399], device=DEVICE)
    options = {"mask": torch.ones(400, dtype=torch.bool, device=DEVICE).index_fill(0, hidden, False)}
    clean = run((q, k, v), q, deterministic=True, **options)
    spoiled = q, k.index_fill(1, hidden[:3], torch.nan), v.index_fill(1, hidden[1:], torch.inf)
    assert all(map(torch.equal, run(spoiled, q, deterministic=True, **options), clean))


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


@pytest.mark.parametrize("shape, dtype", [((2, 2, 70, 90), None), ((1, 2, 1, 90), None), ((70, 90), torch.float32)])
def test_other_learned_biases_run_on_the_portable_kernels(bias_gradients, shape, dtype):
    bias = torch.randn(shape).to(DEVICE, dtype or harness.HALF).requires_grad_()
    check("hopper", *inputs(DEVICE, (2, 70), (2, 90), heads=2), bias=bias)
    assert not bias_gradients.called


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
        steps += sum(bool(cell.any()) for block in seen.split(64) for cell in block.split(128, 1))
    packing = aa.Packing.from_lengths(lengths).snapshot(q.device)
    for kv_packing, fits in ((packing, steps.__eq__), (aa.Packing.from_lengths(lengths), steps.__le__)):
        call = describe(q, q, q, packing=packing, window=(left, right))._replace(kv_packing=kv_packing)
        assert fits(launchers.ds_workspace._steps(call, launchers.heuristics.measure(call))[0])


@pytest.mark.parametrize("heads", [1, 4])
def test_a_causal_mask_with_left_padding(heads):
    """Whole tiles with no keys, runs of full cells, and cells whose corner is hidden."""
    key = torch.arange(528, device=DEVICE)
    mask = (key <= key[:, None]) & (key >= torch.tensor([0, 290], device=DEVICE).view(2, 1, 1, 1))
    tensors = inputs(DEVICE, (2, 528), heads=heads, kv_heads=1, size=96)
    check("hopper", *tensors, mask=mask, lse_grad=True, **{"sinks": torch.randn(4, device=DEVICE)} if heads > 1 else {})


def test_a_mask_inside_a_window():
    mask = torch.ones(200, 1104, dtype=torch.bool, device=DEVICE)
    mask[:, 700] = False
    check("hopper", *inputs(DEVICE, (1, 200), (1, 1104), heads=1, kv_heads=1, size=128), mask=mask, window=(700, 0))


def test_deterministic_gradients_do_not_depend_on_timing():
    tensors = inputs(DEVICE, (1, 70), (1, 640), heads=2, kv_heads=1, size=128)
    runs = [run(tensors, tensors[0], deterministic=True) for _ in range(3)]
    assert all(all(map(torch.equal, a, b)) for a, b in itertools.pairwise(runs))


@pytest.mark.parametrize("queries, keys", [(70, 1), (1, 70), (1, 1)])
def test_a_learned_bias_of_one_key_or_one_query(bias_gradients, queries, keys):
    bias = torch.randn(1, 2, queries, keys).to(DEVICE, harness.HALF).requires_grad_()
    check("hopper", *inputs(DEVICE, (2, queries), (2, keys), heads=2), bias=bias, lse_grad=True)
    assert bias_gradients.called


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
    assert 4 * q.nbytes <= sum(sizes) < 9 * q.nbytes  # four are the output and the gradients


def broken(*_):
    raise RuntimeError("no such operation")


def doubled(*arguments):
    gradients = type(backend).backward(backend, *arguments)
    return gradients._replace(k=2 * gradients.k)


@pytest.mark.parametrize(
    "faults, reason", [({}, None), ({"forward": broken}, "no such operation"), ({"backward": doubled}, "disagrees")]
)
def test_a_new_triton_release_is_checked_once(monkeypatch, faults, reason):
    monkeypatch.setattr("anyattn.backends.hopper._device_failure", lambda device: None)
    monkeypatch.setattr(self_check, "_RUN_ON_HARDWARE", ())
    monkeypatch.setattr(self_check, "_LENGTHS", [130, 20])
    for name, fault in faults.items():
        monkeypatch.setattr(backend, name, fault)
    self_check.disagreement.cache_clear()
    for length in (10, 900):
        q, k, v = inputs(DEVICE, (length,), heads=2, kv_heads=1)
        call = describe(q.requires_grad_(), k, v, packing=aa.Packing.from_lengths([length]), causal=True)
        found = list(backend.constraints(call.traits()))
        assert found == [] if reason is None else reason in found[0]
    assert self_check.disagreement.cache_info().misses == 1
    self_check.disagreement.cache_clear()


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


def traits(tokens, size=128, **options):
    q = torch.empty(*tokens, 16, size, dtype=torch.bfloat16, device="meta")
    return describe(q, q, q, **options).traits()


@pytest.mark.parametrize(
    "size, options, reason",
    [
        (100, {}, "multiples of 8"),
        (512, {}, "up to 256"),
        (128, {"scale": -1.0}, "positive"),
        (256, {"mask": torch.empty(8, 8, dtype=torch.bool, device="meta")}, "with a mask"),
        (64, {"bias": torch.empty(8, 8, device="meta")}, "only with its gradient"),
        (128, {"bias": torch.empty(8, 8, device="meta", requires_grad=True)}, "with a learned bias"),
    ],
)
def test_refusals_say_why(monkeypatch, size, options, reason):
    monkeypatch.setattr("anyattn.backends.hopper._device_failure", lambda device: None)
    call = traits((1, 8), size, **options)._replace(device=DEVICE)
    assert reason in "; ".join(backend.constraints(call))
