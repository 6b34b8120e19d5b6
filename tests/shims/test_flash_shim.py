"""The flash_attn shim's attention functions, against the oracle."""

import gc
import inspect
import itertools
import math
import random
import weakref

import numpy as np
import pytest
import torch

from anyattn.backends import triton
from anyattn.shims import flash_attn
from anyattn.shims.flash_attn import flash_attn_interface as interface
from anyattn.shims.flash_attn._conventions import packing_of
from tests import oracle
from tests.harness import DEVICE, HALF, assert_close, compare, inputs
from tests.ops.test_rotary import rotated, tables
from tests.paths import both_paths  # noqa: F401

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {TAIL}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def agrees(ours, definition, *tensors):
    assert_close(ours, definition(*(x.double() for x in tensors)), definition(*tensors))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_flash_attns(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(one.replace(annotation=one.empty)) for one in parameters) == SIGNATURES[name]


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("stacked", ["", "kvpacked_", "qkvpacked_"])
def test_the_six_functions(stacked, packed, everything):
    lengths = [9, 0, 40]
    kv_lengths = lengths if stacked == "qkvpacked_" else [20, 3, 31]
    shapes = [(sum(n),) if packed else (3, n[-1]) for n in (lengths, kv_lengths)]
    slopes = torch.rand(3, 4, device=DEVICE)
    given, meant = {"causal": True}, {"causal": True}
    if everything:
        given = {"softmax_scale": 0.3, "window_size": torch.tensor([5, -1]), "softcap": 4.0, "alibi_slopes": slopes}
        meant = {"scale": 0.3, "window": (5, None), "softcap": 4.0, "alibi_slopes": slopes}
    if packed:
        meant |= {"lengths": lengths, "kv_lengths": kv_lengths}

    def ours(q, k, v):
        tensors = {"": (q, k, v), "kvpacked_": (q, torch.stack([k, v], -3))}.get(stacked) or [
            torch.stack([q, k, v], -3)
        ]
        where = (offsets(lengths), 1) if len(tensors) == 1 else (offsets(lengths), offsets(kv_lengths), 1, ints(1))
        function = getattr(flash_attn, f"flash_attn_{'varlen_' * packed}{stacked}func")
        return function(*tensors, *where * packed, **given), None  # the maxima are understated

    compare(ours, lambda *qkv: oracle.attention(*qkv, **meant), inputs(DEVICE, *shapes, kv_heads=4))


