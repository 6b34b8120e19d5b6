"""The xformers shim. tests/consumers holds its biases against xformers' own."""

import pytest
import torch

from anyattn.shims.xformers import memory_efficient_attention, ops
from anyattn.shims.xformers.ops.fmha import attn_bias
from tests import oracle
from tests.harness import DEVICE, compare, inputs

DTYPE = torch.float32 if DEVICE.type == "cpu" else torch.bfloat16
LENGTHS = {"lengths": [3, 6, 2], "kv_lengths": [5, 6, 4]}
BLOCKS = attn_bias.BlockDiagonalMask.from_seqlens(*LENGTHS.values())
BIASES = {
    "none": (None, {}),
    "top-left": (attn_bias.LowerTriangularMask(), {"causal": "top_left"}),
    "bottom-right": (attn_bias.LowerTriangularFromBottomRightMask(), {"causal": True}),
    "local": (attn_bias.LowerTriangularFromBottomRightMask().make_local_attention(3), {"window": (2, 0)}),
    "both-sides": (attn_bias.LocalAttentionFromBottomRightMask(1, 2), {"window": (1, 2)}),
    "blocks": (BLOCKS, LENGTHS),
    "blocks-top-left": (BLOCKS.make_causal(), LENGTHS | {"causal": "top_left"}),
    "blocks-bottom-right": (BLOCKS.make_causal_from_bottomright(), LENGTHS | {"causal": True}),
    "blocks-local": (BLOCKS.make_local_attention(2), LENGTHS | {"causal": "top_left", "window": (1, 0)}),
    "blocks-local-bottom-right": (BLOCKS.make_local_attention_from_bottomright(2), LENGTHS | {"window": (1, 0)}),
}


@pytest.mark.parametrize("materialized", [False, True])
@pytest.mark.parametrize("name", BIASES)
def test_each_bias(name, materialized):
    bias, options = BIASES[name]
    if materialized and bias is not None:
        bias = bias.materialize((1, 4, 11, 15), DTYPE, DEVICE)

    def definition(*qkv):
        qkv = [x[0] for x in qkv] if "lengths" in options else qkv
        return oracle.attention(*qkv, scale=0.3, **options)[0].reshape(1, 11, 4, 32), None

    tensors = inputs(DEVICE, (1, 11), (1, 15), kv_heads=4, value_size=32, dtype=DTYPE)
    compare(lambda *qkv: (memory_efficient_attention(*qkv, bias, scale=0.3), None), definition, tensors)


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_each_rank_with_a_learned_bias(rank):
    heads, kv_heads = {3: (1, 1), 4: (4, 4), 5: (4, 2)}[rank]

    def attend(q, k, v, bias):
        if rank == 3:
            q, k, v, bias = q[:, :, 0], k[:, :, 0], v[:, :, 0], bias[:, 0]
        if rank == 5:
            q, bias = q.unflatten(2, (2, 2)), bias.unflatten(1, (2, 2))
            k, v = (x[:, :, :, None].expand(-1, -1, -1, 2, -1) for x in (k, v))
        out = memory_efficient_attention(q, k, v, attn_bias.LowerTriangularMask().add_bias(bias))
        assert out.shape == q.shape and out.is_contiguous()
        return out.view(2, 7, heads, 64), None

    tensors = inputs(DEVICE, (2, 7), (2, 9), heads=heads, kv_heads=kv_heads, dtype=DTYPE)
    tensors = [*tensors, torch.randn(2, heads, 7, 9, dtype=DTYPE, device=DEVICE)]
    compare(attend, lambda q, k, v, bias: (oracle.attention(q, k, v, bias=bias, causal="top_left")[0], None), tensors)


def test_dropout_and_a_wider_output():
    q, k, v = inputs(DEVICE, (1, 8), kv_heads=4)
    exact = oracle.attention(q.double(), k.double(), v.double())[0]
    torch.testing.assert_close(memory_efficient_attention(q, k, v, output_dtype=torch.float32), exact.float())
    assert (memory_efficient_attention(q, k, v, None, 0.5) - exact).abs().max() > 0.3
    assert not ops.memory_efficient_attention_forward(q.requires_grad_(), k, v).requires_grad


def test_batches_are_joined_and_split_again():
    batches = [torch.randn(2, 5, 3), torch.randn(3, 2, 3)]
    mask, row = attn_bias.BlockDiagonalMask.from_tensor_list(batches)
    assert row.shape == (1, 16, 3) and mask.q_seqinfo.seqstart.tolist() == [0, 5, 10, 12, 14, 16]
    assert all(torch.equal(*pair) for pair in zip(mask.make_causal().split(row), batches, strict=True))


def test_the_helpers_that_dinov2_imports():
    x, rows = torch.arange(6.0).view(3, 1, 2), torch.tensor([2, 0])
    assert ops.index_select_cat([x[:, 0], -x[:, 0]], [rows, rows[:1]]).tolist() == [4, 5, 0, 1, -4, -5]
    assert ops.scaled_index_add(x, rows, torch.ones(2, 1, 2), torch.tensor([1.0, 10.0]), 2) is x
    assert x.flatten().tolist() == [2, 21, 2, 3, 6, 25]


@pytest.mark.parametrize(
    "bias, rows, error, words",
    [
        (BLOCKS, 2, ValueError, r"query must be \[1, 11, ...\]"),
        (attn_bias.BlockDiagonalMask.from_seqlens([11], [14]), 1, ValueError, r"key must be \[1, 14, ...\]"),
        (BLOCKS.make_local_attention(0), 1, ValueError, "window_size must be at least 1"),
        (type("Mine", (attn_bias.AttentionBias,), {})(), 1, TypeError, "Mine is not a bias that the shim knows"),
        ("causal", 1, TypeError, "attn_bias must be a tensor"),
    ],
)
def test_refusals(bias, rows, error, words):
    with pytest.raises(error, match=words):
        memory_efficient_attention(*inputs(DEVICE, (rows, 11), (rows, 15), kv_heads=4), bias)


@pytest.mark.parametrize("kind", ["blocks", "tensor"])
def test_a_bias_compiles_whole(kind):
    x = torch.randn(1, 6, 2, 8)
    blocks, added = (
        attn_bias.BlockDiagonalMask.from_seqlens([4, 2]),
        ops.LowerTriangularMask().add_bias(torch.randn(6, 6)),
    )
    given = x, x, x, blocks if kind == "blocks" else added
    compiled = torch.compile(memory_efficient_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*given), memory_efficient_attention(*given))
