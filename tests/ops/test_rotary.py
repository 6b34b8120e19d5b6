"""The flash_attn shim's rotary functions, against multiplication by a complex number."""

import random

import pytest
import torch

from anyattn.shims.flash_attn.layers import rotary
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary
from tests.harness import DEVICE, HALF
from tests.paths import both_paths  # noqa: F401

on_both_paths = pytest.mark.usefixtures("both_paths")


def tables(positions, size, dtype=HALF):
    angles = torch.rand(positions, size // 2, device=DEVICE) * 6
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x, cos, sin, positions, interleaved):
    """In float64. `positions` broadcasts to x's token axes."""
    half, x = cos.shape[1], x.double()
    first = torch.arange(half) * (2 if interleaved else 1)
    second = first + (1 if interleaved else half)
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos.double(), sin.double())[positions, None]
    out = x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def check(function, definition, x):
    """Returns the tensor that `function` was given, and its result."""
    ours, exact = x.detach().clone().requires_grad_(), x.detach().double().requires_grad_()
    out, wanted, grad = function(ours), definition(exact), torch.randn_like(x)
    kept = grad.clone()
    torch.testing.assert_close(out, wanted.to(x.dtype))
    torch.testing.assert_close(
        torch.autograd.grad(out, ours, grad)[0], torch.autograd.grad(wanted, exact, kept)[0].to(x.dtype)
    )
    assert torch.equal(grad, kept)
    return ours, out


@on_both_paths
@pytest.mark.parametrize("seed", range(10))
def test_random_calls(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr("anyattn.ops.rotary._CACHED", 500 if seed % 4 < 2 else 2**18)
    (heads, size, turned), interleaved = draw.choice([(4, 64, 64), (3, 59, 12)]), draw.random() < 0.5
    packed, inplace, shifts = seed % 2, draw.random() < 0.5, draw.choice([0, 3, torch.tensor([2, 0, 5], device=DEVICE)])
    lengths = [7, 0, 11] if packed else [9] * 3
    starts = (torch.zeros(3, dtype=torch.long, device=DEVICE) + shifts).tolist()
    positions = torch.cat([torch.arange(start, start + n) for start, n in zip(starts, lengths)])
    positions = positions if packed else positions.view(3, 9)
    x = torch.randn(heads, *positions.shape, size, device=DEVICE).to(HALF).movedim(0, -2)
    cos, sin = tables(16, turned)
    cu_seqlens = torch.tensor([0, 7, 7, 18], device=DEVICE) if packed else None
    given, out = check(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, shifts, cu_seqlens, 1),
        lambda x: rotated(x, cos, sin, positions, interleaved),
        x,
    )
    assert torch.equal(given, out if inplace else x)


@on_both_paths
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
def test_stacked_forms_turn_in_place_and_leave_v(form):
    (cos, sin), of_k, at = tables(16, 64), tables(16, 64), torch.arange(2, 7)
    shape, axis_parts, function = {
        "qkv": ((3, 4), [1, 1, 1], lambda x: rotary.apply_rotary_emb_qkv_(x, cos, sin, *of_k, seqlen_offsets=2)),
        "grouped": ((16,), [8, 4, 4], lambda x: rotary.apply_rotary_emb_qkv_(x, cos, sin, *of_k, False, 2, 8)),
        "kv": ((2, 4), [0, 1, 1], lambda x: rotary.apply_rotary_emb_kv_(x, *of_k, seqlen_offsets=2)),
    }[form]

    def definition(x):
        q, k, v = (part.flatten(2, -2) for part in x.split(axis_parts, 2))
        return torch.cat([rotated(q, cos, sin, at, False), rotated(k, *of_k, at, False), v], 2).view_as(x)

    given, out = check(function, definition, torch.randn(2, 5, *shape, 64, device=DEVICE).to(HALF))
    assert torch.equal(given, out)


@on_both_paths
def test_in_place_on_results_of_other_operations():
    (cos, sin), at, x = tables(5, 64), torch.arange(5), torch.randn(2, 5, 4, 64, device=DEVICE).to(HALF)

    def ignoring_the_result(x):
        doubled = 2 * x
        rotary.apply_rotary_emb(doubled, cos, sin, inplace=True)
        return doubled

    def on_unbound_views(x):
        return torch.cat([rotary.apply_rotary_emb(one, cos, sin, inplace=True) for one in (2 * x)[:, None].unbind()])

    for function in (ignoring_the_result, on_unbound_views):
        check(function, lambda x: rotated(2 * x, cos, sin, at, False), x)


def test_offsets_may_advance_before_the_backward():
    (cos, sin), shifts = tables(9, 8, torch.float32), torch.tensor([1, 2], device=DEVICE)

    def function(x):
        out = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=shifts)
        shifts.add_(3)
        return out

    at = torch.tensor([[1], [2]])
    check(function, lambda x: rotated(x, cos, sin, at, False), torch.randn(2, 1, 2, 8, device=DEVICE))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_torch_form_and_the_conjugate(interleaved):
    (cos, sin), x = tables(5, 4, torch.float64), torch.randn(2, 5, 3, 7, dtype=torch.float64, device=DEVICE)
    out = rotary.apply_rotary_emb_torch(x, cos, sin, interleaved)
    torch.testing.assert_close(out, rotated(x, cos, sin, torch.arange(5), interleaved))
    torch.testing.assert_close(
        apply_rotary(x, cos, sin, interleaved=interleaved, conjugate=True),
        rotated(x, cos, -sin, torch.arange(5), interleaved),
    )


def test_higher_derivatives_and_forward_mode():
    (cos, sin), x = tables(3, 4, torch.float64), torch.randn(1, 3, 1, 5, dtype=torch.float64, device=DEVICE)

    def function(x):
        return rotary.apply_rotary_emb(x, cos, sin).sin()

    assert torch.autograd.gradcheck(function, x.requires_grad_(), check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.parametrize("inplace", [False, True])
def test_compiled(inplace):
    (cos, sin), shifts = tables(9, 8, torch.float32), torch.tensor([1, 2], device=DEVICE)
    torch._dynamo.reset()
    compiled = torch.compile(rotary.apply_rotary_emb, fullgraph=True, backend="aot_eager")
    x, at = torch.randn(2, 3, 2, 8, device=DEVICE), shifts[:, None] + torch.arange(3, device=DEVICE)
    given, out = check(
        lambda x: compiled(x, cos, sin, False, inplace, shifts), lambda x: rotated(x, cos, sin, at, False), x
    )
    assert torch.equal(given, out if inplace else x)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seqlen_offsets": 3}, "a row for each"),
        ({"seqlen_offsets": torch.tensor([0, 3])}, "a row for each"),
        ({"seqlen_offsets": torch.tensor([0, -1])}, "a row for each"),
        ({"seqlen_offsets": torch.tensor([0])}, r"\[2\]"),
        ({"x": torch.ones(7, 1, 8), "cu_seqlens": [0, 7]}, "a row for each"),
        ({"x": torch.ones(3, 1, 8), "cu_seqlens": [0, 4]}, "cu_seqlens"),
        ({"x": torch.ones(3, 1, 8)}, "cu_seqlens"),
        ({"x": torch.ones(2, 4, 1, 6)}, "head size 6"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        rotary.apply_rotary_emb(
            **{"x": torch.ones(2, 4, 1, 8), "cos": torch.ones(6, 4), "sin": torch.ones(6, 4), **options}
        )
