"""Kinds of fault that users have reported against attention libraries, on every backend that accepts the call."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyattn as aa
from tests import oracle
from tests.harness import BACKENDS, HALF, assert_close, attend, check, compare, device_for, inputs

pytestmark = [pytest.mark.parametrize("backend", BACKENDS), pytest.mark.usefixtures("poisoned")]


def run(backend, tensors, grad=None, **options):
    """The output and the three gradients."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = attend(backend, *leaves, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out) if grad is None else grad)


def test_a_row_that_is_all_false_gives_zeros(backend):
    device = device_for(backend)
    tensors = inputs(device, (2, 70), (2, 140), heads=2, kv_heads=1)
    mask = torch.ones(2, 1, 70, 140, dtype=torch.bool, device=device)
    mask[0, :, 3], mask[1] = False, False
    out, dq, dk, dv = run(backend, tensors, mask=mask)
    assert not any(x.any() for x in (out[0, 3], dq[0, 3], out[1], dq[1], dk[1], dv[1]))
    check(backend, *tensors, mask=mask)


@pytest.mark.parametrize("packed", [False, True])
def test_results_can_be_edited_in_place(backend, packed):
    tensors = [x.requires_grad_() for x in inputs(device_for(backend), (9,) if packed else (1, 9), heads=2, kv_heads=1)]
    packing = aa.Packing.from_lengths([9]) if packed else None
    for result in attend(backend, *tensors, packing=packing, return_lse=True):
        assert not result.zero_().any()


@pytest.mark.parametrize("whole_row", [False, True])
def test_a_float32_mask_of_finfo_min_with_half_inputs(backend, whole_row):
    device = device_for(backend)
    bias = torch.full((140, 140), torch.finfo(torch.float32).min, device=device).triu(1)
    if whole_row:
        bias[5] = torch.finfo(torch.float32).min
    check(backend, *inputs(device, (1, 140), heads=2, kv_heads=1, dtype=torch.float16), bias=bias)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("low", [-1e4, torch.finfo(torch.float32).min, -torch.inf])
def test_a_very_low_sink_in_rows_that_the_bias_hides(backend, low, learned):
    device = device_for(backend)
    bias, sinks = torch.zeros(6, 6, device=device), torch.tensor([low, 0.5], device=device)
    bias[1], bias[2:4] = -torch.inf, low
    tensors = inputs(device, (1, 6), heads=2, kv_heads=1, dtype=torch.float32)
    check(backend, *tensors, bias=bias.requires_grad_(learned), sinks=sinks)


