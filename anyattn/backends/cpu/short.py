"""Packed batches of short sequences, where the cost of each Python call counts and weights are small enough to keep."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyattn.backends import pages
from anyattn.backends.cpu.lengths import LONGEST, plain_lengths
from anyattn.backends.fused.pieces import band
from anyattn.core.call import Attended, Call, Gradients

_ENOUGH_TOKENS, _ENOUGH_ELEMENTS = 24, 6144  # of k in an average sequence: either repays its several calls
_MOST_CAUSAL_KEYS = 192  # for an average query; beyond, strips skip enough of the square to win
_MOST_WEIGHTS = 4  # kept for the backward, as a multiple of the size of q
_CACHED_BYTES = 2**21
_LEAST_MASS = 2.0**-90  # of a row; above it, the weights that underflow in float32 are too small to count


def serves(call: Call) -> bool:
    # The backward knows nothing of the LSE.
    if call.sinks is not None or call.return_lse or call.stateless or not (lengths := plain_lengths(call)):
        return False
    total, _, size = call.q.shape
    keys = sum(length * length for length in lengths) / total
    small = keys <= _MOST_WEIGHTS * size and (call.right is None or keys <= _MOST_CAUSAL_KEYS)
    return small and (total >= _ENOUGH_TOKENS * len(lengths) or call.k.numel() >= _ENOUGH_ELEMENTS * len(lengths))


def forward(call: Call) -> Attended | None:
    """No row has its largest score taken off, which costs a short row as much as exp. None if one needed that."""
    dtype, heads, kv_heads = call.lse_dtype, call.q.shape[1], call.k.shape[1]
    out = pages.huge(call.q.new_empty((*call.q.shape[:2], call.v.shape[2])))
    hidden = None if call.right is None else band(-LONGEST, 0, LONGEST, dtype)[0, 0]
    sizes = [heads * length * length for length in plain_lengths(call)]
    kept = pages.huge(out.new_empty(sum(sizes) if call.training else max(sizes), dtype=dtype))
    places = kept.split_with_sizes(sizes) if call.training else [kept[:size] for size in sizes]
    masses: list[Tensor] = []
    for place, (q, k, v), own in zip(places, _sequences(call, *call[:3]), _split(call, out)):
        length = q.shape[1]
        weights = place.view(kv_heads, -1, length)
        weights.baddbmm_(_folded(q, kv_heads), k.mT, beta=0, alpha=call.scale * math.log2(math.e))
        if hidden is not None:
            _folded(weights, heads).add_(hidden[:length, :length])
        mass = weights.exp2_().sum(2, keepdim=True)
        if not masses and not _is_in_range(mass):  # a layer with large scores shows it at once
            return None
        own.copy_(_folded(weights.div_(mass).bmm(v), heads))
        masses.append(_folded(mass, heads))
    mass = torch.cat(masses, 1)
    return Attended(out, mass.log_()[..., 0].T, [kept] if call.training else None) if _is_in_range(mass) else None


def backward(call: Call, kept: Tensor, grad_out: Tensor) -> Gradients:
    dtype, heads, kv_heads = call.lse_dtype, call.q.shape[1], call.k.shape[1]
    gradients = [pages.huge(x.new_empty(x.shape)) for x in call[:3]]
    unused = grad_out.new_zeros((), dtype=dtype)
    places = kept.split_with_sizes([heads * length * length for length in plain_lengths(call)])
    sequences = _sequences(call, *call[:3], grad_out)
    for place, (q, k, v, grad), dq, dk, dv in zip(places, sequences, *(_split(call, x) for x in gradients)):
        weights, q, grad = place.view(kv_heads, -1, q.shape[1]), _folded(q, kv_heads), _folded(grad, kv_heads)
        dv.copy_(weights.mT.bmm(grad))
        grad = torch.baddbmm(unused, grad, v.mT, beta=0, alpha=call.scale)
        grad = torch._softmax_backward_data(grad, weights, -1, dtype)
        dq.copy_(_folded(grad.bmm(k), heads))
        dk.copy_(grad.mT.bmm(q))
    return Gradients(*gradients)


def _is_in_range(mass: Tensor) -> bool:
    least, most = mass.aminmax()
    return least.item() > _LEAST_MASS and most.item() < math.inf


def _split(call: Call, x: Tensor) -> Sequence[Tensor]:
    """Each sequence of `[T, H, D]`, as `[H, length, D]`."""
    return x.transpose(0, 1).split_with_sizes(plain_lengths(call), 1)


def _sequences(call: Call, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Each sequence of each tensor, copied when its turn comes. A copy reads memory faster than a product does."""
    sequences, dtype = zip(*(_split(call, x) for x in tensors)), call.lse_dtype
    if call.q.dtype == dtype and call.q.nbytes < _CACHED_BYTES:
        return sequences
    return ([x.to(dtype, copy=True) for x in own] for own in sequences)


def _folded(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[0] == heads else x.reshape(heads, -1, x.shape[2])
