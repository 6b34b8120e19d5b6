"""Joins the results of programs that shared out one query's keys, or one key's queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import empty_lse
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable.scores import INFINITY, LOWEST

MAX_SPLITS = 128
_MOST = tl.constexpr(MAX_SPLITS)


def empty_splits(q: Tensor, size: int, splits: int) -> tuple[Tensor, Tensor]:
    """Float32 outputs and LSEs, one of each per split."""
    lses = q.new_empty((splits, *q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32).mT
    return q.new_empty((splits, *q.shape[:-1], size), dtype=torch.float32), lses


def join(q: Tensor, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    splits, *_, tokens, heads, size = outs.shape
    out, lse = q.new_empty(outs.shape[1:]), empty_lse(q, torch.float32)
    width = 1 << (size - 1).bit_length()
    launch(_join, q.device, (lse.numel(),), outs, lses, out, lse, splits, tokens, heads, SIZE=size, WIDTH=width)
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
    splits: tl.tensor,
    k_size: tl.int64,
    v_size: tl.int64,
) -> None:
    if tl.program_id(1) == 0:
        _add_block(k_parts, k, splits, k_size)
    else:
        _add_block(v_parts, v, splits, v_size)


@triton.jit
def _add_block(parts: tl.tensor, out: tl.tensor, splits: tl.tensor, size: tl.tensor) -> None:
    at, total = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512), tl.zeros([512], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


@triton.jit
def _join(
    outs: tl.tensor,
    lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0).to(tl.int64)
    place = (row // (heads * tokens) * heads + row % heads) * tokens + row // heads % tokens
    every = tl.load(lses + tl.arange(0, _MOST) * rows + place, tl.arange(0, _MOST) < splits, -INFINITY)
    row_max = tl.maximum(tl.max(every, 0), LOWEST)
    row_sum = tl.sum(tl.exp(every - row_max), 0)
    column, total = tl.arange(0, WIDTH), tl.zeros([16, WIDTH], tl.float32)
    for first in range(0, splits, 16):
        split = first + tl.arange(0, 16)[:, None]
        weight = tl.exp(tl.load(lses + split * rows + place, split < splits, -INFINITY) - row_max)
        total += weight * tl.load(outs + (split * rows + row) * SIZE + column, (split < splits) & (column < SIZE), 0.0)
    tl.store(out + row.to(tl.int64) * SIZE + column, tl.sum(total, 0) / tl.maximum(row_sum, 1.0), column < SIZE)
    tl.store(lse + place, tl.where(row_sum == 0, -INFINITY, row_max + tl.log(tl.maximum(row_sum, 1.0))))
