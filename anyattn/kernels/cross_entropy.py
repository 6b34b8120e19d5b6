"""Cross-entropy in one pass each way. `backends.cross_entropy` defines both; ignored rows are never read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv, launch

_Labelling = tuple[float, float, float, int, int]
_VECTOR = 8
_BLOCK = 4096


@triton.jit
def _statistics(
    out: tl.tensor,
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
    """`classes` and the row stride count vectors."""
    row = tl.program_id(0).to(tl.int64)
    classes *= VECTOR
    logits += row * row_stride * VECTOR
    if VECTOR > 1:
        column_stride = 1
    label = tl.load(labels + row).to(tl.int64)
    lse, mass, target = 0.0, 0.0, 0.0
    if label != ignore_index:
        if given_lse is None:
            top, total, summed = -3e38, 0.0, 0.0  # finite, as a whole block may be -inf
            for first in range(0, classes, BLOCK):
                at = first + tl.arange(0, BLOCK)
                z = tl.load(logits + at * column_stride, at < classes, -float("inf")).to(tl.float32) * scale
                if SMOOTHED:
                    summed += tl.sum(tl.where(at < classes, z, 0.0))
                new_top = tl.maximum(top, tl.max(z))
                total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
                top = new_top
            lse = top + tl.log(total)
            mass, target = classes * on_each, summed * on_each
        else:
            lse = tl.load(given_lse + row).to(tl.float32)
        column = label - first_class
        if (column >= 0) & (column < classes):
            mass += on_label
            target += on_label * scale * tl.load(logits + column * column_stride).to(tl.float32)
    rows = tl.num_programs(0)
    tl.store(out + row, lse)
    tl.store(out + row + rows, mass)
    tl.store(out + row + rows + rows, target)


@triton.jit
def _gradient(
    out: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    mass: tl.tensor,
    grad_stride: tl.int64,
    out_row_stride: tl.int64,
    out_column_stride: tl.int64,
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
) -> None:
    classes *= VECTOR
    strips = tl.cdiv(classes, BLOCK)
    row = (tl.program_id(0) // strips).to(tl.int64)
    at = tl.program_id(0) % strips * BLOCK + tl.arange(0, BLOCK)
    if VECTOR > 1:
        column_stride, out_column_stride = 1, 1
    label = tl.load(labels + row).to(tl.int64)
    counts = label != ignore_index
    z = tl.load(logits + row * row_stride * VECTOR + at * column_stride, (at < classes) & counts, 0).to(tl.float32)
    weights = tl.exp(z * scale - tl.load(lse + row)) * tl.load(mass + row)
    weights -= tl.where(at == label - first_class, on_label + on_each, on_each)
    result = tl.where(counts, weights * (tl.load(grad + row * grad_stride) * scale), 0.0)
    tl.store(out + row * out_row_stride * VECTOR + at * out_column_stride, result, at < classes)


def _vector(*tensors: Tensor) -> int:
    return _VECTOR if all(x.stride(1) == 1 and (x.shape[1] | x.stride(0)) % _VECTOR == 0 for x in tensors) else 1


def statistics(logits: Tensor, labels: Tensor, lse: Tensor | None, how: _Labelling) -> Tensor:
    """logits: `[N, V]` -> float32 `[3, N]`: lse, mass and target."""
    (rows, classes), vector = logits.shape, _vector(logits)
    out = logits.new_empty((3, rows), dtype=torch.float32)
    launch(
        _statistics, logits.device, (rows,), out, logits, labels.contiguous(),
        None if lse is None else lse.contiguous(), classes // vector, logits.stride(0) // vector, logits.stride(1),
        *how, VECTOR=vector, BLOCK=2 * _BLOCK, SMOOTHED=how[2] > 0, num_warps=8,
    )  # fmt: skip
    return out


def gradient(
    out: Tensor, logits: Tensor, labels: Tensor, grad: Tensor, lse: Tensor, mass: Tensor, how: _Labelling
) -> None:
    """Writes the logits' gradient to `out`, which may be the logits."""
    (rows, classes), vector = logits.shape, _vector(logits, out)
    launch(
        _gradient, logits.device, (rows * cdiv(classes, _BLOCK),), out, logits, labels.contiguous(), grad, lse, mass,
        grad.stride(0), out.stride(0) // vector, out.stride(1), classes // vector, logits.stride(0) // vector,
        logits.stride(1), *how, VECTOR=vector, BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
