"""Neighbourhood attention against a mask written straight from NATTEN's rules."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.core import neighborhood_layout
from anyattn.core.neighborhood import describe_neighborhood
from anyattn.dispatch import cache
from tests import harness, oracle
from tests.harness import DEVICE

BACKENDS = [name for name in harness.BACKENDS if "neighborhood" in registry.backends()[name].operations]


def axis_keys(x, length, window, stride, dilation, causal):
    group, i = x % dilation, x // dilation
    n = math.ceil((length - group) / dilation)
    window = n if window in (None, -1) or length == 1 else window
    if causal:
        lead = min(i // stride * stride + stride - 1, n - 1)
        seen = range(max(lead - window + 1, 0), i + 1)
    else:
        lead = min(i // stride * stride + stride // 2, n - 1)
        start = min(max(lead - window // 2, 0), n - window)
        seen = range(start, start + window)
    return [group + dilation * j for j in seen]


def natten_mask(grids, window, stride=1, dilation=1, causal=False):
    samples = []
    for grid in grids:
        options = [x if isinstance(x, tuple) else (x,) * len(grid) for x in (window, stride, dilation, causal)]
        mask = torch.ones(1, 1, dtype=torch.bool)
        for length, *rule in zip(grid, *options):
            axis = torch.zeros(length, length, dtype=torch.bool)
            for x in range(length):
                axis[x, axis_keys(x, length, *rule)] = True
            mask = torch.kron(mask, axis)
        samples.append(mask)
    return torch.block_diag(*samples)


def definition(q, k, v, window, grids=None, scale=None, **rule):
    mask = natten_mask(grids or [q.shape[1:-2]], window, **rule).to(q.device)
    flat = [x[None] if grids else x.flatten(1, -3) for x in (q, k, v)]
    mask = torch.nn.functional.pad(mask, (0, flat[0].shape[1] - len(mask)) * 2)
    out, lse = oracle.attention(*flat, mask=mask, scale=scale)
    return out.reshape(*q.shape[:-1], -1), lse.reshape(q.shape[:-1])


def check(backend, tensors, window, lse_grad=False, **options):
    def ours(*tensors):
        results = aa.neighborhood_attention(*tensors, window, return_lse=lse_grad, backend=backend, **options)
        return results if lse_grad else (results, None)

    harness.compare(ours, lambda *tensors: definition(*tensors, window, **options), tensors, lse_grad=lse_grad)


@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        ((4, 1, 1, False), "0123 0123 0123 1234 2345 3456 3456"),
        ((3, 3, 1, False), "012 012 012 345 345 345 456"),
        ((3, 1, 2, False), "024 135 024 135 246 135 246"),
        ((3, 2, 1, True), "0 01 12 123 34 345 456"),
    ],
)
def test_the_keys_of_each_query_are_nattens(rule, keys):
    window, stride, dilation, causal = rule
    blank, marks = torch.zeros(1, 7, 1, 7), torch.eye(7).view(1, 7, 1, 7)
    out = aa.neighborhood_attention(blank, blank, marks, window, stride=stride, dilation=dilation, causal=causal)
    for mask in (out[0, :, 0] > 0, natten_mask([(7,)], *rule)):
        assert " ".join("".join(map(str, row.nonzero()[:, 0].tolist())) for row in mask) == keys


def assert_cells_mean(grids, rule, size):
    layout = describe_neighborhood(grids, *rule).layout(size, torch.device("cpu"))
    mask, tokens, count = natten_mask(grids, *rule), layout.tokens.long(), len(layout.key_lists)
    assert all(x.dtype == torch.int32 for x in layout if isinstance(x, torch.Tensor))
    assert tokens[tokens >= 0].sort().values.tolist() == list(range(len(mask)))
    wanted = torch.nn.functional.pad(mask, (0, 1, 0, 1))[tokens][:, tokens].view(count, size, count, size)
    fields = (layout.code + layout.lower[:, None]) & (layout.upper[:, None] - layout.code)
    passes = (fields & layout.guard == layout.guard).view_as(wanted)
    kinds = wanted.any(3).any(1).int() + wanted.all(3).all(1)
    assert torch.equal(passes & (kinds > 0)[:, None, :, None], wanted)
    for lists, expected in ((layout.key_lists, kinds), (layout.query_lists, kinds.T)):
        for (full, partial, *listed), row in zip(lists.tolist(), expected.tolist()):
            assert listed[:full] == [block for block, kind in enumerate(row) if kind == 2]
            assert listed[full : full + partial] == [block for block, kind in enumerate(row) if kind == 1]
            assert not any(listed[full + partial :])


def test_cells_of_every_setting_of_one_short_axis():
    for length, window, stride, dilation, causal in itertools.product((5, 9), *[range(1, 10)] * 3, (False, True)):
        if stride <= window and window * dilation <= length:
            assert_cells_mean(((length,),), (window, stride, dilation, causal), 2)


def test_cells_of_random_packed_samples():
    rng = random.Random(0)
    for _ in range(100):
        axes = rng.randint(1, 3)
        windows = [rng.choice([None, *range(1, (24, 7, 4)[axes - 1])]) for _ in range(axes)]
        steps = [1, 1, 2, 3][: 5 - axes]
        rules = [(w, rng.randint(1, w or 5), rng.choice(steps) if w else 1, rng.random() < 0.3) for w in windows]
        grids = tuple(
            tuple(1 if rng.random() < 0.1 else (w or 1) * d + rng.randint(0, 24 // axes**2) for w, _, d, _ in rules)
            for _ in range(rng.randint(1, 3))
        )
        assert_cells_mean(grids, tuple(zip(*rules)), rng.choice([4, 16, 64]))


@pytest.mark.parametrize(
    ("grid", "window", "stride", "box"),
    [((64, 64), 13, 1, (8, 8)), ((16, 32, 32), (5, 9, 9), 1, (2, 4, 8)), ((8, 64), (2, 32), (2, 32), (2, 32))],
)
def test_the_box_follows_the_window(grid, window, stride, box):
    assert neighborhood_layout.best_box(grid, describe_neighborhood((grid,), window, stride, 1, False).axes, 64) == box


def test_positions_that_need_too_many_bits_are_refused():
    assert sum(neighborhood_layout.field_widths([(511, 511, 1023)], (1, 1, 1))) == 31
    x = torch.zeros(3 * 1024, 1, 8)
    with pytest.raises(ValueError, match=r"1024 x 1024 x 1024 .* the limit is 31"):
        aa.neighborhood_attention(x, x, x, 3, grids=[(1024, 1, 1), (1, 1024, 1), (1, 1, 1024)])


def test_cells_are_cached_as_plain_tensors_whatever_mode_first_asks():
    neighborhood, cpu = describe_neighborhood(((11, 13),), 3, 1, 1, False), torch.device("cpu")
    with torch.inference_mode(), torch.device("meta"):
        layout = neighborhood.layout(8, cpu)
    assert layout is neighborhood.layout(8, cpu)
    assert layout.tokens.is_cpu and not layout.tokens.is_inference()


CASES = {
    "1d": ((2, 150), 37, {}),
    "1d causal stride dilation": ((1, 141), 20, {"stride": 3, "dilation": 2, "causal": True}),
    "2d": ((2, 13, 18), (5, 8), {"scale": 0.3}),
    "2d full blocks": ((1, 16, 17), (None, 16), {"stride": (1, 8)}),
    "2d dilated": ((1, 14, 15), (3, 5), {"dilation": (2, 1), "lse_grad": True}),
    "3d": ((1, 5, 7, 9), (3, 4, 5), {"stride": (1, 2, 1), "causal": (True, False, False)}),
    "3d one frame": ((1, 1, 9, 9), (5, 3, -1), {"dilation": (2, 1, 1)}),
    "packed": ((200,), (3, 4), {"grids": [(9, 10), (0, 4), (1, 5), (15, 7)]}),
    "packed with spare tokens": ((130,), (None, 3), {"grids": [(6, 10), (3, 20)], "lse_grad": True}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_results_and_gradients(backend, case):
    shape, window, options = CASES[case]
    check(backend, harness.inputs(harness.device_for(backend), shape, heads=2, kv_heads=1), window, **options)


def test_float64_with_another_value_size():
    check(None, harness.inputs("cpu", (2, 6, 7), size=5, value_size=3, dtype=torch.float64), 3, lse_grad=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_in_another_sample_or_past_the_last_reaches_nothing(backend):
    tensors = harness.inputs(harness.device_for(backend), (80,), heads=2, kv_heads=1)
    for x in tensors:
        x[:30], x[72:] = math.nan, math.nan
        x.requires_grad_()
    out = aa.neighborhood_attention(*tensors, 3, grids=[(5, 6), (6, 7)], backend=backend)
    for x in (out, *torch.autograd.grad(out, tensors, torch.ones_like(out))):
        assert x[30:72].isfinite().all() and x[30:72].any() and not x[72:].any()


def test_spatio_temporal_is_causal_in_time_only():
    tensors = harness.inputs("cpu", (1, 4, 5, 6), size=8, dtype=torch.float64)
    expected, _ = definition(*tensors, 3, causal=(True, False, False), stride=2)
    torch.testing.assert_close(aa.spatio_temporal_attention(*tensors, 3, stride=2), expected)
    with pytest.raises(TypeError, match="in time only"):
        aa.spatio_temporal_attention(*tensors, 3, causal=False)


@pytest.mark.parametrize(("shape", "grids"), [((0, 4, 4), None), ((2, 0, 4), None), ((5,), [(0, 4)])])
def test_no_tokens(shape, grids):
    q, k, v = (x.requires_grad_() for x in harness.inputs(DEVICE, shape))
    out = aa.neighborhood_attention(q, k, v, 3, grids=grids)
    out.sum().backward()
    assert out.shape == q.shape and not out.any() and not k.grad.any()


@pytest.mark.parametrize("grids", [None, [(5, 6), (4, 3)]])
def test_compiles_whole(grids):
    def attend(q, k, v):
        return aa.neighborhood_attention(q, k, v, (3, None), causal=(True, False), grids=grids, return_lse=True)

    def expected(q, k, v):
        return definition(q, k, v, (3, None), causal=(True, False), grids=grids)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for shape in [(42,), (50,)] if grids else [(2, 5, 6), (2, 7, 4)]:
        harness.compare(compiled, expected, harness.inputs(DEVICE, shape, heads=2, kv_heads=1), lse_grad=True)


def test_a_new_image_size_does_not_recompile():
    graphs = []
    attend = torch.compile(
        lambda *tensors: aa.neighborhood_attention(*tensors, (3, 5)),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for shape in (7, 9, 6), (2, 5, 7), (3, 6, 11):
        tensors = harness.inputs("cpu", shape, size=8, dtype=torch.float64)
        torch.testing.assert_close(attend(*tensors), definition(*tensors, (3, 5))[0])
    assert len(graphs) == 1


def test_second_derivatives_and_forward_mode():
    tensors = [x.requires_grad_() for x in harness.inputs("cpu", (1, 3, 3), heads=1, kv_heads=1, size=2)]
    tensors = [x.double() for x in tensors]

    def attend(*tensors):
        return aa.neighborhood_attention(*tensors, 2)

    assert torch.autograd.gradcheck(attend, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, tensors, fast_mode=True)


def test_any_kind_of_integer_gives_the_same_result():
    q, k, v = harness.inputs("cpu", (42,), size=8, dtype=torch.float32)
    expected = aa.neighborhood_attention(q, k, v, (3, None), stride=2, grids=[(5, 6), (4, 3)], causal=(True, False))
    for kind in (np.array, torch.tensor, list):
        options = {"stride": np.int8(2), "grids": kind([(5, 6), (4, 3)]), "causal": kind([True, False])}
        assert torch.equal(aa.neighborhood_attention(q, k, v, kind([3, -1]), **options), expected)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((1, 6, 7), {"window": 7}, ValueError, r"7 \* 1 on token axis 0 of \(6, 7\)"),
        ((1, 6, 7), {"dilation": (2, 3)}, ValueError, r"3 \* 3 on token axis 1"),
        ((1, 6, 7), {"window": None, "dilation": 2}, ValueError, "whole axis needs dilation 1"),
        ((1, 6, 7), {"window": 0}, ValueError, "window .* at least 1, got 0"),
        ((1, 6, 7), {"window": 2.5}, TypeError, "window .* must be an integer"),
        ((1, 6, 7), {"window": (3, 3, 3)}, ValueError, "each of the 2 token axes"),
        ((1, 6, 7), {"stride": 4}, ValueError, "stride must not exceed window, got 4 and 3"),
        ((1, 6, 7), {"dilation": 0}, ValueError, "dilation must be at least 1"),
        ((1, 6, 7), {"causal": "top_left"}, TypeError, "causal must be a bool"),
        ((1, 6, 7), {"grids": [(6, 7)]}, ValueError, r"\[T, H, D\] with grids"),
        ((1, 3, 3, 3, 3), {}, ValueError, "1 to 3 axes"),
        ((20,), {}, ValueError, "with grids"),
        ((20,), {"grids": [(4, 6)]}, ValueError, "24 tokens, more than q's 20"),
        ((20,), {"grids": [(4, 4), (4,)]}, ValueError, "all have 1, all 2 or all 3 axes"),
        ((20,), {"grids": []}, ValueError, "one or more shapes"),
        ((20,), {"grids": 20}, TypeError, "each sample's shape"),
        ((20,), {"grids": [(-4, -5)]}, ValueError, "at least 0"),
    ],
)
def test_bad_arguments_are_named(shape, options, error, message):
    with pytest.raises(error, match=message):
        aa.neighborhood_attention(*harness.inputs("cpu", shape), **{"window": 3, **options})


def test_keys_on_another_grid_are_an_error():
    with pytest.raises(ValueError, match="q's shape before the heads"):
        aa.neighborhood_attention(*harness.inputs("cpu", (1, 4, 6), (1, 6, 4)), 3)


def test_its_own_variable_filters_it(monkeypatch):
    tensors = harness.inputs("cpu", (1, 5, 5))
    monkeypatch.setenv("ANYATTN_BACKENDS_MULTIDIM", ",".join(f"-{name}" for name in registry.backends()))
    cache.clear()
    assert aa.attention(*(x.flatten(1, 2) for x in tensors)).shape == (1, 25, 4, 64)
    with pytest.raises(aa.BackendError, match="reference: banned by ANYATTN_BACKENDS_MULTIDIM"):
        aa.neighborhood_attention(*tensors, 3)


@pytest.mark.gpu
def test_a_cuda_graph_outlives_the_cache():
    q, k, v = harness.inputs(DEVICE, (2, 13, 18), heads=2, kv_heads=1)
    expected = aa.neighborhood_attention(q, k, v, (5, 8))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = aa.neighborhood_attention(q, k, v, (5, 8))
    for length in range(300, 340):
        describe_neighborhood(((length,),), 3, 1, 1, False).layout(64, q.device)
    graph.replay()
    assert torch.equal(out, expected)
