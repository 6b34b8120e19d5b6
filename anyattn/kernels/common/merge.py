"""Merges attention results over different keys, in one pass over memory each way.

The merged output is the parts' outputs weighted by the softmax of their LSEs, which is taken online. The same code
serves `merge_attention`, split-KV, and the Hopper forward's last wave. A part whose LSE is infinite is empty.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv, is_interpreted
from anyattn.kernels.plan import plan_of

Pair = tuple[Tensor, Tensor]  # an output `[..., D]` and its LSE, or their gradients

_VECTOR = 8
_TILE = 2048
_LOWEST = tl.constexpr(-3.4028234663852886e38)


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


class _Splits(NamedTuple):
    """Each view is the first of so many, evenly spaced."""

    number: int
    x_stride: int
    lse_stride: int
    AT_ONCE: int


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
def _load_lse(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    lse = tl.load(pointers, exists, float("-inf")).to(tl.float32)
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def begin(PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The running output, maximum and sum of no parts. `PARTS` of them advance side by side."""
    row_sum = tl.zeros([PARTS, ROWS, 1], tl.float32)
    return tl.zeros([PARTS, ROWS, COLUMNS], tl.float32), row_sum + _LOWEST, row_sum


@triton.jit
def add(state: tl.tuple, outs: tl.tensor, lses: tl.tensor, exists: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Adds the parts at these pointers: `outs` is `[PARTS, ROWS, COLUMNS]`, and `lses` `[PARTS, ROWS, 1]`."""
    total, row_max, row_sum = state
    lse, out = _load_lse(lses, exists), tl.load(outs, exists & columns, 0).to(tl.float32)
    new_max = tl.maximum(row_max, lse)
    rescale, weight = tl.exp(row_max - new_max), tl.exp(lse - new_max)
    return total * rescale + tl.where(lse == float("-inf"), 0.0, out) * weight, new_max, row_sum * rescale + weight


@triton.jit
def finish(state: tl.tuple) -> tl.tuple:
    """The merged output `[ROWS, COLUMNS]` and LSE `[ROWS]`."""
    total, maxima, sums = state
    row_max = tl.max(maxima, 0)
    rescale = tl.exp(maxima - row_max[None, :, :])
    row_sum = tl.sum(sums * rescale, 0)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    lse = tl.where(empty, float("-inf"), row_max + tl.log(row_sum))
    return tl.sum(total * rescale, 0) * (1.0 / row_sum), tl.sum(lse, 1)


@triton.jit
def merge_forward(
    parts: tl.tuple,
    merged: _View,
    tokens: tl.tensor,
    heads: tl.tensor,
    splits: _Splits,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, token, head, column, live, inside = _tile(tokens, heads, SIZE, ROWS, COLUMNS)
    state = begin(splits.AT_ONCE, ROWS, COLUMNS)
    for first in range(0, tl.cast(splits.number, tl.int32), splits.AT_ONCE):
        split = (first + tl.arange(0, splits.AT_ONCE)).to(tl.int64)[:, None, None]
        exists = (split < splits.number) & live[None, :, None]
        for n in tl.static_range(COUNT):
            outs = _x(parts[n], batch, token, head, column, VECTOR)[None, :, :] + split * splits.x_stride * VECTOR
            lses = _lse(parts[n], batch, token, head)[None, :, None] + split * splits.lse_stride
            state = add(state, outs, lses, exists, (column < SIZE)[None, :, :])
    out, lse = finish(state)
    tl.store(_x(merged, batch, token, head, column, VECTOR), out, inside)
    tl.store(_lse(merged, batch, token, head), lse, live)


@triton.jit
def merge_backward(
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
    row_max, row_sum = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    for n in tl.static_range(COUNT):
        row_max = tl.maximum(row_max, _load_lse(_lse(parts[n], batch, token, head), live))
    for n in tl.static_range(COUNT):
        row_sum += tl.exp(_load_lse(_lse(parts[n], batch, token, head), live) - row_max)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    grad = tl.load(_x(incoming, batch, token, head, column, VECTOR), inside, 0).to(tl.float32)
    shared = tl.load(_lse(incoming, batch, token, head), live, 0).to(tl.float32)
    # Each part's dot product with the gradient is kept, since their weighted mean is known only after the last.
    dots = ()
    for n in tl.static_range(COUNT):
        lse = _load_lse(_lse(parts[n], batch, token, head), live)
        weight, empty = tl.exp(lse - row_max) / row_sum, lse == float("-inf")
        x = tl.load(_x(parts[n], batch, token, head, column, VECTOR), inside, 0).to(tl.float32)
        dot = tl.where(empty, 0.0, tl.sum(x * grad, 1))
        shared -= weight * dot
        dots += (dot,)  # type: ignore[assignment]
        dx = tl.where(empty[:, None], 0.0, grad * weight[:, None])
        tl.store(_x(results[n], batch, token, head, column, VECTOR), dx, inside)
    for n in tl.static_range(COUNT):
        lse = _load_lse(_lse(parts[n], batch, token, head), live)
        dlse = tl.exp(lse - row_max) / row_sum * (dots[n] + shared)
        tl.store(_lse(results[n], batch, token, head), tl.where(lse == float("-inf"), 0.0, dlse), live)


INTERPRETED = is_interpreted(merge_forward)


@functools.cache
def _tuple_of(count: int) -> Any:
    return namedtuple("Views", [f"part{n}" for n in range(count)])


def _rows(shape: Sequence[int]) -> tuple[int, int, int]:
    """An LSE's shape as batch, tokens and heads."""
    return (math.prod(shape[:-2]), shape[-2], shape[-1]) if len(shape) >= 2 else (1, math.prod(shape), 1)


def _view(pair: Pair, rows: tuple[int, int, int], vector: int) -> _View:
    x, lse = pair
    if x.dim() not in (3, 4):
        x, lse = x.contiguous().view((*rows, x.shape[-1])), lse.contiguous().view(rows)
    if x.stride(-1) != 1 or any([stride % vector for stride in x.stride()[:-1]]):
        x = x.contiguous()
    batch, token, head = (0, *x.stride())[-4:-1]
    return _View(x, batch // vector, token // vector, head // vector, lse, *(0, *lse.stride())[-3:])


def _vector(size: int) -> int:
    return 1 if size % _VECTOR else _VECTOR


def _views(pairs: Sequence[Pair], like: Pair) -> Any:
    rows, vector = _rows(like[1].shape), _vector(like[0].shape[-1])
    return _tuple_of(len(pairs))._make(_view(pair, rows, vector) for pair in pairs)


def _run(kernel: Any, like: Pair, parts: Any, most_rows: int = 64, idle: bool = False, **arguments: Any) -> None:
    (batch, tokens, heads), size = _rows(like[1].shape), like[0].shape[-1]
    columns = 1 << (size - 1).bit_length()
    height = min(max(_TILE // columns, 1), most_rows)
    plan_of(like[0]).launch(
        kernel,
        (0 if idle else batch * cdiv(tokens, height) * heads,),
        parts=parts,
        tokens=tokens,
        heads=heads,
        **arguments,
        COUNT=len(parts),
        SIZE=size,
        VECTOR=_vector(size),
        ROWS=height,
        COLUMNS=columns,
    )


def forward(*arguments: Any) -> Pair:
    """The merged pair, given the outputs, their LSEs, and the two dtypes that it is to have."""
    *tensors, dtype, lse_dtype = arguments
    parts, like = _paired(tensors), tensors[0]
    merged = like.new_empty(like.shape, dtype=dtype), like.new_empty(like.shape[:-1], dtype=lse_dtype)
    _run(merge_forward, merged, _views(parts, merged), merged=_views([merged], merged)[0], splits=_Splits(1, 0, 0, 1))
    return merged


def _paired(tensors: Sequence[Tensor]) -> list[Pair]:
    return list(zip(tensors, tensors[len(tensors) // 2 :]))


def join_splits(stacked: Pair | None, merged: Pair) -> None:
    """Fills `merged` from float32 parts that are stacked on a first axis. Without any, it only compiles.

    Split-KV has few rows, so a program takes one row, and many splits of it at once.
    """
    (result,), splits = _views([merged], merged), _Splits(0, 0, 0, 16)
    first = _tuple_of(1)(result._replace(x=result.lse))
    if stacked is not None:
        outs, lses = stacked
        first = _views([(outs[0], lses[0])], merged)
        splits = _Splits(outs.shape[0], outs.stride(0) // _vector(outs.shape[-1]), lses.stride(0), splits.AT_ONCE)
    _run(merge_forward, merged, first, most_rows=1, idle=stacked is None, merged=result, splits=splits)


def backward(grad_out: Tensor, grad_lse: Tensor, *tensors: Tensor) -> list[Tensor]:
    """The gradients of the outputs and their LSEs, from those of the merged pair."""
    parts, incoming = _paired(tensors), (grad_out, grad_lse)
    results = [(x.new_empty(x.shape), lse.new_empty(lse.shape)) for x, lse in parts]
    views = _views(parts, incoming), _views(results, incoming), _views([incoming], incoming)
    _run(merge_backward, incoming, views[0], results=views[1], incoming=views[2][0])
    return [pair[at] for at in range(2) for pair in results]