@pytest.mark.parametrize("packed", [False, True])
def test_the_lse_is_heads_first_and_infinite_without_keys(packed):
    q, k, v = inputs(DEVICE, (1, 5), (1, 2))
    exact = oracle.attention(q.double(), k.double(), v.double(), causal=True)[1].mT.float()
    if packed:
        arguments = q[0], k[0], v[0], offsets([5]), offsets([2]), 5, 2
        _, lse, weights = flash_attn.flash_attn_varlen_func(*arguments, causal=True, return_attn_probs=True)
    else:
        _, lse, weights = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert weights.shape == (0,)
    assert lse.is_contiguous()
    assert (lse[..., :3] == math.inf).all()
    torch.testing.assert_close(lse[..., 3:], (exact[0] if packed else exact)[..., 3:], atol=2e-2, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_s_dmask_records_the_dropout_of_both_passes(packed):
    signs = []

    def ours(q, k, v):
        options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
        if packed:
            flat = (x.flatten(0, 1) for x in (q, k, v))
            out, _, weights = flash_attn.flash_attn_varlen_func(
                *flat, offsets([20] * 2), offsets([30] * 2), 20, 30, **options
            )
        else:
            out, _, weights = flash_attn.flash_attn_func(q, k, v, **options)
        assert weights.shape == (2, 4, 128, 128)
        assert (weights.abs().amax(-1)[..., :20] == 1).all()
        assert 0.2 < (weights < 0).sum() / (weights != 0).sum() < 0.3
        signs.append(weights[..., :20, :30] > 0)
        return out.reshape(q.shape), None

    compare(
        ours, lambda *qkv: oracle.attention(*qkv, causal=True, keep=signs[0] / 0.75), inputs(DEVICE, (2, 20), (2, 30))
    )


def separate_passes(q, k, v, dropout):
    """Forward and backward as functions of k and v; packed if q is."""
    options = dropout, 0.125, False, -1, -1, 0.0, None
    kind = "" if q.dim() == 4 else "varlen_"
    where = () if q.dim() == 4 else (offsets([len(q)]), offsets([len(k)]), len(q), len(k))
    forward, backward = (getattr(interface, f"_wrapped_flash_attn_{kind}{one}") for one in ("forward", "backward"))
    out, lse, _, state = forward(q, k, v, *where, *options, False)

    def gradients(grad, out, lse):
        results = [torch.empty_like(x) for x in (q, k, v)]
        assert backward(grad, q, k, v, out, lse, *results, *where, *options, False, state).shape == lse.shape
        return results

    return out, lse, gradients


@pytest.mark.parametrize("packed", [False, True])
def test_the_separate_passes_compose_as_in_ring_attention(packed):
    tensors = inputs(DEVICE, (1, 24), (1, 32))
    q, k, v = (x[0] if packed else x for x in tensors)
    grad = torch.randn_like(q)
    outs, lses, backwards = zip(*(separate_passes(q, *kv, 0.0) for kv in zip(k.chunk(2, -3), v.chunk(2, -3))))
    lse = torch.logaddexp(*lses)
    out = sum(part * (own - lse).exp().mT[..., None] for part, own in zip(outs, lses)).to(HALF)
    dq, dk, dv = zip(*(backward(grad, out, lse) for backward in backwards))
    for index, ours in enumerate([sum(dq), torch.cat(dk, -3), torch.cat(dv, -3)]):

        def definition(*qkv, index=index):
            out, pull_back = torch.func.vjp(lambda *qkv: oracle.attention(*qkv)[0], *qkv)
            return pull_back(grad.view_as(out).to(out))[index]

        agrees(ours.view_as(tensors[index]), definition, *tensors)


def test_the_separate_backward_replays_dropout():
    q, k, v = inputs(DEVICE, (1, 24))
    out, lse, backward = separate_passes(q, k, v, 0.5)
    dv = backward(out, out, lse)[2]  # out is linear in v, so <dv, v> = <grad, out>
    torch.testing.assert_close((dv.float() * v).sum(), out.float().square().sum(), rtol=1e-2, atol=0)
    with pytest.raises(ValueError, match="rng_state"):
        interface._flash_attn_backward(
            out, q, k, v, out, lse, None, None, None, 0.5, 1.0, False, -1, -1, 0.0, None, False
        )


def test_layers_share_a_packing_that_follows_edits_and_dies_with_its_offsets():
    cu_seqlens = offsets([3, 5])
    packing = packing_of(cu_seqlens)
    assert packing_of(cu_seqlens) is packing
    assert packing.max_length == 5
    cu_seqlens[1] = 1
    assert packing_of(cu_seqlens).max_length == 7
    packing = weakref.ref(packing_of(cu_seqlens))
    del cu_seqlens
    gc.collect()
    assert packing() is None


def test_edits_that_torch_does_not_count_are_seen():
    array = np.array([0, 3, 8], dtype=np.int32)
    cu_seqlens = torch.from_numpy(array)
    assert packing_of(cu_seqlens).max_length == 5
    array[1] = 1
    assert packing_of(cu_seqlens).max_length == 7
    with torch.inference_mode():
        cu_seqlens = offsets([3, 5])
        assert packing_of(cu_seqlens).max_length == 5
        cu_seqlens[1] = 1
        assert packing_of(cu_seqlens).max_length == 7


def test_one_compiled_graph_serves_all_offsets():
    def attend(q, k, v, cu_seqlens):
        return flash_attn.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, 8, 8, causal=True), None

    torch._dynamo.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 9], [7, 5]):
        with torch._dynamo.config.patch(error_on_recompile=True):
            compare(
                lambda *qkv, lengths=lengths: compiled(*qkv, offsets(lengths)),
                lambda *qkv, lengths=lengths: oracle.attention(*qkv, lengths=lengths, causal=True),
                inputs(DEVICE, (12,), kv_heads=4),
            )


def paged(cache, table):
    pages = cache.reshape(table.numel(), -1, *cache.shape[2:])
    return pages[table.flatten().argsort()]


