"""The dense attention functions, beside torch's function or the masked formula. Sizes are `(rows, length)`."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

import anyattn as aa
from anyattn.cli.bench.check import formula
from anyattn.cli.bench.interfaces.case import Task, heads_first, padding_mask, random
from anyattn.cli.bench.peers import causal_mask
from anyattn.cli.bench.problem import neighborhood_rule

HEADS, HEAD_SIZE = 4, 64
_FORMULA_SLACK = 3  # the formula rounds its scores and weights to the inputs' dtype


def qkv(device: torch.device, *tokens: int, grad: bool = True) -> list[Tensor]:
    return [random(device, *tokens, HEADS, HEAD_SIZE, grad=grad) for _ in range(3)]


def dense(device: torch.device, rows: int, length: int) -> Task:
    peer = heads_first(F.scaled_dot_product_attention, is_causal=True)
    return Task(qkv(device, rows, length), functools.partial(aa.attention, causal=True), peer)


def sdpa(device: torch.device, rows: int, length: int, masked: bool = False) -> Task:
    arguments = (padding_mask(device, rows, length).bool()[:, None, None],) if masked else (None, 0.0, True)
    return Task(
        [random(device, rows, HEADS, length, HEAD_SIZE) for _ in range(3)],
        lambda q, k, v: aa.sdpa(q, k, v, *arguments),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, *arguments),
    )


def masked_sdpa(device: torch.device, rows: int, length: int) -> Task:
    return sdpa(device, rows, length, masked=True)


def patched_sdpa(device: torch.device, rows: int, length: int) -> Task:
    task = sdpa(device, rows, length)
    return task._replace(ours=task.peer, context=aa.patch_sdpa)


def window(device: torch.device, rows: int, length: int) -> Task:
    peer = heads_first(formula, mask=causal_mask(length, length // 8, device))
    ours = functools.partial(aa.attention, causal=True, window=(length // 8 - 1, 0))
    return Task(qkv(device, rows, length), ours, peer, slack=_FORMULA_SLACK)


def softcap(device: torch.device, rows: int, length: int) -> Task:
    peer = heads_first(formula, mask=causal_mask(length, 0, device), softcap=30.0)
    ours = functools.partial(aa.attention, causal=True, softcap=30.0)
    return Task(qkv(device, rows, length), ours, peer, slack=_FORMULA_SLACK)


def sinks(device: torch.device, rows: int, length: int) -> Task:
    mask, plain = causal_mask(length, 0, device), heads_first(formula)
    return Task(
        [*qkv(device, rows, length), torch.randn(HEADS, device=device, requires_grad=True)],
        lambda q, k, v, sinks: aa.attention(q, k, v, causal=True, sinks=sinks),
        lambda q, k, v, sinks: plain(q, k, v, mask, None, sinks),
        slack=_FORMULA_SLACK,
    )


def bias(device: torch.device, rows: int, length: int) -> Task:
    mask, plain = causal_mask(length, 0, device), heads_first(formula)
    return Task(
        [*qkv(device, rows, length), random(device, 1, HEADS, length, length)],
        lambda q, k, v, bias: aa.attention(q, k, v, causal=True, bias=bias),
        lambda q, k, v, bias: plain(q, k, v, mask, bias),
        slack=_FORMULA_SLACK,
    )


def neighborhood(device: torch.device, rows: int, length: int) -> Task:
    grid = (math.isqrt(length),) * 2
    tokens = torch.arange(math.prod(grid), device=device)
    mask = neighborhood_rule(grid, (7, 7))(tokens, tokens[:, None], tokens)
    return _on_grid(qkv(device, rows, *grid), functools.partial(aa.neighborhood_attention, window=7), mask)


def spatio_temporal(device: torch.device, rows: int, length: int) -> Task:
    frames, frame = 4, (math.isqrt(length // 4),) * 2
    pixels = torch.arange(math.prod(frame), device=device)
    in_space = neighborhood_rule(frame, (3, 3))(pixels, pixels[:, None], pixels)
    mask = (causal_mask(frames, 2, device)[:, None, :, None] & in_space[:, None]).flatten(2).flatten(0, 1)
    ours = functools.partial(aa.spatio_temporal_attention, window=(2, 3, 3))
    return _on_grid(qkv(device, rows, frames, *frame), ours, mask)


def _on_grid(inputs: list[Tensor], ours: functools.partial[Tensor], mask: Tensor) -> Task:
    plain = heads_first(formula, mask=mask)
    return Task(
        inputs, ours, lambda *qkv: plain(*(x.flatten(1, -3) for x in qkv)).view_as(qkv[0]), slack=_FORMULA_SLACK
    )


def topk_blocks(device: torch.device, rows: int, length: int) -> Task:
    """Choosing the blocks and attending to them, beside torch's function given the same choice as a ready mask."""
    inputs, block = qkv(device, rows, length, grad=False), 128 if length > 1024 else 16
    grid = aa.topk_block_mask(inputs[0], inputs[1], 0.25, block_size=block).grid
    mask = grid.repeat_interleave(block, 2).repeat_interleave(block, 3)[..., :length, :length].contiguous()
    return Task(
        inputs,
        lambda q, k, v: aa.attention(q, k, v, block_mask=aa.topk_block_mask(q, k, 0.25, block_size=block)),
        heads_first(F.scaled_dot_product_attention, attn_mask=mask),
    )


def merge(device: torch.device, rows: int, length: int) -> Task:
    def plain(*parts: Tensor) -> Tensor:
        weights = torch.stack(parts[3:]).softmax(0)[..., None]
        return (parts[0] * weights[0] + parts[1] * weights[1] + parts[2] * weights[2]).to(parts[0].dtype)

    lses = [torch.randn(rows, length, HEADS, device=device, requires_grad=True) for _ in range(3)]
    return Task([*qkv(device, rows, length), *lses], lambda *parts: aa.merge_attention(parts[:3], parts[3:])[0], plain)
