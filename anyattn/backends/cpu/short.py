"""Packed batches of short sequences, where the cost of each Python call counts and weights are small enough to keep."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyattn.backends import pages
from anyattn.backends.base import Backend
from anyattn.backends.cpu.cut import work
from anyattn.backends.fused.pieces import band
from anyattn.core.call import Attended, Call, Gradients

_LONGEST = 512
# In `work`: what the fused operator spends on a query of one head, and what a sequence's several calls cost here.
_QUERY_WORK, _SEQUENCE_WORK = 2**13, 3 * 2**18
_MOST_CAUSAL_KEYS = 192  # for an average query; beyond, strips skip enough of the square to win
_MOST_WEIGHTS = 4  # kept for the backward, as a multiple of the size of q
_CACHED_BYTES = 2**21
_LEAST_MASS = 2.0**-90  # of a row; above it, the weights that underflow in float32 are too small to count


def serves(call: Call, lengths: list[int]) -> bool:
    # The backward knows nothing of the LSE.
    if call.sinks is not None or call.return_lse or call.stateless or max(lengths) > _LONGEST:
        return False
    (total, heads, size), scores = call.q.shape, sum(length * length for length in lengths)
    small = scores <= _MOST_WEIGHTS * size * total and (call.right is None or scores <= _MOST_CAUSAL_KEYS * total)
    return small and work(call, scores) + _QUERY_WORK * total * heads >= _SEQUENCE_WORK * (len(lengths) + 2)


class Short(Backend):
    """No row has its largest score taken off, which costs a short row as much as exp. `other` serves if one must."""

    def __init__(self, lengths: list[int], other: Backend) -> None:
        self.lengths, self.other = lengths, other

    def forward(self, call: Call) -> Attended:
        heads, kv_heads, factor = call.q.shape[1], call.k.shape[1], call.scale * math.log2(math.e)
        out = pages.huge(call.q.new_empty((*call.q.shape[:2], call.v.shape[2])))
        unused = out.new_empty((), dtype=call.lse_dtype)
        hidden = None if call.right is None else band(-_LONGEST, 0, _LONGEST, call.lse_dtype)[0, 0]
        kept: list[Tensor] = []  # one tensor a sequence, which the allocator finds in pages that are mapped already
        masses: list[Tensor] = []
        for length, (q, k, v), own in zip(self.lengths, self._sequences(call, *call[:3]), self._split(out)):
            weights = torch.baddbmm(unused, _folded(q, kv_heads), k.mT, beta=0, alpha=factor)
            if hidden is not None:
                _folded(weights, heads).add_(hidden[:length, :length])
            mass = weights.exp2_().sum(2, keepdim=True)
            if not masses and not _is_in_range(mass):  # a layer with large scores shows it at once
                return self.other.forward(call)
            own.copy_(_folded(weights.div_(mass).bmm(v), heads))
            masses.append(_folded(mass, heads))
            if call.training:
                kept.append(weights)
        mass = torch.cat(masses, 1)
        return Attended(out, mass.log_()[..., 0].T, kept or None) if _is_in_range(mass) else self.other.forward(call)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if attended.saved is None:
            return self.other.backward(call, attended, grad_out, grad_lse)
        dtype, heads, kv_heads = call.lse_dtype, call.q.shape[1], call.k.shape[1]
        gradients = [pages.huge(x.new_empty(x.shape)) for x in call[:3]]
        unused, sequences = grad_out.new_empty((), dtype=dtype), self._sequences(call, *call[:3], grad_out)
        for weights, (q, k, v, grad), dq, dk, dv in zip(attended.saved, sequences, *map(self._split, gradients)):
            q, grad = _folded(q, kv_heads), _folded(grad, kv_heads)
            dv.copy_(weights.mT.bmm(grad))
            grad = torch.baddbmm(unused, grad, v.mT, beta=0, alpha=call.scale)
            grad = torch._softmax_backward_data(grad, weights, -1, dtype)
            dq.copy_(_folded(grad.bmm(k), heads))
            dk.copy_(grad.mT.bmm(q))
        return Gradients(*gradients)

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        """Each sequence of `[T, H, D]`, as `[H, length, D]`."""
        return x.transpose(0, 1).split_with_sizes(self.lengths, 1)

    def _sequences(self, call: Call, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
        """Each sequence of each tensor, copied when its turn comes. A copy reads memory faster than a product does."""
        sequences, dtype = zip(*map(self._split, tensors)), call.lse_dtype
        if call.q.dtype == dtype and call.q.nbytes < _CACHED_BYTES:
            return sequences
        return ([x.to(dtype, copy=True) for x in own] for own in sequences)


def _is_in_range(mass: Tensor) -> bool:
    least, most = mass.aminmax()
    return least.item() > _LEAST_MASS and most.item() < math.inf


def _folded(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[0] == heads else x.reshape(heads, -1, x.shape[2])
