"""Merges partial attention results in one pass over memory, forward and backward."""

import functools
import math
from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv, is_interpreted, launch

Pair = tuple[Tensor, Tensor]  # an output `[..., D]` and its LSE, or their gradients

_VECTOR = 8
_TILE = 2048


class _View(NamedTuple):
    """A pair as `[batch, tokens, heads]`. The strides of `x` count vectors, so their alignment is known."""

    x: Tensor
    x_batch: int
    x_token: int
    x_head: int
    lse: Tensor
    lse_batch: int
    lse_token: int
    lse_head: int


@triton.jit
def _tile(
    tokens: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Some tokens of one head. Neighbouring programs take neighbouring heads, as memory has them."""
    program, strips = tl.program_id(0), tl.cdiv(tokens, ROWS)
    token = (program // heads % strips * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    live = token < tokens
    return program // heads // strips, token, program % heads, column, live, live[:, None] & (column < SIZE)


@triton.jit
def _x(
    view: _View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, column: tl.tensor, VECTOR: tl.constexpr
) -> tl.tensor:
    return view.x + (batch * view.x_batch + token * view.x_token + head * view.x_head)[:, None] * VECTOR + column


@triton.jit
def _lse(view: _View, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return view.lse + batch * view.lse_batch + token * view.lse_token + head * view.lse_head


@triton.jit
def _load_lse(view: _View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor) -> tl.tensor:
    lse = tl.load(_lse(view, batch, token, head), live, float("-inf")).to(tl.float32)
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def _normalizer(
    parts: tl.tuple, batch: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The softmax statistics of the LSEs, and whether all parts are empty; the first two are then 0 and 1."""
    row_max = tl.full(token.shape, float("-inf"), tl.float32)
    for n in tl.static_range(COUNT):
        row_max = tl.maximum(row_max, _load_lse(parts[n], batch, token, head, live))
    row_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    row_sum = tl.zeros(token.shape, tl.float32)
    for n in tl.static_range(COUNT):
        row_sum += tl.exp(_load_lse(parts[n], batch, token, head, live) - row_max)
    return row_max, tl.where(row_sum == 0, 1.0, row_sum), row_sum == 0


@triton.jit
def _forward(
    parts: tl.tuple,
    merged: _View,
    tokens: tl.tensor,
    heads: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, token, head, column, live, inside = _tile(tokens, heads, SIZE, ROWS, COLUMNS)
    row_max, row_sum, empty = _normalizer(parts, batch, token, head, live, COUNT)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for n in tl.static_range(COUNT):
        lse = _load_lse(parts[n], batch, token, head, live)
        x = tl.load(_x(parts[n], batch, token, head, column, VECTOR), inside, 0).to(tl.float32)
        total += tl.where((lse == float("-inf"))[:, None], 0.0, x) * (tl.exp(lse - row_max) / row_sum)[:, None]
    tl.store(_x(merged, batch, token, head, column, VECTOR), total, inside)
    tl.store(_lse(merged, batch, token, head), tl.where(empty, float("-inf"), row_max + tl.log(row_sum)), live)


@triton.jit
def _backward(
    parts: tl.tuple,
    results: tl.tuple,
    incoming: _View,
    tokens: tl.tensor,
    heads: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, token, head, column, live, inside = _tile(tokens, heads, SIZE, ROWS, COLUMNS)
    row_max, row_sum, _ = _normalizer(parts, batch, token, head, live, COUNT)
    grad = tl.load(_x(incoming, batch, token, head, column, VECTOR), inside, 0).to(tl.float32)
    shared = tl.load(_lse(incoming, batch, token, head), live, 0).to(tl.float32)
    # Each part's dot product with the gradient is kept, since their weighted mean is known only after the last.
    dots = ()
    for n in tl.static_range(COUNT):
        lse = _load_lse(parts[n], batch, token, head, live)
        weight, empty = tl.exp(lse - row_max) / row_sum, lse == float("-inf")
        x = tl.load(_x(parts[n], batch, token, head, column, VECTOR), inside, 0).to(tl.float32)
        dot = tl.where(empty, 0.0, tl.sum(x * grad, 1))
        shared -= weight * dot
        dots += (dot,)  # type: ignore[assignment]
        dx = tl.where(empty[:, None], 0.0, grad * weight[:, None])
        tl.store(_x(results[n], batch, token, head, column, VECTOR), dx, inside)
    for n in tl.static_range(COUNT):
        lse = _load_lse(parts[n], batch, token, head, live)
        dlse = tl.exp(lse - row_max) / row_sum * (dots[n] + shared)
        tl.store(_lse(results[n], batch, token, head), tl.where(lse == float("-inf"), 0.0, dlse), live)


INTERPRETED = is_interpreted(_forward)


@functools.cache
def _tuple_of(count: int) -> Any:
    return namedtuple("Views", [f"part{n}" for n in range(count)])


def _rows(shape: Sequence[int]) -> tuple[int, int, int]:
    """An LSE's shape as batch, tokens and heads."""
    return (math.prod(shape[:-2]), shape[-2], shape[-1]) if len(shape) >= 2 else (1, math.prod(shape), 1)


def _view(pair: Pair, rows: tuple[int, int, int], vector: int) -> _View:
    x, lse = pair
    if x.dim() != 4:
        x, lse = x.reshape(*rows, x.shape[-1]), lse.reshape(rows)
    batch, token, head, column = x.stride()
    if column != 1 or (batch | token | head) % vector:
        x = x.contiguous()
        batch, token, head, _ = x.stride()
    return _View(x, batch // vector, token // vector, head // vector, lse, *lse.stride())


def _run(kernel: Any, lists: Sequence[Sequence[Pair]], single: Pair) -> None:
    x, lse = single
    rows, size, count = _rows(lse.shape), x.shape[-1], len(lists[0])
    vector, columns = 1 if size % _VECTOR else _VECTOR, 1 << (size - 1).bit_length()
    height = min(max(_TILE // columns, 1), 64)
    launch(
        kernel, x.device, (rows[0] * cdiv(rows[1], height) * rows[2],),
        *(_tuple_of(count)._make(_view(pair, rows, vector) for pair in pairs) for pairs in lists),
        _view(single, rows, vector), rows[1], rows[2],
        COUNT=count, SIZE=size, VECTOR=vector, ROWS=height, COLUMNS=columns, num_warps=4,
    )  # fmt: skip


def forward(parts: Sequence[Pair], merged: Pair) -> None:
    """Fills `merged`, which is contiguous."""
    _run(_forward, (parts,), merged)


def backward(parts: Sequence[Pair], incoming: Pair) -> list[Pair]:
    """Each part's gradients, from those of the merged pair."""
    results = [(x.new_empty(x.shape), lse.new_empty(lse.shape)) for x, lse in parts]
    _run(_backward, (parts, results), incoming)
    return results
