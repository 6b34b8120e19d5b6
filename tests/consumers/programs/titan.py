"""torchtitan's varlen attention, told that it is on Hopper, where it demands FlashAttention-3, against plain torch."""

import json
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import current_flash_attention_impl
from torchtitan.models.common.attention import attention

with mock.patch("torchtitan.tools.utils.has_cuda_capability", lambda major, minor: major <= 9):
    config = attention.SlidingWindowVarlenInnerAttention.Config(sliding_window_size=6)
    layer = attention.SlidingWindowVarlenInnerAttention(config)
assert current_flash_attention_impl() == "FA3"

torch.manual_seed(0)
positions = torch.cat([torch.arange(length) for length in (5, 12, 3)])
inputs = [torch.randn(20, heads, 16).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
out = layer(*inputs, attention_metadata=config.build_attention_metadata(positions), enable_gqa=True)

back = torch.arange(20)[:, None] - torch.arange(20)
visible = (back >= 0) & (back <= positions[:, None].clamp(max=5))
wanted = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), visible, enable_gqa=True).transpose(0, 1)
grad = torch.randn_like(out)
for ours, plain in zip(*([x, *torch.autograd.grad(x, inputs, grad)] for x in (out, wanted))):
    assert (ours - plain).norm() < 0.01 * plain.norm()  # it casts to bfloat16
print(json.dumps(attention._varlen_attn.__module__))
