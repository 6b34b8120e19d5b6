"""A piece as matrix products on the CPU, tile by tile and in place.

It does what the fused operator cannot: a soft cap, a mask's gradient, and oneDNN's products.
Tiles are `[batch rows * key heads, group * queries, keys]`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.common import pages
from anyattn.backends.common.exponential import exp_
from anyattn.backends.common.pieces import band
from anyattn.backends.common.piecewise import Operands
from anyattn.backends.cpu import tiles
from anyattn.core.call import Attended, Gradients

# A capped score is computed as `2 * cap * sigmoid(2 * s / cap)`, which is `cap` too high and several times faster
# than tanh. Its rounding error grows with the cap.
LARGEST_CAP = 128.0

Queries = tuple[slice, slice, slice]  # batch rows, heads and tokens
Tiles = list[tuple[slice, tiles.Product]]


def forward(operands: Operands) -> Attended:
    out, lse = pages.huge(torch.empty_like(operands.q)), operands.q.new_empty((*operands.q.shape[:3], 1))
    for _, k, v, strips in _key_heads(operands):
        for queries, own in strips:
            total, top, mass = _attend(operands, queries, own, k, v)
            lse[queries] = _by_head(top.add_(mass.log()), queries)
            # The largest weight is 1, so only a row with no key has less mass.
            torch.div(_by_head(total, queries), _by_head(mass.clamp_(min=1), queries), out=out[queries])
    return Attended(out, lse[..., 0] - (operands.softcap or 0))


def _attend(operands: Operands, queries: Queries, own: Tiles, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A strip's weighted sum of values, the score that its weights are relative to, and their sum."""
    q, so_far = _scaled(operands, queries, len(k)), None
    for keys, product in own:
        scores, _ = _scores(operands, product(q, k[:, keys].mT), queries, keys)
        top = scores.amax(2, keepdim=True).clamp_(min=torch.finfo(q.dtype).min if so_far is None else so_far[1])
        weights = exp_(scores.sub_(top))
        total, mass = product(weights, v[:, keys]), weights.sum(2, keepdim=True)
        if so_far is not None:
            fade = so_far[1].sub_(top).exp_()
            total.addcmul_(so_far[0], fade)
            mass.addcmul_(so_far[2], fade)
        so_far = total, top, mass
    assert so_far is not None
    return so_far


def backward(operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
    dq, dk, dv = (pages.huge(torch.empty_like(x)) for x in operands[:3])
    cap, grad_mask = operands.softcap, operands.grad_mask
    lses = attended.lse + (cap or 0)
    for heads, k, v, strips in _key_heads(operands):
        # These two are transposed, since oneDNN would copy a transposed tile on the left of a product.
        own_dk, own_dv = k.new_zeros(k.mT.shape), v.new_zeros(v.mT.shape)
        for queries, own in strips:
            q, grad, total = _scaled(operands, queries, len(k)), grad_out[queries].contiguous(), None
            delta = (grad * attended.out[queries]).sum(3).reshape(len(k), -1, 1)
            grad, lse = grad.view(len(k), -1, v.shape[2]), lses[queries].reshape(delta.shape)
            for keys, product in own:
                own_k = k[:, keys]
                scores, sigmoid = _scores(operands, product(q, own_k.mT), queries, keys)
                weights = exp_(scores.sub_(lse))
                own_dv[..., keys].add_(product(grad.mT, weights))
                ds = product(grad, v[:, keys].mT).sub_(delta).mul_(weights)
                if grad_mask is not None:
                    part = _part(grad_mask, queries, keys)
                    part += _by_head(ds, queries).sum_to_size(part.shape)
                if sigmoid is not None:
                    torch.ops.aten.sigmoid_backward.grad_input(ds, sigmoid, grad_input=ds)
                own_dk[..., keys].add_(product(q.mT, ds), alpha=2 * cap if cap else 1)
                total = product(ds, own_k) if total is None else total.add_(product(ds, own_k))
            assert total is not None
            torch.mul(_by_head(total, queries), operands.scale * (4 if cap else 1), out=dq[queries])
        for whole, summed in ((dk[heads], own_dk), (dv[heads], own_dv)):
            whole.copy_(summed.mT.view(whole.shape))
    return Gradients(dq, dk, dv)


def _key_heads(
    operands: Operands,
) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor, Iterator[tuple[Queries, Tiles]]]]:
    """The key heads that are taken at once: their index, their k and v, and their queries' strips."""
    strips, group = tiles.strips(operands), operands.q.shape[1] // operands.k.shape[1]
    for index in tiles.head_spans(operands, strips[0]):
        heads = slice(index[1].start * group, index[1].stop * group)
        k, v = operands.k[index].flatten(0, 1), operands.v[index].flatten(0, 1)
        if strips[0].regular or len(strips) > 1:
            k, v = k.contiguous(), v.contiguous()
        yield index, k, v, (((index[0], heads, strip.rows), strip.tiles()) for strip in strips)


def _scaled(operands: Operands, queries: Queries, count: int) -> Tensor:
    q, factor = operands.q[queries], operands.scale * (2 / operands.softcap if operands.softcap else 1)
    return torch.mul(q, factor, out=q.new_empty(q.shape)).view(count, -1, q.shape[3])


def _scores(operands: Operands, products: Tensor, queries: Queries, keys: slice) -> tuple[Tensor, Tensor | None]:
    """A tile's scores, and the sigmoid of the soft cap. It overwrites `products`."""
    scores, sigmoid, rows = products, None, queries[2]
    if operands.softcap is not None:
        sigmoid = products.sigmoid_()
        scores = sigmoid * (2 * operands.softcap)
    if operands.mask is not None:
        _by_head(scores, queries).add_(_part(operands.mask, queries, keys))
    elif operands.causal and keys.stop > rows.start:
        first, hidden = max(rows.start, keys.start), band(-tiles.TILE_ROWS, 0, tiles.TILE_ROWS, scores.dtype)
        hidden = hidden[..., : rows.stop - rows.start, first - rows.start : keys.stop - rows.start]
        _by_head(scores, queries)[..., first - keys.start :].add_(hidden)
    return scores, sigmoid


def _by_head(x: Tensor, queries: Queries) -> Tensor:
    batch, heads, rows = queries
    return x.view(batch.stop - batch.start, heads.stop - heads.start, rows.stop - rows.start, -1)


def _part(x: Tensor, queries: Queries, keys: slice) -> Tensor:
    """A view of a tile's part of a tensor that broadcasts to the scores."""
    return x[tuple(slice(None) if size == 1 else span for size, span in zip(x.shape, (*queries, keys)))]
