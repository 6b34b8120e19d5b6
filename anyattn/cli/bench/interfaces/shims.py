"""The shims and `torch.compile`, beside plain torch. Sizes are `(rows, length)`. verl's shim is only padding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import anyattn as aa
from anyattn.cli.bench.interfaces import attention
from anyattn.cli.bench.interfaces.attention import HEAD_SIZE, HEADS
from anyattn.cli.bench.interfaces.case import Task, heads_first, padding_mask, random
from anyattn.compat.operators import flash_forward
from anyattn.shims import flash_attn
from anyattn.shims.flash_attn.layers.rotary import apply_rotary_emb
from anyattn.shims.flash_attn.ops.triton.cross_entropy import cross_entropy_loss


def flash_dense(device: torch.device, rows: int, length: int) -> Task:
    task = attention.dense(device, rows, length)
    return task._replace(ours=functools.partial(flash_attn.flash_attn_func, causal=True))


def flash_varlen(device: torch.device, rows: int, length: int) -> Task:
    inputs, arguments, peer = _packed(device, rows, length)
    return Task(inputs, lambda q, k, v: flash_attn.flash_attn_varlen_func(q, k, v, *arguments, causal=True), peer)


def compiled(device: torch.device, rows: int, length: int) -> Task:
    """Packed `attention` as an operator. Neither graph has code to generate, so Inductor is left out."""
    inputs, (offsets, *_), peer = _packed(device, rows, length)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return aa.attention(q, k, v, packing=aa.Packing.from_cu_seqlens(offsets), causal=True)

    return Task(inputs, _compiled(ours), _compiled(peer))


def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=False)


def _packed(
    device: torch.device, rows: int, length: int
) -> tuple[list[Tensor], tuple[Tensor, Tensor, int, int], Callable[..., Tensor]]:
    """q, k and v; offsets and longest lengths; and the peer: torch's packed operator, or on a CPU a call a sequence."""
    lengths = padding_mask(device, 4 * rows, length // 2).sum(1)
    offsets, sizes = F.pad(lengths.cumsum(0), (1, 0)).int(), lengths.tolist()
    arguments = offsets, offsets, max(sizes), max(sizes)
    one = heads_first(F.scaled_dot_product_attention, is_causal=True)

    def peer(*qkv: Tensor) -> Tensor:
        if device.type == "cuda":
            return flash_forward(*qkv, *arguments, 0.0, True, False)[0]
        return torch.cat([one(*parts)[0] for parts in zip(*(x[None].split(sizes, 1) for x in qkv))])

    return attention.qkv(device, sum(sizes)), arguments, peer


def flash_kvcache(device: torch.device, rows: int, length: int) -> Task:
    """One decoding step."""
    mask = padding_mask(device, 4 * rows, length)
    filled, (q, k, v) = mask.sum(1).int(), attention.qkv(device, 4 * rows, length, grad=False)
    return Task(
        [q[:, :1].contiguous(), k, v],
        functools.partial(flash_attn.flash_attn_with_kvcache, cache_seqlens=filled),
        heads_first(F.scaled_dot_product_attention, attn_mask=mask.bool()[:, None, None]),
    )


def rotary(device: torch.device, rows: int, length: int) -> Task:
    x, angles = random(device, rows, length, 4 * HEADS, HEAD_SIZE), random(device, length, HEAD_SIZE // 2, grad=False)
    cos, sin = angles.cos(), angles.sin()
    wide_cos, wide_sin = (table.repeat(1, 2)[:, None] for table in (cos, sin))

    def plain(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * wide_cos + torch.cat([-second, first], -1) * wide_sin

    return Task([x], lambda x: apply_rotary_emb(x, cos, sin), plain)


def cross_entropy(device: torch.device, rows: int, length: int) -> Task:
    tokens, vocabulary = rows * length // 8, 32003
    labels = torch.randint(vocabulary, (tokens,), device=device)
    return Task(
        [random(device, tokens, vocabulary)],
        lambda logits: cross_entropy_loss(logits, labels)[0],
        lambda logits: F.cross_entropy(logits.float(), labels, reduction="none"),
    )


def transformers_llama(device: torch.device, rows: int, length: int) -> Task:
    """A two-layer model on a padded batch, from embeddings to the real tokens' hidden states."""
    import transformers

    from anyattn.shims.transformers import register

    register()
    width, mask = HEADS * HEAD_SIZE, padding_mask(device, 4 * rows, length // 4)
    x = random(device, *mask.shape, width)

    def model(implementation: str) -> Any:
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 2, "vocab_size": 8}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, attn_implementation=implementation)
        built = transformers.LlamaModel(config).to(device, x.dtype).requires_grad_(False)
        return lambda x: built(inputs_embeds=x, attention_mask=mask, use_cache=False)[0] * mask[..., None]

    return Task([x], model("anyattn"), model("sdpa"), slack=3)
