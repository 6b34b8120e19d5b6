"""`flash_attn.layers.rotary.RotaryEmbedding`, against complex numbers in float64."""

import pytest
import torch

from anyattn.shims.flash_attn.layers.rotary import RotaryEmbedding


def turned(x, positions, interleaved, decay=0.0):
    """The first 8 features of x: `[B, S, H, D]`. `decay` is the power of XPos's factor at each position."""
    pairs = x[..., :8].double().unflatten(-1, (4, 2) if interleaved else (2, 4))
    steps = torch.arange(4, dtype=torch.float64) / 4
    size = ((steps + 0.4) / 1.4) ** (torch.zeros_like(positions) + decay)[..., None, None]
    factor = torch.polar(size, positions[..., None, None] / 500**steps)
    result = torch.view_as_real(torch.complex(*pairs.unbind(-1 if interleaved else -2)) * factor)
    return torch.cat([(result if interleaved else result.mT).flatten(-2).to(x.dtype), x[..., 8:]], -1)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offset", [3, torch.tensor([0, 3])])
def test_queries_and_keys_turn(offset, interleaved, scale_base, separate):
    layer, qkv = RotaryEmbedding(8, 500, interleaved, scale_base), torch.randn(2, 5, 3, 2, 12)
    layer(torch.zeros(1, 2, 3, 1, 8))  # the tables must grow after this
    options = {"seqlen_offset": offset, "max_seqlen": None if isinstance(offset, int) else 8}
    if separate:
        q, kv = layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), **options)
        got = torch.cat([q[:, :, None], kv], 2)
    else:
        got = layer(qkv.clone(), **options)
    positions = torch.arange(5.0).double() + torch.as_tensor(offset).view(-1, 1)
    decay = (positions - 4) / scale_base if scale_base else 0.0
    q, k, v = qkv.unbind(2)
    wanted = turned(q, positions, interleaved, decay), turned(k, positions, interleaved, -decay), v
    torch.testing.assert_close(got, torch.stack(wanted, 2))
    assert not layer.state_dict()


def test_far_positions_stay_right_in_a_model_that_was_cast():
    layer, qkv = RotaryEmbedding(8, 500).bfloat16(), torch.randn(1, 1, 3, 1, 8)
    wanted = turned(qkv[:, :, 0], torch.tensor([[3000.0]]).double(), False)
    torch.testing.assert_close(layer(qkv, seqlen_offset=3000)[:, :, 0], wanted, atol=1e-3, rtol=0)


def test_tables_made_in_inference_mode_are_not_trained_with():
    layer, x = RotaryEmbedding(8), torch.randn(1, 4, 3, 1, 8, requires_grad=True)
    with torch.inference_mode():
        layer(torch.zeros(1, 4, 3, 1, 8))
    (layer(x.clone()).square().sum() / 2).backward()
    torch.testing.assert_close(x.grad, x.detach())
