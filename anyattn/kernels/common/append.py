"""What comes before attention in a decoding step: its checks, rotary positions, and the write to the caches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.common import checks, rotary
from anyattn.kernels.plan import plan_of


class _Tokens(NamedTuple):
    data: Tensor
    row_stride: int
    token_stride: int
    head_stride: int
    feature_stride: int
    SIZE: int


def prepare_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    filled: Tensor,
    starts: Tensor | None,
    table: Tensor | None,
    last_position: int,
    interleaved: bool,
) -> tuple[Tensor | None, ...]:
    """The offsets, starts and table of the caches' packing once k and v are in them, and q if it was turned."""
    offsets, firsts = checks.cache_offsets(
        filled, starts, table, k_cache, 0 if k is None else k.shape[1], last_position
    )
    pages, turned = None if table is None else table.new_empty(table.shape, dtype=torch.int32).copy_(table), None
    if k is not None and v is not None:
        if cos is not None and sin is not None:
            turned, k = (rotary.rotated(x, cos, sin, filled, interleaved) for x in (q, k))
        _append_tokens(k_cache, v_cache, k, v, filled, pages)
    return offsets, firsts, pages, turned


def _append_tokens(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, filled: Tensor, table: Tensor | None
) -> None:
    """k, v: `[B, Sn, Hk, D]`, written from the positions `filled`, which have been checked. `table` is contiguous."""
    batch, new, heads, _ = k.shape
    given = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    tensors = {name: _Tokens._make((x, *x.stride(), x.shape[3])) for name, x in given.items()}
    width = 1 if table is None else table.shape[1]
    plan_of(k).launch(
        _append, (batch * new,), **tensors, filled=filled, table=table, width=width, page_size=k_cache.shape[1],
        new=new, heads=heads,
    )  # fmt: skip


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