@pytest.mark.parametrize("shape", [(2, 1, 1, 140), (2, 2, 70, 140)], ids=str)
def test_nan_in_keys_that_every_query_masks(backend, shape):
    device = device_for(backend)
    q, k, v = inputs(device, (2, 70), (2, 140), heads=2, kv_heads=1)
    hidden = torch.tensor([3, 70, 139], device=device)
    mask = torch.ones(shape, dtype=torch.bool, device=device).index_fill(3, hidden, False)
    clean = run(backend, (q, k, v), mask=mask)
    spoiled = run(backend, (q, k.index_fill(1, hidden, torch.nan), v.index_fill(1, hidden, torch.nan)), mask=mask)
    torch.testing.assert_close(spoiled, clean, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_tokens_outside_every_sequence_and_other_sequences_reach_nothing(backend, causal, size):
    device = device_for(backend)
    tensors = inputs(device, (160,), heads=2, kv_heads=1, size=size)
    options = {"packing": aa.Packing.from_cu_seqlens(torch.tensor([0, 3, 73, 80], device=device)), "causal": causal}
    clean = run(backend, tensors, **options)
    grad = torch.ones_like(clean[0])
    for x in (*tensors, grad):
        x[73:] = torch.nan
    for got, want in zip(run(backend, tensors, grad, **options), clean):
        torch.testing.assert_close(got[:73], want[:73], atol=2e-2, rtol=2e-2)
        assert not got[80:].any() and not want[80:].any()


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("lse", [False, True])
def test_a_nan_gradient_outside_every_sequence_reaches_no_sink(backend, lse, size):
    device = device_for(backend)
    leaves = [*inputs(device, (90,), heads=2, kv_heads=1, size=size), torch.randn(2, device=device)]
    q, k, v, sinks = (x.requires_grad_() for x in leaves)
    results = attend(backend, q, k, v, packing=aa.Packing.from_lengths([3, 70]), sinks=sinks, return_lse=lse)
    results = results if lse else (results,)
    grads = [torch.randn_like(x) for x in results]
    clean = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    grads[0][73:] = torch.nan
    torch.testing.assert_close(torch.autograd.grad(results, leaves, grads), clean, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("lengths", [[0, 5, 0, 4], [0, 0], []], ids=str)
@pytest.mark.parametrize("spare", [0, 3])
def test_empty_sequences(backend, lengths, spare):
    tensors = inputs(device_for(backend), (sum(lengths) + spare,), heads=2, kv_heads=1)
    check(backend, *tensors, lengths=lengths, causal=True)


@pytest.mark.parametrize("shapes", [((2, 0), (2, 5)), ((2, 5), (2, 0)), ((0, 5), (0, 5))], ids=str)
def test_empty_dense_axes(backend, shapes):
    q, k, v = inputs(device_for(backend), *shapes)
    results = run(backend, (q, k, v))
    assert [x.shape for x in results] == [q.shape, q.shape, k.shape, v.shape]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize("where", ["cpu", "device"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8], ids=str)
def test_offsets_of_any_width_on_any_device(backend, dtype, where):
    device = device_for(backend)
    tensors = inputs(device, (9,), heads=2, kv_heads=1)
    offsets = torch.tensor([0, 4, 9], dtype=dtype, device=device if where == "device" else "cpu")
    out = attend(backend, *tensors, packing=aa.Packing.from_cu_seqlens(offsets))
    assert torch.equal(out, attend(backend, *tensors, packing=aa.Packing.from_lengths([4, 5])))


def test_huge_logits_stay_finite(backend):
    q, k, v = inputs(device_for(backend), (2, 131), heads=2, kv_heads=1)
    assert all(x.isfinite().all() for x in run(backend, (q * 180, k * 180, v / 64), causal=True))


@pytest.mark.gpu
def test_more_than_two_billion_elements(backend):
    device, rows = device_for(backend), 2**31 // (256 * 2 * 64) + 1
    if device.type == "cpu" or backend in ("reference", "flex"):
        pytest.skip("too slow at this size")
    q, k, v = (torch.randn(rows, 256, heads, 64, device=device, dtype=HALF) for heads in (2, 1, 1))
    grad = torch.randn_like(q[-1:]).expand_as(q)
    last = [x[-1:].clone() for x in run(backend, (q, k, v), grad, causal=True)]
    alone = run(backend, (q[-1:], k[-1:], v[-1:]), grad[-1:], causal=True)
    del q, k, v
    torch.cuda.empty_cache()
    torch.testing.assert_close(last, list(alone), atol=3e-2, rtol=3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_more_than_65535_sequences(backend, packed):
    device = device_for(backend)
    if packed and backend in ("reference", "flex"):
        pytest.skip("too slow at this size")
    tensors = inputs(device, (70_000, 3), heads=2, kv_heads=1)
    given = [x.flatten(0, 1) for x in tensors] if packed else tensors
    results = run(backend, given, packing=aa.Packing.from_lengths([3] * 70_000) if packed else None, causal=True)
    expected = run("reference", [x.float() for x in tensors], causal=True)
    for got, want in zip(results, expected):
        torch.testing.assert_close(got.float().reshape(want.shape), want, atol=1e-1, rtol=3e-2)


@pytest.mark.parametrize("layout", ["fused", "fused_packed", "heads_first", "misaligned", "transposed", "shared_batch"])
def test_strided_inputs_and_gradient(backend, layout):
    device = device_for(backend)
    views = {
        "fused": ((2, 70, 3, 2, 64), lambda x: x.unbind(2)),
        "fused_packed": ((140, 3, 2, 64), lambda x: x.unbind(1)),
        "heads_first": ((3, 2, 2, 70, 64), lambda x: x.transpose(2, 3).unbind()),
        "misaligned": ((3, 2, 70, 2, 65), lambda x: x[..., 1:].unbind()),
        "transposed": ((3, 2, 64, 2, 70), lambda x: x.transpose(2, 4).unbind()),
        "shared_batch": ((4, 70, 2, 64), lambda x: (x[:2], x[2].expand(2, -1, -1, -1), x[3].expand(2, -1, -1, -1))),
    }
    shape, split = views[layout]
    lengths = [100, 40] if layout == "fused_packed" else None
    packing = lengths and aa.Packing.from_lengths(lengths)

    def widened(out):  # its gradient arrives as a strided view
        return torch.stack([out, out.detach()], -2).flatten(-2)

    compare(
        lambda x: (widened(attend(backend, *split(x), packing=packing, causal=True)), None),
        lambda x: (widened(oracle.attention(*split(x), lengths=lengths, causal=True)[0]), x),
        [torch.randn(shape).to(device, HALF)],
    )


@pytest.mark.parametrize(
    "size, value_size", [(1, 1), (40, 40), (72, 72), (96, 96), (160, 160), (192, 128), (32, 80), (256, 256), (512, 512)]
)
def test_head_sizes(backend, size, value_size):
    tensors = inputs(device_for(backend), (1, 140), heads=2, kv_heads=1, size=size, value_size=value_size)
    check(backend, *tensors, causal=True)


@pytest.mark.parametrize("packed", [False, True])
def test_nine_heads_over_three(backend, packed):
    tensors = inputs(device_for(backend), (80,) if packed else (1, 80), heads=9, kv_heads=3)
    check(backend, *tensors, lengths=[70, 10] if packed else None, causal=True)


def test_causal_is_bottom_right(backend):
    device = device_for(backend)
    q, k, _ = inputs(device, (1, 2), (1, 5), heads=1, kv_heads=1)
    seen = attend(backend, q * 0, k, torch.eye(5, 64).to(k)[None, :, None], causal=True)[0, :, 0, :5] > 0
    assert seen.int().tolist() == [[1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]


def test_a_sliding_window_counts_the_query_itself(backend):
    q, k, _ = inputs(device_for(backend), (1, 6), heads=1, kv_heads=1)
    seen = attend(backend, q * 0, k, torch.eye(6, 64).to(k)[None, :, None], window=(3 - 1, 0))[0, :, 0, :6] > 0
    assert seen[-1].int().tolist() == [0, 0, 0, 1, 1, 1]


def test_rows_marked_only_by_position_ids(backend):
    device = device_for(backend)
    packing = aa.Packing.from_position_ids(torch.tensor([[0, 1, 2, 0, 1], [2, 3, 0, 0, 1]], device=device))
    tensors = inputs(device, (10,), heads=2, kv_heads=1)
    exact, plain = (
        oracle.attention(*(x.to(t) for x in tensors), lengths=[3, 2, 2, 1, 2]) for t in (torch.double, HALF)
    )
    assert_close(attend(backend, *tensors, packing=packing), exact[0], plain[0])


def dropped(backend, device, q_shape, rate, **options):
    """Which of 64 keys each query kept, read from uniform weights on one-hot values."""
    q, k, _ = inputs(device, q_shape, (*q_shape[:-1], 64), heads=2, kv_heads=1)
    v = torch.eye(64).to(k)[:, None].expand_as(k).contiguous()
    return attend(backend, q * 0, k, v, dropout=rate, **options) > 0


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_dropout_rate_and_independence(backend, rate):
    device = device_for(backend)
    kept = dropped(backend, device, (2, 128), rate).double()
    assert abs(kept.mean() - (1 - rate)) < 0.01
    centred = kept - (1 - rate)
    for axis in range(4):
        assert abs((centred * centred.roll(1, axis)).mean()) < 0.01
    assert rate == 1 or not torch.equal(kept.bool(), dropped(backend, device, (2, 128), rate))


@pytest.mark.parametrize("extra_keys", [0, 1], ids=["one_tile", "passes"])
def test_dropout_gradients_use_the_forward_mask(backend, extra_keys):
    device = device_for(backend)
    tensors = inputs(device, (2, 40), (2, 64), heads=2, kv_heads=1)
    options = {"sinks": torch.zeros(2, device=device)} if extra_keys else {}

    def ours(q, k, v):
        torch.manual_seed(1)
        return attend(backend, q, k, v, dropout=0.25, **options), None

    one_hot = torch.eye(64).to(tensors[2])[:, None].expand_as(tensors[2]).contiguous().requires_grad_()
    keep = (ours(tensors[0] * 0, tensors[1], one_hot)[0] > 0).transpose(1, 2) / 0.75
    compare(ours, lambda *x: oracle.attention(*x, keep=keep, **options), tensors)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_checkpointing(backend, reentrant):
    tensors = inputs(device_for(backend), (100,), heads=2, kv_heads=1)
    packing = aa.Packing.from_lengths([70, 30])

    def layer(*x):
        return attend(backend, *x, packing=packing, dropout=0.3)

    results = []
    for function in (layer, lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = function(*leaves)
        out.sum().backward()
        results.append([out, *(x.grad for x in leaves)])
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("size", [64, 128])
def test_deterministic_bits_whatever_the_neighbours(backend, size):
    device = device_for(backend)
    length = 1500 if device.type == "cuda" else 70
    tensors = inputs(device, (2 * length + 40,), heads=2, kv_heads=1, size=size)
    options = {"causal": True, "deterministic": True}
    packed = run(backend, tensors, packing=aa.Packing.from_lengths([33, length, 7, length]), **options)
    for own in (slice(0, 33), slice(33, 33 + length)):
        packing = aa.Packing.from_lengths([own.stop - own.start])
        for _ in range(20 if device.type == "cuda" else 1):
            alone = run(backend, [x[own].clone() for x in tensors], packing=packing, **options)
            assert all(torch.equal(a, b[own]) for a, b in zip(alone, packed))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_deterministic_dense_gradients(backend, size):
    tensors = inputs(device_for(backend), (2, 1500), heads=2, kv_heads=1, size=size)
    first = run(backend, tensors, causal=True, deterministic=True)
    for _ in range(20):
        assert all(map(torch.equal, run(backend, tensors, causal=True, deterministic=True), first))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("packed", [False, True])
def test_large_calls(backend, packed, size):
    """Big enough for every tile class, and for the copy engine."""
    if backend in ("cpu", "reference"):
        pytest.skip("has no tiles")
    lengths = [2100, 1, 63, 700, 129, 1300] if packed else None
    tensors = inputs(device_for(backend), (4300,) if packed else (3, 1400), heads=16, kv_heads=4, size=size)
    check(backend, *tensors, lengths=lengths, causal=packed)


@pytest.mark.parametrize("keys", [50, 77, 200])
def test_many_queries_against_few_keys(backend, keys):
    device = device_for(backend)
    if keys == 200 and device.type == "cpu" and backend == "triton":
        pytest.skip("too slow in the interpreter")
    check(backend, *inputs(device, (1, 4100 if device.type == "cuda" else 1030), (1, keys), heads=2, kv_heads=1))


@pytest.mark.gpu
def test_a_side_stream(backend):
    device = device_for(backend)
    tensors, packing = inputs(device, (214,), heads=2, kv_heads=1), aa.Packing.from_lengths([200, 14])
    expected = run(backend, tensors, packing=packing, causal=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(x) for x in tensors]
        torch.cuda._sleep(100_000_000)
        results = run(backend, [x.copy_(y) for x, y in zip(late, tensors)], packing=packing, causal=True)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
def test_a_device_that_is_not_the_current_one(backend):
    if device_for(backend).type != "cuda" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(backend, *inputs(torch.device("cuda", 1), (214,)), lengths=[200, 14], causal=True)
