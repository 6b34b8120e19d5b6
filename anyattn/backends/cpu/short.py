"""Packed batches of short sequences, where the cost of each Python call counts and weights are small enough to keep."""

from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.fused.pieces import GATHERED, triangle
from anyattn.core.call import Attended, Call, Gradients

_LONGEST = 512
_MOST_WEIGHTS = 4  # kept for the backward, as a multiple of the size of q


def serves(call: Call) -> bool:
    packing = call.packing
    if packing is None or packing is not call.kv_packing or packing.groups is not None or call.left is not None:
        return False
    if call.right or call.softcap or call.alibi_slopes is not None or call.sinks is not None:
        return False
    # The backward knows nothing of the LSE, and the choice of this path depends on a sequence's neighbours.
    if call.return_lse or call.stateless or call.deterministic or packing.max_length > _LONGEST:
        return False
    lengths, (total, heads, size) = _lengths(call), call.q.shape
    worth_a_call = total * heads * size > GATHERED // 2 * len(lengths)
    small = sum(length * length for length in lengths) <= _MOST_WEIGHTS * total * size
    return worth_a_call and small and sum(lengths) == total == len(call.k)


def forward(call: Call) -> Attended | None:
    """None if a sequence's first key has too little weight to tell the LSE from."""
    dtype, heads, kv_heads = call.lse_dtype, call.q.shape[1], call.k.shape[1]
    out = call.q.new_empty((*call.q.shape[:2], call.v.shape[2]))
    hidden = None if call.right is None else triangle(dtype, _LONGEST)[0, 0]
    first_scores, first_weights, kept = [], [], []
    unused = out.new_zeros((), dtype=dtype)
    for q, k, v, own in _split(call, *(x.to(dtype) for x in call[:3]), out):
        length = q.shape[1]
        scores = torch.baddbmm(unused, _folded(q, kv_heads), k.mT, beta=0, alpha=call.scale)
        if hidden is not None:
            scores.view(heads, length, length).add_(hidden[:length, :length])
        weights = scores.softmax(-1)
        own.copy_(_folded(weights.bmm(v), heads))
        first_scores.append(scores.as_strided((heads, length), (length * length, length)).clone())
        first_weights.append(weights.as_strided((heads, length), (length * length, length)).clone())
        if call.training:
            kept.append(weights)
    shares = torch.cat(first_weights, 1)
    if shares.min() < torch.finfo(dtype).tiny:
        return None
    return Attended(out, torch.cat(first_scores, 1).sub_(shares.log_()).T, kept or None)


def backward(call: Call, kept: list[Tensor], grad_out: Tensor) -> Gradients:
    dtype, heads, kv_heads = call.lse_dtype, call.q.shape[1], call.k.shape[1]
    gradients = [x.new_empty(x.shape) for x in call[:3]]
    unused = grad_out.new_zeros((), dtype=dtype)
    sequences = _split(call, *(x.to(dtype) for x in (*call[:3], grad_out)), *gradients)
    for weights, (q, k, v, grad, dq, dk, dv) in zip(kept, sequences):
        q, grad = _folded(q, kv_heads), _folded(grad, kv_heads)
        dv.copy_(weights.mT.bmm(grad))
        grad = torch.baddbmm(unused, grad, v.mT, beta=0, alpha=call.scale)
        grad = torch._softmax_backward_data(grad, weights, -1, dtype)
        dq.copy_(_folded(grad.bmm(k), heads))
        dk.copy_(grad.mT.bmm(q))
    return Gradients(*gradients)


def _lengths(call: Call) -> list[int]:
    packing = call.packing
    assert packing is not None
    return packing.cached("filled_lengths", lambda: [length for length in packing.lengths.tolist() if length])


def _split(call: Call, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each sequence of each `[T, H, D]`, as `[H, length, D]`."""
    return zip(*(x.transpose(0, 1).split_with_sizes(_lengths(call), 1) for x in tensors))


def _folded(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[0] == heads else x.reshape(heads, -1, x.shape[2])
