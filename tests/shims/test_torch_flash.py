"""torch's `varlen_attn`, its registry of flash implementations, and FlashAttention-3's interface."""

import importlib.util
import inspect

import pytest
import torch
import torch.nn.attention as registry
import torch.nn.functional as F

import anyattn as aa
from anyattn.shims import flash_attn_interface as fa3
from anyattn.shims import varlen
from tests import oracle
from tests.harness import DEVICE, compare, inputs

LENGTHS, KEY_LENGTHS = [5, 0, 19, 8], [7, 3, 19, 12]
DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
needs_varlen = pytest.mark.skipif(not importlib.util.find_spec("torch.nn.attention.varlen"), reason="needs torch 2.10")
WINDOWS = {(-1, -1): {}, (-1, 0): {"causal": True}, (3, 0): {"window": (3, 0)}, (2, 4): {"window": (2, 4)}}


def offsets(lengths):
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def packed(kv_heads=4):
    return inputs(DEVICE, (sum(LENGTHS),), (sum(KEY_LENGTHS),), kv_heads=kv_heads, dtype=DTYPE)


def definition(**options):
    return lambda q, k, v: oracle.attention(q, k, v, lengths=LENGTHS, kv_lengths=KEY_LENGTHS, **options)


def through(module, **options):
    def attend(q, k, v):
        sequences = offsets(LENGTHS), offsets(KEY_LENGTHS), 19, 19
        out, lse = module.varlen_attn(q, k, v, *sequences, return_aux=module.AuxRequest(lse=True), **options)
        return out, lse.detach().T

    return attend


@pytest.fixture
def activated():
    registry.activate_flash_attention_impl("anyattn")
    yield importlib.import_module("torch.nn.attention.varlen")
    registry.restore_flash_attention_impl()


@pytest.mark.parametrize("window", WINDOWS)
def test_varlen_attn(window):
    ours = through(varlen, window_size=window, scale=0.2, enable_gqa=True)
    compare(ours, definition(scale=0.2, **WINDOWS[window]), packed(kv_heads=2))


@pytest.mark.parametrize("paged", [False, True])
def test_only_the_keys_in_use_count(paged):
    (q, k, v), used, cu_seq_k = packed(), [6, 1, 19, 9], offsets(KEY_LENGTHS)
    kept = (torch.cat([part[:count] for part, count in zip(x.split(KEY_LENGTHS), used)]) for x in (k, v))
    wanted = oracle.attention(q.double(), *(x.double() for x in kept), lengths=LENGTHS, kv_lengths=used, causal=True)[0]
    options = {"seqused_k": torch.tensor(used, dtype=torch.int32, device=DEVICE), "window_size": (-1, 0)}
    if paged:  # two pages of 16 a row, stored in reverse
        rows = (
            torch.stack([F.pad(one, (0, 0, 0, 0, 0, 32 - len(one))) for one in x.split(KEY_LENGTHS)]) for x in (k, v)
        )
        k, v = (x.view(8, 16, 4, 64).flip(0) for x in rows)
        cu_seq_k, options["block_table"] = None, torch.arange(7, -1, -1, device=DEVICE).view(4, 2).int()
    with torch.no_grad():
        out = varlen.varlen_attn(q, k, v, offsets(LENGTHS), cu_seq_k, 19, 19, **options)
    torch.testing.assert_close(out.double(), wanted, atol=40 * torch.finfo(DTYPE).eps, rtol=0)


@needs_varlen
def test_the_patch_takes_all_of_torchs_arguments_and_is_undone(monkeypatch):
    theirs = importlib.import_module("torch.nn.attention.varlen")
    original, ours = theirs.varlen_attn, inspect.signature(varlen.varlen_attn).parameters
    assert all(ours[name].default == one.default for name, one in inspect.signature(original).parameters.items())
    with varlen.patch():
        assert theirs.varlen_attn is varlen.varlen_attn
    assert theirs.varlen_attn is original
    monkeypatch.setattr(theirs, "varlen_attn", newer := lambda query, unheard_of: None)
    with varlen.patch():
        assert theirs.varlen_attn is newer


@needs_varlen
@pytest.mark.parametrize("window", WINDOWS)
def test_torchs_own_varlen_attn_runs_on_the_registrys_entry(activated, window):
    assert registry.current_flash_attention_impl() == "anyattn"
    compare(through(activated, window_size=window, scale=0.2), definition(scale=0.2, **WINDOWS[window]), packed())


