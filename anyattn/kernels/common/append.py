"""Writes new keys and values into their caches, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import launch


class _Tokens(NamedTuple):
    data: Tensor
    row_stride: int
    token_stride: int
    head_stride: int
    feature_stride: int
    SIZE: int


def append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, filled: Tensor, table: Tensor | None) -> None:
    """k, v: `[B, Sn, Hk, D]`, written from the positions `filled`, which have been checked. `table` is contiguous."""
    batch, new, heads, _ = k.shape
    tensors = (_Tokens._make((x, *x.stride(), x.shape[3])) for x in (k_cache, v_cache, k, v))
    width = 1 if table is None else table.shape[1]
    launch(_append, k.device, (batch * new,), *tensors, filled, table, width, k_cache.shape[1], new, heads)


@triton.jit
def _append(
    k_cache: _Tokens,
    v_cache: _Tokens,
    k: _Tokens,
    v: _Tokens,
    filled: tl.tensor,
    table: tl.tensor,
    width: tl.tensor,
    page_size: tl.tensor,
    new: tl.tensor,
    heads: tl.tensor,
) -> None:
    row, token = (tl.program_id(0) // new).to(tl.int64), (tl.program_id(0) % new).to(tl.int64)
    page, place = row, tl.load(filled + row) + token
    if table is not None:
        page, place = tl.load(table + row * width + place // page_size).to(tl.int64), place % page_size
    _copy(k_cache, page, place, k, row, token, heads)
    _copy(v_cache, page, place, v, row, token, heads)


@triton.jit
def _copy(
    cache: _Tokens, page: tl.tensor, place: tl.tensor, x: _Tokens, row: tl.tensor, token: tl.tensor, heads: tl.tensor
) -> None:
    source = x.data + row * x.row_stride + token * x.token_stride
    target = cache.data + page * cache.row_stride + place * cache.token_stride
    for first in range(0, heads * x.SIZE, 1024):
        at = first + tl.arange(0, 1024)
        head, feature = (at // x.SIZE).to(tl.int64), (at % x.SIZE).to(tl.int64)
        values = tl.load(source + head * x.head_stride + feature * x.feature_stride, head < heads)
        tl.store(target + head * cache.head_stride + feature * cache.feature_stride, values, head < heads)
