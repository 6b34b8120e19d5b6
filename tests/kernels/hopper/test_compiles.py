"""After a class of call's first step, no length, batch size or layout of the batch axis needs another kernel."""

import pytest
import torch

pytest.importorskip("triton", minversion="3.6")

import anyattn as aa
from anyattn.backends.hopper import backend
from anyattn.core.describe import describe
from anyattn.core.dropout import draw_noise
from anyattn.kernels import launch
from anyattn.kernels.hopper import launchers
from anyattn.kernels.hopper.short import launchers as short

SHAPES = [(4, 200), (3, 512), (1, 2304), (9, 700), (300, 130), (2, 9000), (1, 384)]


@pytest.fixture
def compiled(monkeypatch, rehearsals):
    """On the meta device, kernels are only compiled. This lists them instead."""
    variants = []
    monkeypatch.setattr(launch, "_variants", {})
    monkeypatch.setattr(launch.Variant, "compile", lambda variant: variants.append(variant))
    for module in (launch, launchers, short):
        monkeypatch.setattr(module, "target", lambda device: launch.Target("cuda", "sm90", 132))
    return variants


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize(
    "size, kind",
    [
        *((size, kind) for size in (64, 128, 256) for kind in ("full", "causal", "packed")),
        *((size, kind) for size in (64, 128, 256) for kind in ("padded", "additive", "square bias", "dropout")),
        *((64, kind) for kind in ("window", "learned")),
    ],
)
def test_new_shapes_compile_nothing(compiled, size, kind, first):
    counts = []
    for batch, length in SHAPES[first:] + SHAPES[:first]:
        q, k = (empty(length, batch, heads, size).transpose(0, 1).requires_grad_() for heads in (8, 2))
        options = {
            "full": {},
            "causal": {"causal": True},
            "packed": {"causal": True, "packing": aa.Packing.from_lengths([length] * batch)},
            "padded": {"mask": empty(batch, 1, 1, length, dtype=torch.bool)},
            "additive": {"bias": empty(batch, 1, 1, length)},
            "square bias": {"bias": empty(batch, 1, length, length)},
            "window": {"window": (100, 0)},
            "dropout": {"mask": empty(batch, 1, 1, length, dtype=torch.bool), "dropout": 0.1},
            "learned": {"bias": empty(1, 8, length, length).requires_grad_()},
        }[kind]
        if kind == "packed":
            q, k = q.flatten(0, 1), k.flatten(0, 1)
        call = describe(q, k, k, **options)
        call = call._replace(noise=draw_noise(q, k)) if call.dropout else call
        attended = backend.forward(call)
        backend.backward(call, attended, attended.out, None)
        counts.append(len(compiled))
    assert counts[0] > 0 and [variant.name for variant in compiled[counts[0] :]] == []
