"""Cross-entropy in one pass each way. `ops.cross_entropy` defines both; ignored rows are never read.

Vocabularies such as 50,257 leave rows unaligned, so a row is read as a body of whole vectors and its two short edges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of

_LABELLING = "scale", "on_label", "on_each", "ignore_index", "first_class"  # the fields of `how`
_VECTOR = 8
_BLOCK = 4096


@triton.jit
def _split(start: tl.tensor, classes: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """For a row at element `start`: the body's first class and size, and the edges' classes with which are real."""
    head = tl.minimum(-start & (VECTOR - 1), classes).to(tl.int32)
    body = (classes - head) // VECTOR * VECTOR
    lane = tl.arange(0, 2 * VECTOR)
    edges = tl.where(lane < head, lane, lane + body)
    return head, body, edges, edges < classes


@triton.jit
def _body(base: tl.tensor, start: tl.tensor, at: tl.tensor, stride: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return base + tl.cdiv(start, VECTOR) * VECTOR + (at * stride if VECTOR == 1 else at)


@triton.jit
def _statistics(
    out: tl.tensor,
    losses: tl.tensor,
    z_losses: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    given_lse: tl.tensor,
    classes: tl.tensor,
    row_stride: tl.int64,
    column_stride: tl.int64,
    scale: tl.tensor,
    on_label: tl.tensor,
    on_each: tl.tensor,
    ignore_index: tl.int64,
    first_class: tl.int64,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    SMOOTHED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, label = row * row_stride, tl.load(labels + row).to(tl.int64)
    lse, mass, target = 0.0, 0.0, 0.0
    if label != ignore_index:
        if given_lse is None:
            _, body, edges, real = _split(start, classes, VECTOR)
            ends = tl.load(logits + start + edges, real, -float("inf")).to(tl.float32) * scale
            row_max = tl.maximum(tl.max(ends), -3e38)  # finite, as a whole block may be -inf
            row_sum, summed = tl.sum(tl.exp(ends - row_max)), tl.sum(tl.where(real, ends, 0.0)) if SMOOTHED else 0.0
            for first in range(0, body, BLOCK):
                at = first + tl.arange(0, BLOCK)
                z = (
                    tl.load(_body(logits, start, at, column_stride, VECTOR), at < body, -float("inf")).to(tl.float32)
                    * scale
                )
                if SMOOTHED:
                    summed += tl.sum(tl.where(at < body, z, 0.0))
                new_max = tl.maximum(row_max, tl.max(z))
                row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(z - new_max))
                row_max = new_max
            lse, mass, target = row_max + tl.log(row_sum), classes * on_each, summed * on_each
        else:
            lse = tl.load(given_lse + row).to(tl.float32)
        column = label - first_class
        if (column >= 0) & (column < classes):
            mass += on_label
            target += on_label * scale * tl.load(logits + start + column * column_stride).to(tl.float32)
    rows = tl.num_programs(0)
    tl.store(out + row, lse)
    tl.store(out + row + rows, mass)
    tl.store(out + row + rows + rows, target)
    tl.store(losses + row, mass * lse - target)
    tl.store(z_losses + row, 0.0)


@triton.jit
def _write_gradient(out: tl.tensor, logits: tl.tensor, real: tl.tensor, is_label: tl.tensor, of_row: tl.tuple) -> None:
    counts, grad, lse, mass, scale, on_label, on_each = of_row
    z = tl.load(logits, real & counts, 0).to(tl.float32) * scale
    weights = tl.exp(z - lse) * mass - tl.where(is_label, on_label + on_each, on_each)
    tl.store(out, tl.where(counts, weights * (grad * scale), 0.0), real)


@triton.jit
def _gradient(
    out: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    mass: tl.tensor,
    classes: tl.tensor,
    grad_stride: tl.int64,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    scale: tl.tensor,
    on_label: tl.tensor,
    on_each: tl.tensor,
    ignore_index: tl.int64,
    first_class: tl.int64,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    strips = tl.cdiv(classes, BLOCK)
    row, strip = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips
    start, out_start, label = row * row_stride, row * out_row_stride, tl.load(labels + row).to(tl.int64)
    of_row = (
        label != ignore_index,
        tl.load(grad + row * grad_stride),
        tl.load(lse + row),
        tl.load(mass + row),
        scale,
        on_label,
        on_each,
    )
    head, body, edges, real = _split(start, classes, VECTOR)
    at, column = strip * BLOCK + tl.arange(0, BLOCK), label - first_class
    target, source = (
        _body(out, out_start, at, out_column_stride, VECTOR),
        _body(logits, start, at, column_stride, VECTOR),
    )
    _write_gradient(target, source, at < body, at == column - head, of_row)
    if strip == 0:
        _write_gradient(out + out_start + edges, logits + start + edges, real, edges == column, of_row)


def statistics(logits: Tensor, labels: Tensor, lse: Tensor | None, *how: float) -> tuple[Tensor, Tensor, Tensor]:
    """logits: `[N, V]` -> float32 `[3, N]`: lse, mass and target; and the losses and z-losses without a z-loss."""
    (rows, classes), vector = logits.shape, _VECTOR if logits.stride(1) == 1 else 1
    out = logits.new_empty((3, rows), dtype=torch.float32)
    losses, z_losses = out.new_empty(rows), out.new_empty(rows)
    plan_of(logits).launch(
        _statistics, (rows,), out=out, losses=losses, z_losses=z_losses, logits=logits, labels=labels.contiguous(),
        given_lse=None if lse is None else lse.contiguous(), classes=classes, row_stride=logits.stride(0),
        column_stride=logits.stride(1), **dict(zip(_LABELLING, how)),
        VECTOR=vector, BLOCK=2 * _BLOCK, SMOOTHED=how[2] > 0, num_warps=8,
    )  # fmt: skip
    return out, losses, z_losses


def gradient(out: Tensor, logits: Tensor, labels: Tensor, grad: Tensor, statistics: Tensor, *how: float) -> None:
    """Writes the logits' gradient to `out`, which may be the logits."""
    (rows, classes), statistics = logits.shape, statistics.contiguous()
    alike = out.stride(1) == logits.stride(1) == 1 and (out.stride(0) - logits.stride(0)) % _VECTOR == 0
    plan_of(logits).launch(
        _gradient, (rows * cdiv(classes, _BLOCK),), out=out, logits=logits, labels=labels.contiguous(), grad=grad,
        lse=statistics[0], mass=statistics[1], classes=classes, grad_stride=grad.stride(0),
        out_row_stride=out.stride(0), out_column_stride=out.stride(1), row_stride=logits.stride(0),
        column_stride=logits.stride(1), **dict(zip(_LABELLING, how)),
        VECTOR=_VECTOR if alike else 1, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
