"""A platform's own `pad`, `unpad` and `sdpa` are what every interface to them calls."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import anyattn as aa
from anyattn.platforms import cpu, selection
from anyattn.shims.flash_attn import bert_padding

X, MASK = torch.randn(2, 4, 8), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])


@pytest.fixture
def calls(monkeypatch):
    seen = []

    class Own(cpu.Cpu):
        def pad(self, x, packing):
            seen.append(("pad", packing.cu_seqlens.tolist()))
            return super().pad(x, packing)

        def unpad(self, x, packing):
            seen.append(("unpad", packing.cu_seqlens.tolist()))
            return super().unpad(x, packing)

        def sdpa(self, *arguments, **options):
            seen.append("sdpa")
            return F.scaled_dot_product_attention(*arguments, **options)

    monkeypatch.setattr(selection, "_by_device", {X.device: Own()})
    return seen


@pytest.mark.parametrize("module", [aa, bert_padding])
def test_padding(calls, module):
    packing, (tokens, indices, *_) = aa.Packing.from_mask(MASK), module.unpad_input(X, MASK)
    padded = module.pad_input(tokens, indices, 2, 4), module.pad_input(tokens, indices.clone(), 2, 4)
    for x in (*padded, aa.pad(aa.unpad(X, packing), packing)):
        assert torch.equal(x, X * MASK[..., None])
    assert calls == [(name, [0, 2, 5]) for name in ("unpad", "pad", "pad", "unpad", "pad")]


def test_sdpa_and_the_patch(calls):
    expected = F.scaled_dot_product_attention(X, X, X)
    assert torch.equal(aa.sdpa(X, X, X), expected) and calls == ["sdpa"]
    with aa.patch_sdpa():
        assert torch.equal(F.scaled_dot_product_attention(X, X, X), expected) and calls == ["sdpa"] * 2


@pytest.mark.parametrize("platform", selection.BUILT_IN, ids=lambda platform: platform.name)
def test_each_package_exports_its_platforms_operations(platform):
    package = importlib.import_module(f"anyattn.platforms.{platform.name}")
    assert (package.pad, package.unpad, package.sdpa) == (platform.pad, platform.unpad, platform.sdpa)


def test_a_platforms_sdpa_compiles_whole():
    compiled = torch.compile(cpu.platform.sdpa, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(X, X, X, is_causal=True), F.scaled_dot_product_attention(X, X, X, is_causal=True)
    )
