"""`sage` against a stand-in, and `flex` uncompiled on the CPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

import anyattn as aa
from anyattn.backends import flex
from anyattn.backends.base import import_failure
from tests import oracle
from tests.harness import check, inputs
from tests.stand_ins.torch_gpu import lending
from tests.stand_ins.vendors import install_module

CPU = torch.device("cpu")


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **swallowed):
    assert not swallowed and q.shape[-1] == v.shape[-1] <= 128 and (not is_causal or q.shape[1] == k.shape[1])
    assert tensor_layout == "NHD" and return_lse
    out, lse = oracle.attention(q.float(), k.float(), v.float(), causal=is_causal, scale=sm_scale)
    return out.to(q.dtype), lse.mT


@pytest.fixture
def sage():
    with lending("sage") as patch:
        patch.setattr("anyattn.backends.sage.triton_failure", lambda: None)
        yield install_module(patch, "sageattention", sageattn=sageattn)
    import_failure.cache_clear()


def test_sage_runs_only_by_name(sage):
    tensors = inputs(CPU, (2, 50), size=40)
    assert "lossy" in aa.explain(*tensors).refusals["sage"]
    options = {"causal": True, "scale": 0.3, "sinks": torch.randn(4), "return_lse": True}
    results = [aa.attention(*tensors, backend=name, **options) for name in ("sage", "reference")]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


def test_the_router_leaves_to_torch_what_sage_would_drop(sage):
    q, k, v = (x.transpose(1, 2) for x in inputs(CPU, (2, 50), heads=2))
    left = [
        ((q, k, v), {"attn_mask": torch.rand(50, 50) < 0.5}),
        ((q, k, v), {"dropout_p": 0.1}),
        ((q[:, :, :9], k, v), {"is_causal": True}),
        ((q.clone().requires_grad_(), k, v), {}),
        ((q.float(), k.float(), v.float()), {}),
    ]
    with aa.patch_sdpa("sage") as router:
        for arguments, options in [((q, k, v), {}), *left]:
            F.scaled_dot_product_attention(*arguments, **options)
    assert router.routes == {"sage": 1, "original": len(left)}


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (8, 9), (10, 0), (10, 3), (12, 0)], ids=str)
def test_sage_is_refused_where_the_package_would_raise(sage, capability):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        served = aa.explain(*inputs(CPU, (1, 8)), backend="sage").backend == "sage"
    assert served == (capability in [(8, 9), (12, 0)])


def test_sage_1_is_refused(sage):
    sage.sageattn = lambda q, k, v, **options: None
    assert "2 or later" in aa.explain(*inputs(CPU, (1, 8)), backend="sage").refusals["sage"]


FLEX = {
    "window": lambda device: {"causal": True, "window": (270, 0), "softcap": 2.0, "sinks": torch.randn(4).to(device)},
    "alibi": lambda device: {"alibi_slopes": torch.rand(2, 4).to(device) / 8, "lse_grad": True},
}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("options", FLEX)
def test_flex_uncompiled(options):
    with lending("flex") as patch:
        patch.setattr(flex, "triton_failure", lambda: None)
        patch.setattr(flex, "_compiled", lambda: flex_attention.flex_attention)
        patch.setattr(flex.backend, "device_type", "cpu")
        patch.setattr(flex_attention, "_validate_device", lambda *_: None)
        tensors = inputs(CPU, (2, 150), (2, 130), size=8, dtype=torch.float32)
        assert aa.explain(*tensors).backend == "reference"
        assert aa.explain(*tensors, backend="flex").backend == "flex"
        check("flex", *tensors, **FLEX[options](CPU))


@pytest.mark.parametrize("queries, forced", [(64, False), (90, True)])
def test_flex_avoids_torchs_decoding_kernel_for_more_rows_than_a_block(monkeypatch, queries, forced):
    attention = mock.Mock(side_effect=lambda q, *_, **options: (q, q[..., 0]))
    monkeypatch.setattr(flex, "_compiled", lambda: attention)
    flex.backend.attend(aa.core.describe.describe(*inputs(CPU, (1, queries), heads=4, kv_heads=2), causal=True))
    assert attention.call_args.kwargs["kernel_options"] == ({"FORCE_USE_FLEX_ATTENTION": True} if forced else None)


@pytest.mark.parametrize("window", [(270, 0), (None, 0), (5, None), (130, 300)], ids=str)
@pytest.mark.parametrize("lengths", [(700, 700), (300, 650), (650, 300)], ids=str)
def test_flex_lists_the_blocks_that_torch_would(lengths, window):
    call = aa.core.describe.describe(*inputs(CPU, (1, lengths[0]), (1, lengths[1]), size=1), window=window)
    ours = flex._band(call, torch.arange(lengths[0]) + lengths[1] - lengths[0])
    theirs = flex_attention.create_block_mask(ours.mask_mod, 1, 1, *lengths, device="cpu")
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert torch.equal(ours.full_kv_num_blocks[..., :-1], theirs.full_kv_num_blocks[..., :-1])
