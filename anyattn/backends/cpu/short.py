"""Short sequences, where the cost of each Python call counts and the weights are small enough to keep.

A call is taken in parts: a packed one sequence by sequence, and a dense one some batch rows at a time.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.backends.common import pages
from anyattn.backends.common.pieces import TRIANGLE, triangle
from anyattn.backends.cpu.cut import shared, work
from anyattn.backends.cpu.thresholds import thresholds
from anyattn.compat import operators
from anyattn.core import dropout
from anyattn.core.call import Attended, Call, Gradients

_QUERY_WORK = 2**13  # in `work`: what the fused operator spends on a query of one head
_MOST_KEYS, _MOST_PLAIN_KEYS = 192, 256  # for an average query; beyond, strips and tiles win
_MOST_KEPT = 4  # for the backward, as a multiple of the size of q
_PART_ELEMENTS = 2**16  # of a dense call's q or scores, for each thread
_CACHED_BYTES = 2**21
_LEAST_MASS = 2.0**-90  # of a row; above it, the weights that underflow in float32 are too small to count
_LOG2_E = math.log2(math.e)


def takes(call: Call, longest: int, keys: float) -> bool:
    """For a call whose average query has this many keys. The backward knows nothing of the LSE."""
    if call.sinks is not None or call.return_lse or call.stateless or longest > TRIANGLE:
        return False
    kept = keys if call.softcap is None else 2 * keys
    most = _MOST_PLAIN_KEYS if call.right is None and call.packing is not None else _MOST_KEYS
    return kept <= _MOST_KEPT * call.q.shape[-1] and keys <= most


def beats_operator(call: Call, lengths: list[int]) -> bool:
    saved = work(call, sum(length * length for length in lengths)) + _QUERY_WORK * call.q.shape[:2].numel()
    extras = (call.right is not None) + (call.q.shape[1] > call.k.shape[1])  # masking and folding add calls
    return saved >= shared(thresholds().part_work) * (len(lengths) * (1 + extras) + 3)


def batch_parts(call: Call) -> list[int]:
    batch, rows, heads, size = call.q.shape
    step = max(1, _PART_ELEMENTS * torch.get_num_threads() // (heads * rows * max(call.k.shape[1], size)))
    return [min(step, batch - first) for first in range(0, batch, step)]


class Short(Backend):
    """No row has its largest score taken off, which costs a short row as much as exp. `other` serves if one must."""

    def __init__(self, call: Call, sizes: list[int], other: Backend) -> None:
        self.sizes, self.other, self.axis = sizes, other, 0 if call.packing is None else 1
        self.hidden = None if call.right is None else triangle(call.lse_dtype)
        # A copy reads memory faster than a product does. Several batch rows are copied anyway, to be folded.
        uncached = call.q.nbytes >= _CACHED_BYTES and (call.packing is not None or max(sizes) == 1)
        self.copies = uncached or call.q.dtype != call.lse_dtype

    def forward(self, call: Call) -> Attended:
        out = pages.huge(call.q.new_empty((*call.q.shape[:-1], call.v.shape[-1])))
        cap, hidden, unused = call.softcap, self.hidden, out.new_empty((), dtype=call.lse_dtype)
        factor = call.scale * (_LOG2_E if cap is None else 2 / cap)
        kept: list[Tensor] = []  # small tensors, which the allocator finds in pages that are mapped already
        masses: list[Tensor] = []
        parts = self._folded(call, *call[:3]), self._split(out), self._parts(call.bias), self._survivors(call)
        for (q, k, v), own, bias, survivors in zip(*parts):
            weights = sigmoid = torch.baddbmm(unused, q, k.mT, beta=0, alpha=factor)
            if cap is not None:  # see `products.LARGEST_CAP`
                weights = sigmoid.sigmoid_().sub(0.5).mul_(2 * cap * _LOG2_E)
            scores = _by_head(weights, own)
            if bias is not None:
                scores.add_(bias, alpha=_LOG2_E)
            if hidden is not None:
                scores.add_(hidden[: own.shape[-2], : k.shape[1]])
            masses.append(mass := scores.exp2_().sum(-1, keepdim=True))
            if len(masses) == 1 < len(self.sizes) and not _is_in_range(mass):  # large scores show at once
                return self.other.forward(call)
            scores.div_(mass)
            left = weights if survivors is None else survivors.view_as(weights).mul_(weights)
            own.copy_(_by_head(left.bmm(v), own))
            if call.training:
                kept += [weights] if cap is None else [weights, sigmoid]
        mass = masses[0] if len(masses) == 1 else torch.cat(masses, self.axis)
        if not _is_in_range(mass):
            return self.other.forward(call)
        return Attended(out, mass.log_().squeeze(-1).mT, kept or None)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if attended.saved is None:
            return self.other.backward(call, attended, grad_out, grad_lse)
        dtype, kept, factor = call.lse_dtype, iter(attended.saved), call.scale * (1 if call.softcap is None else 4)
        gradients, unused = [pages.huge(x.new_empty(x.shape)) for x in call[:3]], grad_out.new_empty((), dtype=dtype)
        dbias = torch.zeros_like(call.bias, dtype=dtype) if call.bias is not None and call.bias_grad else None
        parts = self._folded(call, *call[:3], grad_out), *map(self._split, gradients), self._parts(dbias)
        for (q, k, v, grad), dq, dk, dv, own_dbias, survivors in zip(*parts, self._survivors(call)):
            weights = next(kept)
            left = weights if survivors is None else survivors.view_as(weights) * weights
            dv.copy_(_by_head(left.mT.bmm(grad), dv))
            grad = torch.baddbmm(unused, grad, v.mT, beta=0, alpha=factor)
            if survivors is not None:
                grad.mul_(survivors.view_as(grad))
            grad = operators.softmax_backward(grad, weights, -1, dtype)
            if own_dbias is not None:
                own_dbias.add_(_by_head(grad, dq).sum_to_size(own_dbias.shape), alpha=1 / factor)
            if call.softcap is not None:
                torch.ops.aten.sigmoid_backward.grad_input(grad, next(kept), grad_input=grad)
            dq.copy_(_by_head(grad.bmm(k), dq))
            dk.copy_(_by_head(grad.mT.bmm(q), dk))
        dq, dk, dv = gradients
        return Gradients(dq, dk, dv, None if dbias is None or call.bias is None else dbias.to(call.bias.dtype))

    def _split(self, x: Tensor) -> Sequence[Tensor]:
        """Each part of `[..., tokens, H, D]`, as `[..., H, tokens, D]`."""
        x = x.transpose(-3, -2)
        return (x,) if len(self.sizes) == 1 else x.split_with_sizes(self.sizes, self.axis)

    def _parts(self, bias: Tensor | None) -> Sequence[Tensor | None]:
        return [bias] * len(self.sizes) if bias is None or len(bias) == 1 else bias.split_with_sizes(self.sizes)

    def _survivors(self, call: Call) -> Iterable[Tensor | None]:
        """Dropout's factor for each weight of each part."""
        if call.noise is None:
            return itertools.repeat(None)
        queries, keys, heads = dropout.split_noise(call.noise | 1, call.q, call.k)
        parts = zip(queries.split_with_sizes(self.sizes), keys.split_with_sizes(self.sizes))
        return (dropout.scales(*part, heads, call.dropout, call.lse_dtype) for part in parts)

    def _folded(self, call: Call, *tensors: Tensor) -> Iterable[Sequence[Tensor]]:
        """Each part of q, k and the others as `[batch rows * key heads, rows, D]`, made when its turn comes."""
        parts: Iterable[Sequence[Tensor]] = zip(*map(self._split, tensors))
        if self.copies:
            dtype = call.lse_dtype
            parts = ([x.to(dtype, copy=True) for x in own] for own in parts)
        if call.packing is not None and call.q.shape[1] == call.k.shape[1]:
            return parts
        return ([x.reshape(own[1].shape[:-2].numel(), -1, x.shape[-1]) for x in own] for own in parts)


def _by_head(x: Tensor, like: Tensor) -> Tensor:
    """Undoes the folding."""
    return x if like.dim() == 3 and x.shape[0] == like.shape[0] else x.view(*like.shape[:-1], -1)


def _is_in_range(mass: Tensor) -> bool:
    least, most = mass.aminmax()
    return least.item() > _LEAST_MASS and most.item() < math.inf
