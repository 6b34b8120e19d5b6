"""Packed self-attention, full or causal, in a few launches of the efficient operator whatever the sequences' number.

The operator takes offsets, but not with dropout: its forward then draws the same numbers for every head and sequence,
and its backward draws others. Its scratch also grows with the sequences' number times the longest. In both cases
sequences of like lengths are gathered into padded batches instead.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn.backends.common.flash_family import extended
from anyattn.backends.common.torch_gpu import GRID_LIMIT, dense, is_rocm
from anyattn.backends.efficient import operator
from anyattn.backends.efficient.operator import MOST_DROPOUT_SCORES, Launch
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.packing import Packing
from anyattn.core.positions import locate

_MOST_SPREAD = 8  # the longest sequence over the mean, up to which offsets are used
_FREE_PADDING = 4096  # tokens, which cost less than one more launch


def serves(call: Call) -> bool:
    """A deterministic sequence's bits must not depend on the others, so each takes a launch of its own elsewhere."""
    packing = call.packing
    if packing is None or packing is not call.kv_packing or call.ranges is not None or call.deterministic:
        return False
    return call.left is None and not call.right and call.alibi_slopes is None and packing.host_offsets[-1] > 0


def attend(call: Call) -> Attended:
    layout = _layout(call)
    results = [operator.forward(call, launch) for launch in layout.launches(call)]
    out = layout.joined([x.out for x in results], call.q)
    lse = layout.joined_lse([x.lse for x in results], call.q)
    return Attended(out, lse, [state for x in results for state in x.saved or ()] or None)


def differentiate(call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
    layout, states = _layout(call), attended.saved or ()
    parts = zip(layout.launches(call), layout.split(attended.out), layout.split_lse(attended.lse))
    gradients = [
        operator.backward(call, launch, Attended(out, lse, states[2 * n : 2 * n + 2]), grad)
        for n, ((launch, out, lse), grad) in enumerate(zip(parts, layout.split_gradient(grad_out)))
    ]
    dq, dk, dv = (layout.joined([*parts], x) for parts, x in zip(zip(*gradients), (call.q, call.k, call.v)))
    if call.k.shape[1] < call.q.shape[1]:
        dk, dv = (x.unflatten(1, (call.k.shape[1], -1)).sum(2) for x in (dk, dv))
    return Gradients(dq, dk, dv)


def _layout(call: Call) -> "_Offsets | _Padded":
    packing, heads = call.packing, call.q.shape[1]
    assert packing is not None
    even = packing.count * packing.max_length <= _MOST_SPREAD * packing.host_offsets[-1]
    if even and not call.dropout and not is_rocm():  # ROCm's builds differ on the LSE's layout with offsets
        return packing.cached("efficient offsets", lambda: _Offsets(packing))
    return packing.cached(("efficient batches", heads, call.q.dtype), lambda: _Padded(packing, heads, call.q.dtype))


def _operands(call: Call) -> Iterator[Tensor]:
    group = call.q.shape[1] // call.k.shape[1]
    yield call.q
    yield from (x if group == 1 else x.repeat_interleave(group, 1) for x in (call.k, call.v))


class _Offsets:
    """One launch on the tokens as they lie. Only its LSE is padded, to `[sequences, H, longest]`."""

    def __init__(self, packing: Packing) -> None:
        self.offsets, self.total, self.longest = packing.cu_seqlens, packing.host_offsets[-1], packing.max_length
        self.sequence, self.position = locate(self.offsets, self.total)

    def launches(self, call: Call) -> list[Launch]:
        q, k, v = (dense(x[None, : self.total]) for x in _operands(call))  # its backward strides in 32 bits
        return [Launch(q, k, v, call.right == 0, offsets=self.offsets, longest=self.longest)]

    def split(self, x: Tensor) -> list[Tensor]:
        return [x[None, : self.total]]

    split_gradient = split

    def split_lse(self, lse: Tensor) -> list[Tensor]:
        padded = lse.new_full((len(self.offsets) - 1, lse.shape[1], self.longest), math.inf)
        padded[self.sequence, :, self.position] = lse[: self.total]
        return [padded]

    def joined(self, parts: list[Tensor], like: Tensor) -> Tensor:
        return extended(parts[0][0], like)

    def joined_lse(self, parts: list[Tensor], like: Tensor) -> Tensor:
        return extended(parts[0][self.sequence, :, self.position], like, -math.inf)


class _Span(NamedTuple):
    length: int
    start: int


class _Padded:
    """Batches of sequences of like lengths. A row is filled up with its own last token, so no NaN crosses over."""

    def __init__(self, packing: Packing, heads: int, dtype: torch.dtype) -> None:
        offsets, tokens, real = packing.host_offsets, [], []
        self.shapes = []
        for batch in _batches([_Span(end - start, start) for start, end in pairwise(offsets)], heads):
            lengths, starts = torch.tensor(batch, device="cpu").split(1, 1)
            places = torch.arange(batch[0].length, device="cpu")
            tokens.append((starts + places.minimum(lengths - 1)).flatten())
            real.append((places < lengths).flatten())
            self.shapes.append((len(batch), batch[0].length))
        is_real, token = torch.cat(real), torch.cat(tokens)
        slot = torch.empty(offsets[-1], dtype=torch.int64, device="cpu")
        slot[token[is_real]] = is_real.nonzero()[:, 0]
        self.token, self.slot, self.is_real = (x.to(packing.device) for x in (token, slot, is_real))
        masks = self._batched(self.is_real.to(dtype).log())
        self.masks = [None if own.all() else mask[:, None, None] for own, mask in zip(real, masks)]

    def launches(self, call: Call) -> list[Launch]:
        causal = call.right == 0  # then only padding sees padding
        parts = zip(*map(self.split, _operands(call)), self.masks)
        return [Launch(q, k, v, causal, None if causal else mask) for q, k, v, mask in parts]

    def split(self, x: Tensor) -> list[Tensor]:
        return self._batched(x.index_select(0, self.token))

    def split_gradient(self, grad_out: Tensor) -> list[Tensor]:
        return self._batched(torch.where(self.is_real[:, None, None], grad_out.index_select(0, self.token), 0))

    def split_lse(self, lse: Tensor) -> list[Tensor]:
        return [x.mT for x in self.split(lse)]

    def joined(self, parts: list[Tensor], like: Tensor, outside: float = 0) -> Tensor:
        flat = [x.flatten(0, 1) for x in parts]
        return extended((flat[0] if len(flat) == 1 else torch.cat(flat)).index_select(0, self.slot), like, outside)

    def joined_lse(self, parts: list[Tensor], like: Tensor) -> Tensor:
        return self.joined([x.mT for x in parts], like, -math.inf)

    def _batched(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes([math.prod(shape) for shape in self.shapes])
        return [x.unflatten(0, shape) for x, shape in zip(parts, self.shapes)]


def _batches(spans: list[_Span], heads: int) -> Iterator[list[_Span]]:
    """Longest first. A sequence joins a batch while it fills half its row, or the batch holds little padding."""
    batch: list[_Span] = []
    padding = 0
    for span in sorted((span for span in spans if span.length), reverse=True):
        width = batch[0].length if batch else span.length
        padding += width - span.length
        is_full = len(batch) == GRID_LIMIT or (len(batch) + 1) * heads * width**2 > MOST_DROPOUT_SCORES
        if batch and (is_full or (2 * span.length < width and padding > _FREE_PADDING)):
            yield batch
            batch, padding = [], 0
        batch.append(span)
    yield batch
