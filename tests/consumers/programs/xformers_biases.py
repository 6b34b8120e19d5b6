"""The shim's signatures and biases beside those of xformers, whose own kernels need a GPU."""

import inspect
import json

import torch
import torch.nn.functional as F
import xformers.ops

from anyattn.shims.xformers import ops


def biases(module):
    blocks = module.BlockDiagonalMask.from_seqlens([3, 6, 2], [5, 6, 4])
    bottom_right = module.LowerTriangularFromBottomRightMask()
    yield from (module.LowerTriangularMask(), module.LowerTriangularMask().add_bias(ADDED))
    yield from (bottom_right, bottom_right.make_local_attention(3), module.LocalAttentionFromBottomRightMask(1, 2))
    yield from (blocks, blocks.make_causal(), blocks.make_causal_from_bottomright())
    yield from (blocks.make_local_attention(2), blocks.make_local_attention_from_bottomright(2))


def parameters(function):
    return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]


torch.manual_seed(0)
ADDED, q, (k, v) = torch.randn(1, 2, 11, 15), torch.randn(1, 11, 2, 8), torch.randn(2, 1, 15, 2, 8)
for ours, theirs in zip(biases(ops.fmha.attn_bias), biases(xformers.ops.fmha.attn_bias), strict=True):
    tensor = theirs.materialize(ADDED.shape)
    assert type(ours).__name__ == type(theirs).__name__ and torch.equal(ours.materialize(ADDED.shape), tensor)
    wanted = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), tensor).transpose(1, 2)
    torch.testing.assert_close(ops.memory_efficient_attention(q, k, v, ours), wanted)
for name in ("memory_efficient_attention", "scaled_index_add", "index_select_cat", "unbind"):
    assert parameters(getattr(ops, name)) == parameters(getattr(xformers.ops, name)), name
print(json.dumps(ops.memory_efficient_attention.__module__))
