"""Joins the results of programs that shared out one query's keys, or one key's queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import empty_lse
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable.scores import INFINITY, LOWEST

MOST_SHARES = 128
_MOST = tl.constexpr(MOST_SHARES)


def empty_shares(q: Tensor, size: int, shares: int) -> tuple[Tensor, Tensor]:
    """Float32 outputs and LSEs, one of each per share."""
    lses = q.new_empty((shares, *q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32).mT
    return q.new_empty((shares, *q.shape[:-1], size), dtype=torch.float32), lses


def join(q: Tensor, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    shares, *_, tokens, heads, size = outs.shape
    out, lse = q.new_empty(outs.shape[1:]), empty_lse(q, torch.float32)
    width = 1 << (size - 1).bit_length()
    launch(_join, q.device, (lse.numel(),), outs, lses, out, lse, shares, tokens, heads, SIZE=size, WIDTH=width)
    return out, lse


def add_up(parts: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The keys' and the values' gradients, each summed over its first axis."""
    k, v = totals = [x.new_empty(x.shape[1:], dtype=dtype) for x in parts]
    grid = cdiv(max(k.numel(), v.numel()), 512), 2
    launch(_add_up, k.device, grid, *parts, k, v, len(parts[0]), k.numel(), v.numel())
    return totals


@triton.jit
def _add_up(
    k_parts: tl.tensor,
    v_parts: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    shares: tl.tensor,
    k_size: tl.int64,
    v_size: tl.int64,
) -> None:
    if tl.program_id(1) == 0:
        _add_block(k_parts, k, shares, k_size)
    else:
        _add_block(v_parts, v, shares, v_size)


@triton.jit
def _add_block(parts: tl.tensor, out: tl.tensor, shares: tl.tensor, size: tl.tensor) -> None:
    at, total = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512), tl.zeros([512], tl.float32)
    for share in tl.range(shares, loop_unroll_factor=4):
        total += tl.load(parts + share * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


@triton.jit
def _join(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    place = (row // (heads * tokens) * heads + row % heads) * tokens + row // heads % tokens
    every = tl.load(lses + tl.arange(0, _MOST) * rows + place, tl.arange(0, _MOST) < shares, -INFINITY)
    top = tl.maximum(tl.max(every, 0), LOWEST)
    mass = tl.sum(tl.exp(every - top), 0)
    column, total = tl.arange(0, WIDTH), tl.zeros([16, WIDTH], tl.float32)
    for first in range(0, shares, 16):
        share = first + tl.arange(0, 16)[:, None]
        weight = tl.exp(tl.load(lses + share * rows + place, share < shares, -INFINITY) - top)
        total += weight * tl.load(outs + (share * rows + row) * SIZE + column, (share < shares) & (column < SIZE), 0.0)
    tl.store(out + row.to(tl.int64) * SIZE + column, tl.sum(total, 0) / tl.maximum(mass, 1.0), column < SIZE)
    tl.store(lse + place, tl.where(mass == 0, -INFINITY, top + tl.log(tl.maximum(mass, 1.0))))
