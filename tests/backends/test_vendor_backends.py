"""What is particular to the Ascend and flash-attn backends: their limits, their refusals and how they are found."""

import math
import random
import sys

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.backends.common import flash_family
from anyattn.backends.npu import cutting
from anyattn.core.describe import describe
from tests import oracle
from tests.harness import check, inputs
from tests.stand_ins import ascend, flash
from tests.stand_ins.vendors import install_module, needs_no_gpu, serving

pytestmark = needs_no_gpu
CPU = torch.device("cpu")
VENDORS = ["npu", "flash2", "flash3", "flash4"]


def refusal(name, q_shape=(1, 8), k_shape=None, size=64, heads=4, **options):
    tensors = [x.requires_grad_() for x in inputs(CPU, q_shape, k_shape, size=size, heads=heads)]
    return aa.explain(*tensors, backend=name, **options).refusals.get(name)


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("packed", [False, True])
def test_the_calls_of_a_trainer_are_served_and_not_skipped(name, packed):
    layout = {"q_shape": (8,), "packing": aa.Packing.from_lengths([3, 5])} if packed else {}
    with serving(name):
        for options in ({}, {"window": (3, 0), "sinks": torch.zeros(4)}, {"return_lse": True, "size": 59}):
            assert refusal(name, causal=True, **layout, **options) is None


@pytest.mark.parametrize("name", VENDORS)
def test_random_calls_are_right_or_refused(name):
    draw, served = random.Random(0), 0
    with serving(name):
        for _ in range(80):
            count, side = draw.randint(1, 4), lambda: draw.choice([None, None, 0, 1, 4, 30])
            lengths, kv_lengths = ([draw.choice([0, 1, 1, 2, 7, 12]) for _ in range(count)] for _ in range(2))
            options = {"causal": draw.choice([False, True, True, "top_left"]), "window": (side(), side())}
            options |= {"sinks": torch.randn(4)} if draw.random() < 0.2 else {}
            if draw.random() < 0.3:
                shapes, sequences, packings = ((2, lengths[0] + 1), (2, kv_lengths[0] + 1)), {}, {}
            else:
                sequences = {"lengths": lengths} | ({"kv_lengths": kv_lengths} if draw.random() < 0.7 else {})
                shapes = [(sum(x) + draw.choice([0, 3]),) for x in (lengths, sequences.get("kv_lengths", lengths))]
                packings = dict(zip(("packing", "kv_packing"), map(aa.Packing.from_lengths, sequences.values())))
            if refusal(name, *shapes, **options, **packings) is None:
                served += 1
                sizes = {"size": draw.choice([5, 16]), "value_size": draw.choice([None, 24])}
                tensors = inputs(CPU, *shapes, **sizes, dtype=torch.float32 if name == "npu" else torch.float16)
                check(name, *tensors, lse_grad=draw.random() < 0.3, **sequences, **options)
    assert served >= 40


@pytest.mark.parametrize("kv_lengths", [None, [4, 0, 9, 2]])
def test_flash_under_graph_capture_reads_no_length_on_the_host(kv_lengths):
    with serving("flash2") as patch:
        patch.setattr(flash_family, "_is_captured", lambda call: True)
        check("flash2", *inputs(CPU, (20,)), lengths=[5, 3, 0, 7], kv_lengths=kv_lengths, causal=True)
        assert {(call.max_seqlen_q, call.max_seqlen_k) for call in flash.calls} == {(20, 20)}


@pytest.mark.parametrize("name", ["flash3", "flash4"])
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "grad"])
def test_an_overflow_stays_in_its_sequence_and_is_not_hidden(name, where):
    q, k, v = inputs(CPU, (12,))
    tensors = [q, k, v, torch.randn_like(q)]
    tensors[where][5] = math.inf
    leaves = [x.requires_grad_() for x in tensors[:3]]
    with serving(name):
        out = aa.attention(*leaves, packing=aa.Packing.from_lengths([4, 3, 5]), backend=name)
        gradients = torch.autograd.grad(out, leaves, tensors[3])
    assert all(x[:4].isfinite().all() and x[7:].isfinite().all() for x in (out, *gradients))
    assert not any(x[4:7].isfinite().all() for x in gradients) and out.isfinite().all() == (where == 3)


def test_npu_splits_at_its_limit_on_sequences():
    with serving("npu"):
        q, k, v = inputs(CPU, (2 * 1030,), heads=2, kv_heads=1, size=8, dtype=torch.float32)
        out = aa.attention(q, k, v, packing=aa.Packing.from_lengths([2, 0] * 1030), causal=True, backend="npu")
        assert [len(call.actual_seq_qlen) for call in ascend.calls] == [1024, 6]
    rows = (x.unflatten(0, (1030, 2)) for x in (q, k, v))
    torch.testing.assert_close(out, aa.attention(*rows, causal=True, backend="reference").flatten(0, 1))


