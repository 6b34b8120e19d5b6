"""The definition of attention on one block, in plain torch."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.common.exponential import exp_
from anyattn.backends.reference.blocks import Block, tokens_of
from anyattn.core import dropout
from anyattn.core.call import Call


class Scored(NamedTuple):
    """A block in the working precision. `by_group` and `by_head` convert between the two kinds of shape."""

    q: Tensor  # [b, Hk, group * rows, D], already scaled
    k: Tensor  # [b, Hk, keys, D]
    v: Tensor  # [b, Hk, keys, Dv]
    scores: Tensor  # [b, H, rows, keys], -inf where hidden
    tanh: Tensor | None  # of the soft cap
    kept: Tensor | None  # dropout's factor for each weight


def rank4(x: Tensor) -> Tensor:
    return x if x.dim() == 4 else x[None]


def by_group(x: Tensor, kv_heads: int) -> Tensor:
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, kv_heads, heads // kv_heads * rows, columns)


def by_head(x: Tensor, heads: int) -> Tensor:
    batch, kv_heads, rows, columns = x.shape
    return x.view(batch, heads, rows * kv_heads // heads, columns)


def take(x: Tensor, index: tuple[Any, Any], dtype: torch.dtype) -> Tensor:
    """A block's tokens of `[B, S, H, D]`, as `[b, H, tokens, D]`."""
    return rank4(x)[index].transpose(1, 2).to(dtype)


def broadcast_part(x: Tensor, block: Block) -> Tensor:
    """A view of the block's part of a tensor that broadcasts to `[B, H, Sq, Sk]`."""
    spans = block.sequences, slice(None), block.queries[1], block.keys[1]
    return x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, spans))]


def given_mask(call: Call, block: Block) -> Tensor | None:
    mask = None if call.mask is None else broadcast_part(call.mask, block)
    if call.block_mask is not None:
        grid = call.block_mask.grid
        grid = grid if len(grid) == 1 else grid[block.sequences]
        (rows, keys), (height, width) = (block.queries[1], block.keys[1]), call.block_mask.block_size
        top = rows.start // height
        # Keys first: they are picked one by one, and rows are copied whole.
        grid = grid[:, :, top : -(-rows.stop // height)][..., _blocks_of(keys, width, 0, grid.device)]
        grid = grid.index_select(2, _blocks_of(rows, height, top, grid.device))
        mask = grid if mask is None else mask & grid
    if call.ranges is not None:
        ranges = (call.ranges if len(call.ranges) == 1 else call.ranges[block.sequences])[:, block.keys[1]]
        rows = tokens_of(block.queries[1], ranges.device)[:, None]
        each = (
            (rows >= starts) & (rows < ends)
            for starts, ends in ranges.permute(2, 3, 0, 1)[..., None, None, :].contiguous()
        )
        shown = functools.reduce(torch.logical_or, each)
        mask = shown if mask is None else mask & shown
    return mask


def _blocks_of(tokens: slice, size: int, first: int, device: torch.device) -> Tensor:
    """Each token's block, counted from `first`."""
    return torch.arange(tokens.start - first * size, tokens.stop - first * size, device=device) // size


def _kept(call: Call, block: Block) -> Tensor:
    assert call.noise is not None
    queries, keys, heads = dropout.split_noise(call.noise, call.q, call.k)
    queries, keys = torch.atleast_2d(queries)[block.queries], torch.atleast_2d(keys)[block.keys]
    return dropout.scales(queries | 1, keys | 1, heads | 1, call.dropout, call.lse_dtype)


def score(call: Call, block: Block) -> Scored:
    dtype, heads, kv_heads = call.lse_dtype, call.q.shape[-2], call.k.shape[-2]
    q = by_group(take(call.q, block.queries, dtype) * call.scale, kv_heads)
    k, v = take(call.k, block.keys, dtype), take(call.v, block.keys, dtype)
    visible = block.visible
    if (mask := given_mask(call, block)) is not None:
        seen = (mask if mask.shape[1] == 1 else by_group(mask, kv_heads)).any(2)[..., None]
        k, v = torch.where(seen, k, 0), torch.where(seen, v, 0)  # a hidden key's NaN would survive a weight of 0
        visible = mask if visible is None else mask & visible
    scores, tanh = by_head(q @ k.mT, heads), None
    if call.softcap is not None:
        tanh = (scores / call.softcap).tanh_()
        scores = tanh * call.softcap
    if call.bias is not None:
        scores = scores + broadcast_part(call.bias, block).to(dtype)
    if call.alibi_slopes is not None and block.distance is not None:
        slopes = call.alibi_slopes if len(call.alibi_slopes) == 1 else call.alibi_slopes[block.sequences]
        scores = scores - slopes.to(dtype)[:, :, None, None] * block.distance.abs()
    if visible is not None:
        scores = torch.where(visible, scores, -math.inf)
    return Scored(q, k, v, scores, tanh, _kept(call, block) if call.dropout > 0 else None)


def attend(call: Call, block: Block) -> tuple[Tensor, Tensor]:
    """Output `[b, H, rows, Dv]` and LSE `[b, H, rows, 1]`, differentiable to any order."""
    _, _, v, scores, _, kept = score(call, block)
    floor = torch.finfo(scores.dtype).min  # in place of -inf, so that a row with no key gives no NaN
    top = scores.detach().amax(-1, keepdim=True) if scores.shape[-1] else scores.detach().sum(-1, keepdim=True) + floor
    sinks = None if call.sinks is None else call.sinks.to(scores.dtype)[:, None, None]
    top = (top if sinks is None else torch.maximum(top, sinks.detach())).clamp(min=floor)
    weights = exp_(scores - top)
    mass = weights.sum(-1, keepdim=True)
    if sinks is not None:
        mass = mass + (sinks - top).exp()
    empty = mass == 0
    mass = torch.where(empty, 1, mass)
    out = by_head(by_group(weights if kept is None else weights * kept, v.shape[1]) @ v, scores.shape[1])
    return out / mass, torch.where(empty, -math.inf, top + mass.log())
