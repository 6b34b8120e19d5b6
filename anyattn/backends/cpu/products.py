"""A piece as batched matrix products on the CPU, in place and in tiles that stay in cache.

It does what the fused operator cannot: a soft cap, and a mask's gradient.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.fused.piecewise import Operands
from anyattn.core.call import Attended, Gradients

# A capped score is computed as `2 * cap * sigmoid(2 * s / cap)`, which is `cap` too high and several times faster
# than tanh. Its rounding error grows with the cap.
LARGEST_CAP = 128.0

_TILE_SCORES = 2**19  # for each thread
_TILE_ROWS = 256

Tile = tuple[slice, slice, slice]  # batch rows, heads and queries


def forward(operands: Operands) -> Attended:
    out, lse = torch.empty_like(operands.q), operands.q.new_empty(operands.q.shape[:3])
    for tile in _tiles(operands):
        out[tile], lse[tile], _ = _attend(_part(operands, tile))
    return Attended(out, lse)


def backward(operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
    dq, dk, dv = torch.empty_like(operands.q), *(x.new_zeros(x.shape) for x in operands[1:3])
    for tile in _tiles(operands):
        part = _differentiate(_part(operands, tile), Attended(attended.out[tile], attended.lse[tile]), grad_out[tile])
        dq[tile] = part.q
        dk[tile[:2]].add_(part.k)
        dv[tile[:2]].add_(part.v)
    return Gradients(dq, dk, dv)


def _tiles(operands: Operands) -> Iterator[Tile]:
    (batch, heads, rows, _), keys = operands.q.shape, operands.k.shape[2]
    budget = _TILE_SCORES * torch.get_num_threads()
    height = min(rows, max(_TILE_ROWS, budget // keys))
    steps = budget // (heads * height * keys), budget // (height * keys), height
    spans = (
        [slice(first, first + max(step, 1)) for first in range(0, size, max(step, 1))]
        for size, step in zip((batch, heads, rows), steps)
    )
    return itertools.product(*spans)  # type: ignore[return-value]


def _part(operands: Operands, tile: Tile) -> Operands:
    mask, grad_mask = (
        None if x is None else x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, tile))]
        for x in (operands.mask, operands.grad_mask)
    )
    q, k, v = operands.q[tile], operands.k[tile[:2]], operands.v[tile[:2]]
    return operands._replace(q=q, k=k, v=v, mask=mask, grad_mask=grad_mask)


def _scores(operands: Operands, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """`[b * heads, rows, keys]`, and the sigmoid of the soft cap."""
    cap, sigmoid = operands.softcap, None
    scores = q.new_empty((q.shape[0], q.shape[1], k.shape[1]))
    scores.baddbmm_(q, k.mT, beta=0, alpha=operands.scale * (1 if cap is None else 2 / cap))
    if cap is not None:
        sigmoid = scores.sigmoid_()
        scores = sigmoid * (2 * cap)
    if operands.mask is not None:
        scores.view(*operands.q.shape[:3], -1).add_(operands.mask)
    return scores, sigmoid


def _attend(operands: Operands) -> Attended:
    q, k, v = (x.flatten(0, 1) for x in operands[:3])
    scores, _ = _scores(operands, q, k)
    weights, top = scores.softmax(-1), scores.amax(-1)
    if top.isneginf().any():
        weights.masked_fill_(top.isneginf()[..., None], 0)
    lse = top - weights.amax(-1).clamp_(min=torch.finfo(top.dtype).tiny).log_() - (operands.softcap or 0)
    shape = operands.q.shape
    return Attended(weights.bmm(v).view(shape), lse.view(shape[:3]))


def _differentiate(operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
    q, k, v, grad_out = (x.flatten(0, 1) for x in (*operands[:3], grad_out))
    scores, sigmoid = _scores(operands, q, k)
    lse = attended.lse.flatten(0, 1)[..., None] + (operands.softcap or 0)
    weights = scores.sub_(lse).mul_(math.log2(math.e)).exp2_()  # several times faster than exp on some processors
    delta = (attended.out.flatten(0, 1) * grad_out).sum(-1, keepdim=True)
    grad = grad_out.bmm(v.mT).sub_(delta).mul_(weights)
    if (grad_mask := operands.grad_mask) is not None:
        grad_mask += grad.view(*operands.q.shape[:3], -1).sum_to_size(grad_mask.shape)
    scale = operands.scale
    if sigmoid is not None:
        grad, scale = torch.ops.aten.sigmoid_backward.grad_input(grad, sigmoid, grad_input=grad), 4 * scale
    dq = torch.baddbmm(delta, grad, k, beta=0, alpha=scale)
    dk = k.new_empty(k.shape).baddbmm_(grad.mT, q, beta=0, alpha=scale)
    keys = operands.k.shape
    return Gradients(dq.view(operands.q.shape), dk.view(keys), weights.mT.bmm(grad_out).view(keys))