@pytest.mark.parametrize("options", [{"window": (0, 0)}, {"window": (0, None), "causal": True}], ids=str)
def test_npu_leaves_a_packed_diagonal_to_the_next_backend(options):
    with serving("npu"):
        check(None, *inputs(CPU, (9,)), lengths=[4, 5], **options)
        check("npu", *inputs(CPU, (1, 9)), **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_npu_asks_cann_for_its_deterministic_backward(deterministic):
    with serving("npu"):
        check("npu", *inputs(CPU, (9,)), lengths=[4, 5], causal=True, deterministic=deterministic)
        backwards = [call.deterministic for call in ascend.calls if hasattr(call, "dy")]
    assert backwards == ([True, True] if deterministic else [False])
    assert not torch.are_deterministic_algorithms_enabled()


def test_npu_spreads_a_key_mask_a_strip_at_a_time():
    with serving("npu") as patch:
        patch.setattr(cutting, "MAX_MASK_ELEMENTS", 2 * 16 * 50)
        mask = torch.rand(2, 1, 1, 50) < 0.7
        check("npu", *inputs(CPU, (2, 60), (2, 50)), mask=mask, causal=True, window=(20, 0))
        assert {call.atten_mask.shape[2] for call in ascend.calls} == {16, 12}


@pytest.mark.parametrize("name", VENDORS)
def test_a_backward_needs_only_the_output_and_the_lse(name):
    """As in a compiled graph, or in ring attention, where they cover keys that this call does not have."""
    q, k, v = (x.requires_grad_() for x in inputs(CPU, (2, 20), (2, 30)))
    out, lse = oracle.attention(q.double(), k.double(), v.double())
    grad = torch.randn_like(q)
    dk = torch.autograd.grad(out, k, grad.double())[0]
    with serving(name), torch.no_grad():
        attended = flash_family.Attended(out.half(), lse.float())
        found = registry.backends()[name].backward(describe(q, k[:, :10], v[:, :10]), attended, grad, None)
    torch.testing.assert_close(found.k, dk[:, :10], atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    "name, options, reason",
    [
        ("npu", {"softcap": 5.0}, "does not support softcap"),
        ("npu", {"bias": torch.zeros(8, 8)}, "does not support bias"),
        ("npu", {"size": 520}, "head size 520 is above 512"),
        ("npu", {"heads": 258}, "258 heads are above 256"),
        ("flash2", {"alibi_slopes": torch.ones(4)}, "does not support alibi_slopes"),
        ("flash2", {"softcap": 5.0, "dropout": 0.1}, "softcap with dropout"),
        ("flash2", {"k_shape": (1, 3), "window": (1, None)}, "right side"),
        ("flash3", {"k_shape": (1, 9), "causal": "top_left"}, "bottom-right only"),
        ("flash3", {"size": 256, "deterministic": True}, "above 192"),
        ("flash4", {"size": 256, "return_lse": True}, "264, as padded, is above 256"),
        ("flash4", {"scale": -1.0}, "positive scale"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_what_a_vendor_cannot_do_goes_to_the_next_backend(name, options, reason):
    with serving(name):
        assert reason in refusal(name, **options)
        q, k, v = inputs(CPU, (1, 8))
        assert aa.explain(q, k, v).backend == name and aa.explain(q, k, v, bias=torch.zeros(8)).backend == "reference"


@pytest.mark.parametrize("name, capability", [("flash2", (7, 5)), ("flash3", (10, 0)), ("flash4", (8, 0))])
def test_other_generations_of_gpu_are_refused(name, capability):
    with serving(name, capability):
        assert f"got {capability[0]}" in refusal(name)


@pytest.mark.parametrize("triton_build", [False, True])
def test_rocm_builds_refuse_what_they_would_ignore(triton_build):
    with serving("flash2", capability=(0, 0)) as patch:
        patch.setattr(torch.version, "hip", "6.4")
        interface = {**flash.flash2(ignores_softcap=True), "USE_TRITON_ROCM": triton_build}
        install_module(patch, "flash_attn.flash_attn_interface", **interface)
        assert "softcap" in refusal("flash2", softcap=1.0)
        assert (refusal("flash2", window=(3, 0)) is not None) == triton_build
        q, k, v = inputs(CPU, (1, 20))
        exact = oracle.attention(q.float(), k.float(), v.float(), softcap=1.0)[0]
        torch.testing.assert_close(aa.attention(q, k, v, softcap=1.0).float(), exact, atol=2e-3, rtol=0)
        assert aa.explain(q, k, v, causal=True).backend == "flash2"
        check("flash2", q, k, v, causal=True)


def test_flash2s_infinite_lse_becomes_ours():
    with serving("flash2"):
        _, lse = aa.attention(*inputs(CPU, (1, 5), (1, 2)), causal=True, return_lse=True, backend="flash2")
    assert (lse[0, :3] == -math.inf).all() and lse[0, 3:].isfinite().all()


def test_what_only_looks_like_flash_attn_is_not_taken_for_it():
    flash2, flash4 = (registry.backends()[name] for name in ("flash2", "flash4"))
    with serving("flash2") as patch:
        install_module(patch, "flash_attn", __version__="2.8.3", __anyattn__=True)
        assert "anyattn's own stand-in" in flash2.unavailable()
        install_module(patch, "flash_attn.cute.interface", **flash.flash4())
        assert flash4.unavailable() is None  # the stand-in does not hide it

        install_module(patch, "flash_attn", __version__="2.8.3")
        install_module(patch, "flash_attn.flash_attn_interface", flash_attn_func=print)
        assert "2.7 or later" in flash2.unavailable()
        patch.delitem(sys.modules, "flash_attn.flash_attn_interface")  # flash-attn 4 alone
        install_module(patch, "flash_attn.cute.interface", _flash_attn_bwd=lambda q, k, v, out, dout, lse: None)
        assert "cannot import flash_attn.flash_attn_interface" in flash2.unavailable()
        assert "early copy" in flash4.unavailable()