@pytest.mark.parametrize("layout", ["rows", "chosen rows", "left padded", "pages"])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, None), (True, True), (False, False)])
@pytest.mark.usefixtures("both_paths")
def test_kvcache_appends_rotates_and_attends(layout, causal, interleaved):
    q, k, v = inputs(DEVICE, (2, 3))
    _, *caches = inputs(DEVICE, (3, 32))
    filled, rows, starts = (
        [15, 29],
        [2, 0] if layout == "chosen rows" else [0, 1],
        [4, 9] if layout == "left padded" else [0, 0],
    )
    options = {"chosen rows": {"cache_batch_idx": ints(rows)}, "left padded": {"cache_leftpad": ints(starts)}}.get(
        layout, {}
    )
    turned_q, turned_k = q, k
    if interleaved is not None:
        cos, sin = tables(32, 32)
        options |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        at = ints(filled)[:, None] + torch.arange(3, device=DEVICE)
        turned_q, turned_k = (
            rotated(x, cos, sin, p, interleaved).to(HALF) for x, p in ((q, at if causal else at[:, :1]), (k, at))
        )
    expected = [cache.clone() for cache in caches]
    for b, (row, length) in enumerate(zip(rows, filled)):
        expected[0][row, length : length + 3], expected[1][row, length : length + 3] = turned_k[b], v[b]
    stored = expected
    if layout == "pages":
        table = torch.randperm(6, device=DEVICE).int().view(3, 2)
        caches, stored = ([paged(cache, table) for cache in pair] for pair in (caches, expected))
        options["block_table"] = table[:2]

    lengths = ints(filled)
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, causal=causal, return_softmax_lse=True, **options
    )
    assert lengths.tolist() == filled
    assert lse.shape == (2, 4, 3)
    torch.testing.assert_close(caches, stored)
    for b, row in enumerate(rows):
        seen = (cache[row, starts[b] : filled[b] + 3] for cache in expected)
        agrees(out[b], lambda *qkv: oracle.one_sequence(*qkv, causal=causal)[0], turned_q[b], *seen)


@pytest.mark.parametrize("length", [None, 7, np.int64(7), torch.tensor(7)])
@pytest.mark.usefixtures("both_paths")
def test_kvcache_without_new_keys(length):
    q, k, v = inputs(DEVICE, (2, 3), (2, 32))
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True)
    agrees(out, lambda *qkv: oracle.attention(*qkv, causal=True)[0], q, k[:, :length], v[:, :length])


def test_kvcache_compiles():
    q, k, v = inputs(DEVICE, (2, 3))
    caches, (cos, sin) = inputs(DEVICE, (2, 32))[1:], tables(32, 32)
    copies = [cache.clone() for cache in caches]
    torch._dynamo.reset()
    compiled = torch.compile(flash_attn.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    ours = compiled(q, *caches, k, v, cos, sin, ints([4, 9]), causal=True)
    eager = flash_attn.flash_attn_with_kvcache(q, *copies, k, v, cos, sin, ints([4, 9]), causal=True)
    torch.testing.assert_close((ours, caches), (eager, copies))


def test_varlen_reads_pages():
    q, k, v = inputs(DEVICE, (9,), (2, 32))
    table = ints([[2, 0], [3, 1]])
    arguments = q, paged(k, table), paged(v, table), offsets([4, 5]), offsets([20, 7]), 5, 20
    out = flash_attn.flash_attn_varlen_func(*arguments, causal=True, block_table=table)
    keys = (torch.cat([x[0, :20], x[1, :7]]) for x in (k, v))
    agrees(out, lambda *qkv: oracle.attention(*qkv, lengths=[4, 5], kv_lengths=[20, 7], causal=True)[0], q, *keys)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"v": None}, "together"),
        ({"cache_seqlens": 7}, "at most the cache's 8"),
        ({"cache_seqlens": [1, -1]}, "negative"),
        ({"cache_seqlens": [1, 1, 1]}, "batch size 2"),
        ({"cache_batch_idx": [0, 2]}, "below 2"),
        ({"cache_batch_idx": [0, 1], "block_table": [[0], [1]]}, "cannot be combined"),
        ({"k": torch.ones(2, 2, 1, 16)}, "k must be"),
        ({"rotary_cos": torch.ones(8, 8)}, "together"),
        ({"rotary_cos": torch.ones(2, 8), "rotary_sin": torch.ones(2, 8)}, "a row for each"),
        ({"softcap": -1}, "softcap"),
    ],
)
def test_a_bad_kvcache_call_writes_nothing(options, words):
    new, cache = torch.ones(2, 2, 2, 16), torch.zeros(2, 8, 2, 16)
    with pytest.raises(ValueError, match=words):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, **{"k": new, "v": new, "cache_seqlens": 1, **options})
    assert not cache.any()