@needs_varlen
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU has torch's own kernel")
def test_restoring_takes_the_kernels_back():
    registry.activate_flash_attention_impl("anyattn")
    registry.restore_flash_attention_impl()
    with pytest.raises(NotImplementedError, match="_flash_attention_forward"):
        through(importlib.import_module("torch.nn.attention.varlen"))(*packed())


@needs_varlen
def test_the_operators_keep_their_inputs_strides(activated):
    def attend(q, k, v):
        out = torch.ops.aten._flash_attention_forward(q, k, v, None, None, 9, 9, 0.0, True, False)[0]
        assert out.stride() == q.stride()
        return out, None

    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(DEVICE, (2, 9), dtype=DTYPE)]
    compare(attend, lambda *qkv: (oracle.attention(*qkv, causal=True)[0], None), tensors)


@needs_varlen
def test_a_kernel_that_was_there_keeps_dropout_and_our_backends_calls(monkeypatch):
    """On the CPU, a kernel that only counts stands in for CUDA's."""
    from anyattn.shims import _flash_operators

    calls, operator, x = [], torch.ops.aten._flash_attention_forward, torch.zeros(1, 2, 1, 8)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", lambda *given: (calls.append(given[7]), *[x.clone()] * 5)[1:], "CPU")
    monkeypatch.setattr(
        _flash_operators._passes, "forward", lambda *_: operator(x, x, x, None, None, 2, 2, 0, 0, 0)[:4]
    )
    override = _flash_operators.Override()
    try:
        for dropout in (0.5, 0.0):
            operator(x, x, x, None, None, 2, 2, dropout, False, False)
    finally:
        override.remove()
        del library
    assert calls == [0.5, 0.0]


@pytest.mark.gpu
@needs_varlen
@pytest.mark.parametrize("backends", ["triton", "torch_flash"])
def test_torchs_flash_sdpa_runs_on_the_registrys_entry(activated, backends, monkeypatch):
    from anyattn.shims._flash_operators import _passes

    served, forward = [], _passes.forward
    monkeypatch.setattr(_passes, "forward", lambda *given: served.append(1) or forward(*given))

    def attend(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=True).transpose(1, 2), None

    tensors = inputs(DEVICE, (2, 200), kv_heads=4)
    with aa.use_backends(backends), registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        compare(attend, lambda *qkv: (oracle.attention(*qkv, causal=True)[0], None), tensors)
    assert served


@pytest.mark.parametrize("form", ["separate", "stacked", "joined"])
def test_fa3_dense(form):
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (4, -1), "softcap": 3.0, "return_attn_probs": True}

    def attend(q, k, v):
        if form == "separate":
            out, lse = fa3.flash_attn_func(q, k, v, **options)
        else:
            qkv = torch.stack([q, k, v], 2) if form == "stacked" else torch.cat([q, k, v], 2)
            out, lse = fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **options)
        return out, lse.mT

    tensors = inputs(DEVICE, (2, 11), kv_heads=4 if form == "stacked" else 2, dtype=DTYPE)
    compare(attend, lambda *qkv: oracle.attention(*qkv, scale=0.2, causal=True, window=(4, 0), softcap=3.0), tensors)


def test_fa3_packed_takes_its_arguments_in_its_own_order():
    def attend(q, k, v):
        sequences = offsets(LENGTHS), offsets(KEY_LENGTHS), 19, 19
        out, lse = fa3.flash_attn_varlen_func(q, k, v, *sequences, None, None, 0.2, True, return_attn_probs=True)
        return out, lse.T

    compare(attend, definition(scale=0.2, causal=True), packed(kv_heads=2))


def test_fa3_decodes_from_pages_and_a_blind_query_has_an_lse_of_minus_infinity():
    q, k, v = (x.detach() for x in inputs(DEVICE, (2, 1), (2, 16), dtype=DTYPE))
    filled, table = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([9, 0], [[1], [0]]))
    out, lse = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=filled, page_table=table, return_softmax_lse=True)
    wanted = oracle.attention(q[:1].double(), k[1:, :9].double(), v[1:, :9].double())
    for got, exact in zip((out[:1], lse[:1].mT), wanted):
        torch.testing.assert_close(got.double(), exact, atol=40 * torch.finfo(DTYPE).eps, rtol=0)
    assert lse[1].isneginf().all()


@pytest.mark.parametrize("name", ["qv", "k_descale", "attention_chunk", "seqused_q"])
def test_fa3_refuses_what_it_lacks_by_name(name):
    with pytest.raises(ValueError, match=f"does not take {name}$"):
        fa3.flash_attn_varlen_func(*packed(), offsets(LENGTHS), offsets(KEY_LENGTHS), 19, 19, **{name: 4})
