"""The natten backend against a stand-in with the signature, checks and limits of NATTEN 0.21.7."""

import sys
import types

import pytest
import torch

import anyattn as aa
from anyattn.backends import base, natten
from anyattn.core.describe import describe
from anyattn.core.neighborhood import describe_neighborhood
from anyattn.dispatch import cache
from anyattn.platforms.selection import platform_for
from tests import harness
from tests.ops.test_neighborhood import CASES, check, definition


def stand_in(axes):
    def attend(query, key, value, kernel_size, stride=1, dilation=1, is_causal=False, scale=None, return_lse=False):
        assert query.dim() == axes + 3 and query.numel() and return_lse
        for length, *rule, causal in zip(query.shape[1:-2], kernel_size, stride, dilation, is_causal, strict=True):
            window, step, gap = rule
            assert all(type(number) is int for number in rule) and type(causal) is bool
            assert window >= 2 and 1 <= step <= window and window * gap <= length
        options = {"stride": stride, "dilation": dilation, "causal": is_causal, "scale": scale or None}
        out, lse = definition(query.float(), key.float(), value.float(), kernel_size, **options)
        return out.to(query.dtype), lse.detach()

    return attend


@pytest.fixture
def module(monkeypatch):
    module = types.ModuleType("natten")
    vars(module).update({f"na{axes}d": stand_in(axes) for axes in (1, 2, 3)}, HAS_LIBNATTEN=True, __version__="0.21.7")
    monkeypatch.setitem(sys.modules, "natten", module)
    cache.clear()
    monkeypatch.setattr(platform_for(torch.device("cpu")), "backends", (natten.backend,))
    monkeypatch.setattr(natten.backend, "device_type", "cpu")
    base.import_failure.cache_clear()
    yield module
    base.import_failure.cache_clear()


NARROW = {
    "a window of one": ((2, 3, 4, 5), (2, 1, 3), {}),
    "each token alone": ((2, 3, 4), 1, {}),
    "a stride past a whole axis": ((1, 4, 5), (None, 3), {"stride": (9, 1), "causal": True}),
}


@pytest.mark.parametrize("case", [*CASES, *NARROW])
def test_results_and_gradients(module, case):
    shape, window, options = {**CASES, **NARROW}[case]
    tensors = harness.inputs("cpu", shape, size=8, dtype=torch.float32)
    check("natten", tensors, window, **{**options, "lse_grad": False})
    with torch.no_grad():
        options = {name: value for name, value in options.items() if name != "lse_grad"}
        lse = aa.neighborhood_attention(*tensors, window, return_lse=True, backend="natten", **options)[1]
        torch.testing.assert_close(lse, definition(*tensors, window, **options)[1])


def test_gradients_in_a_compiled_graph(module):
    def attend(q, k, v):
        return aa.neighborhood_attention(q, k, v, 3, backend="natten"), None

    tensors = harness.inputs("cpu", (1, 5, 6), size=8, dtype=torch.float32)
    harness.compare(torch.compile(attend, fullgraph=True, backend="aot_eager"), lambda *x: definition(*x, 3), tensors)


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (12, {}, "multiples of 8"),
        (8, {"scale": 0}, "scale must be positive"),
        (8, {"deterministic": True}, "not deterministic"),
        (8, {"return_lse": True}, "lse_grad"),
    ],
)
def test_refusals(module, size, options, reason):
    tensors = [x.requires_grad_() for x in harness.inputs("cpu", (1, 5, 6), size=size)]
    with pytest.raises(aa.BackendError, match=reason):
        aa.neighborhood_attention(*tensors, 3, backend="natten", **options)


def test_an_old_or_kernel_less_install_says_so(module):
    call = describe(*harness.inputs("cpu", (1, 9)))
    traits = call._replace(neighborhood=describe_neighborhood(((9,),), 3, 1, 1, False)).traits()
    assert natten.backend.refusal(traits) is None
    assert "needs a CUDA tensor" in natten.Natten().refusal(traits)
    module.HAS_LIBNATTEN = False
    assert "libnatten" in natten.backend.refusal(traits)
    module.na2d = lambda query, key, value, kernel_size: None
    assert "cannot return the LSE" in natten.backend.refusal(traits)
