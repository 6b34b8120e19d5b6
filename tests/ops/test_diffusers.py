"""Unchanged diffusers models under `patch_sdpa`."""

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE

diffusers = pytest.importorskip("diffusers")


def text(mask_name):
    mask = torch.arange(7) < torch.tensor([[7], [3]])
    return {"encoder_hidden_states": torch.randn(2, 7, 16), mask_name: mask.long()}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=8,
    )
    return model, {"sample": torch.randn(2, 4, 20, 20), "timestep": torch.tensor(9), **text("encoder_attention_mask")}


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=40, num_embeds_ada_norm=10
    )
    labels = torch.tensor([1, 5])
    return model, {"hidden_states": torch.randn(2, 4, 40, 40), "timestep": labels, "class_labels": labels}


def flux():
    """It calls attention through diffusers' dispatcher, by keyword."""
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    shapes = {"hidden_states": (2, 300, 4), "encoder_hidden_states": (2, 7, 16), "pooled_projections": (2, 8)}
    shapes |= {"timestep": (2,), "img_ids": (300, 3), "txt_ids": (7, 3)}
    return model, {name: torch.rand(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("route", ["default", "our_own_path", "reference"])
@pytest.mark.parametrize("build", [unet, dit, flux])
def test_same_output_and_gradients(build, route, monkeypatch):
    model, inputs = build()
    model, inputs = model.eval().to(DEVICE), {name: x.to(DEVICE) for name, x in inputs.items()}

    def step():
        out = model(**inputs).sample
        return out, *torch.autograd.grad(out.square().mean(), list(model.parameters()), materialize_grads=True)

    expected = step()
    if route != "default":
        monkeypatch.setattr("anyattn.dispatch.sdpa.handoff._acceptable_kernels", lambda *_: {})
    with aa.patch_sdpa("reference" if route == "reference" else "") as router:
        results = step()
    layers = sum(hasattr(module, "processor") for module in model.modules())
    assert router.routes.total() == layers and "original" not in router.routes
    torch.testing.assert_close(results, expected, atol=1e-5, rtol=1e-4)