def test_bad_arguments():
    x = torch.ones(2, 4, 2, 16)
    with pytest.raises(ValueError, match=r"qkv must be \[B, S, 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(x)
    with pytest.raises(TypeError, match="window_size"):
        flash_attn.flash_attn_func(x, x, x, window_size=4)
    with pytest.raises(ValueError, match="cu_seqlens"):
        flash_attn.flash_attn_varlen_func(*x[0].expand(3, -1, -1, -1), torch.tensor([0, 5]), torch.tensor([0, 4]), 5, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", [False, True])
def test_kvcache_neither_copies_the_cache_nor_syncs_and_can_be_captured(chosen):
    q, k, v = inputs(DEVICE, (2, 3))
    caches = [torch.zeros(2, 2**16, 2, 64, dtype=HALF, device=DEVICE) for _ in "kv"]
    lengths, options = ints([5, 60000]), {"cache_batch_idx": ints([1, 0])} if chosen else {}

    def step():
        return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, causal=True, **options)

    step()
    torch.cuda.reset_peak_memory_stats()
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    assert torch.cuda.max_memory_allocated() - before < caches[0].nbytes // 4
    lengths += 3
    graph.replay()
    torch.testing.assert_close(out, step())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("by_kernel", [False, True])
def test_device_offsets_rewritten_behind_torchs_back_are_an_error(dtype, by_kernel, request, monkeypatch):
    error = request.getfixturevalue("asserting") if by_kernel else (ValueError, RuntimeError)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    cu_seqlens = torch.arange(3000, dtype=dtype)[::2]
    assert packing_of(cu_seqlens) is packing_of(cu_seqlens)
    cu_seqlens.data[1400] += 1
    with pytest.raises(error, match="rewritten outside torch"):
        packing_of(cu_seqlens)


def test_the_kernel_refuses_the_cache_rows_that_torch_does(asserting, monkeypatch):
    rng, refused = random.Random(0), 0
    for _ in range(120):
        q, new, cache = torch.ones(2, 1, 1, 8), torch.randn(2, rng.randint(1, 2), 1, 8), torch.randn(4, 4, 1, 8)
        options = {"cache_seqlens": ints(rng.choices([-1, 0, 0, 1, 1, 2, 2, 3, 6, 7], k=2))}
        if rng.random() < 0.5:
            options |= {"k": new, "v": new}
            if rng.random() < 0.3:
                options["rotary_cos"] = options["rotary_sin"] = torch.rand(3, 4)
        if rng.random() < 0.5:
            table = torch.randperm(4)
            table[rng.randrange(4)] += rng.choice([0, -4, 4, 2**32])
            options["block_table"] = table.view(2, 2).T
        elif rng.random() < 0.5:
            options["cache_leftpad"] = ints(rng.choices([-1, 0, 0, 1, 1, 3], k=2))
        results = []
        for by_kernels in (False, True):
            monkeypatch.setattr(triton.backend, "serves", lambda device, answer=by_kernels: answer)
            caches = cache.clone(), cache.clone()
            try:
                results.append((flash_attn.flash_attn_with_kvcache(q, *caches, **options), *caches))
            except (asserting, ValueError):
                results.append(caches)
        torch.testing.assert_close(*results)
        refused += len(results[0]) == 2
    assert 30 < refused < 100


@pytest.mark.usefixtures("both_paths")
def test_kvcache_of_more_rows_than_a_kernel_takes_at_once():
    q, k, v = inputs(DEVICE, (35, 1), (35, 4))
    lengths = torch.randint(5, (35,), device=DEVICE)
    mask = (torch.arange(4, device=DEVICE) < lengths[:, None])[:, None, None]
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    agrees(out, lambda *qkv: oracle.attention(*qkv, mask=mask)[0], q, k, v)


def test_the_separate_forward_and_the_inverse_rotation_compile_whole():
    from anyattn.shims.flash_attn.flash_attn_interface import _flash_attn_forward
    from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary

    def attend(x, angles):
        x = apply_rotary(x, angles.cos(), angles.sin(), conjugate=True)
        return _flash_attn_forward(x, x, x, 0.0, 0.3, True, -1, -1, 0.0, None, False)[:2]

    given = torch.randn(2, 6, 2, 8), torch.randn(6, 4)
    torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="eager")(*given), attend(*given))
