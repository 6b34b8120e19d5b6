"""Calls that the fused operator takes uncut. Handling a small one as pieces would cost as much as its arithmetic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.pieces import triangle
from anyattn.backends.cpu import flash
from anyattn.backends.cpu.large_logits import CheckedOperator
from anyattn.core.call import Attended, Call, Gradients


class Dense(CheckedOperator):
    """One call of the operator, in `dtype`. The mask, if any, shows each query a key."""

    def __init__(self, call: Call, dtype: torch.dtype, causal: bool, mask: Tensor | None = None) -> None:
        self.dtype, self.causal, self.mask = None if dtype == call.q.dtype else dtype, causal, mask
        self.repeats = flash.repeats(call.q.shape[:-3].numel(), call.q.shape[-2], call.k.shape[-2])
        self.composes = self.needs_composing(call)

    def attend(self, call: Call) -> Attended:
        q, k, v = self._by_head(call.q, call.k, call.v)
        out, lse = flash.forward(q, k, v, 0.0, self.causal, attn_mask=self.mask, scale=call.scale)
        out = out.transpose(1, 2)
        return Attended(out if self.dtype is None else out.to(call.q.dtype), lse.transpose(1, 2))

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        q, k, v, out, grad = self._by_head(call.q, call.k, call.v, attended.out, grad_out)
        lse = attended.lse.transpose(1, 2)
        dq, dk, dv = flash.backward(grad, q, k, v, out, lse, 0.0, self.causal, attn_mask=self.mask, scale=call.scale)
        return self._gradients(call, dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2))

    def _by_head(self, *tensors: Tensor) -> list[Tensor]:
        """`[B, S, H, D]` tensors, of which the second and third are k and v, as the operator takes them."""
        dtype = self.dtype
        turned = [(x if dtype is None else x.to(dtype)).transpose(1, 2) for x in flash.readable(*tensors)]
        if self.repeats > 1:
            turned[1:3] = [flash.repeated(x, self.repeats) for x in turned[1:3]]
        return turned

    def _gradients(self, call: Call, dq: Tensor, dk: Tensor, dv: Tensor) -> Gradients:
        if self.repeats > 1:
            dk, dv = (x.unflatten(-2, (-1, self.repeats)).sum(-2) for x in (dk, dv))
        return Gradients(dq, dk, dv) if self.dtype is None else Gradients(*[x.to(call.q.dtype) for x in (dq, dk, dv)])


class Packed(Dense):
    """One call for each sequence, which has both queries and keys. There is no option but a top-left causal mask."""

    def __init__(self, call: Call, lengths: list[int], kv_lengths: list[int]) -> None:
        super().__init__(call, call.lse_dtype, call.right == 0)
        self.queries, self.keys = _Tokens(lengths, call.q), _Tokens(kv_lengths, call.k)

    def attend(self, call: Call) -> Attended:
        causal, scale, queries, keys = self.causal, call.scale, self.queries, self.keys
        q, k, v = self._by_head(call.q.unsqueeze(0), call.k.unsqueeze(0), call.v.unsqueeze(0))
        sequences = zip(queries.split(q), keys.split(k), keys.split(v))
        outs, lses = zip(*[flash.forward(q, k, v, 0.0, causal, scale=scale) for q, k, v in sequences])
        out = queries.joined(outs)
        return Attended(out if self.dtype is None else out.to(call.q.dtype), queries.joined(lses, -math.inf))

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        causal, scale, queries, keys = self.causal, call.scale, self.queries, self.keys
        q, k, v, out, grad = self._by_head(*[x.unsqueeze(0) for x in (*call[:3], attended.out, grad_out)])
        grads, qs, outs, lses = map(queries.split, (grad, q, out, attended.lse.t().unsqueeze(0)))
        sequences = zip(grads, qs, keys.split(k), keys.split(v), outs, lses)
        dq, dk, dv = zip(*[flash.backward(*own, 0.0, causal, scale=scale) for own in sequences])
        return self._gradients(call, queries.joined(dq), keys.joined(dk), keys.joined(dv))


class _Tokens:
    """A token axis: the sequences, then perhaps some tokens that are in none."""

    def __init__(self, lengths: list[int], x: Tensor) -> None:
        self.count, self.spare = len(lengths), x.shape[0] - sum(lengths)
        self.sizes = [*lengths, self.spare] if self.spare else lengths

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """`[1, H, T, ...]` -> `[1, H, length, ...]` each."""
        return (x,) if len(self.sizes) == 1 else x.split_with_sizes(self.sizes, 2)[: self.count]

    def joined(self, parts: Sequence[Tensor], outside: float = 0) -> Tensor:
        """`[1, H, length, ...]` each -> `[T, H, ...]`."""
        turned = [x.transpose(1, 2) for x in parts]
        if self.spare:
            turned.append(turned[0].new_full((1, self.spare, *turned[0].shape[2:]), outside))
        return (turned[0] if len(turned) == 1 else torch.cat(turned, 1)).squeeze(0)


class Cached(Dense):
    """One call for every row of a short padded cache, whose queries see all that it holds from its start.

    A NaN past a row's end would survive the mask, so `other` serves if one comes out. It also serves the backward.
    """

    def __init__(self, call: Call, lengths: list[int], other: FusedBackend) -> None:
        self.longest, self.other, mask = max(lengths), other, None
        if min(lengths) < self.longest:
            rows = torch.tensor([length - 1 for length in lengths], device="cpu")
            mask = triangle(call.lse_dtype)[rows, None, None, : self.longest]
        super().__init__(call, call.lse_dtype, False, mask)

    def attend(self, call: Call) -> Attended:
        attended = super().attend(call._replace(k=call.k[:, : self.longest], v=call.v[:, : self.longest]))
        return attended if self.mask is None or math.isfinite(attended.out.sum()) else self.other.attend(call)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        return self.other.differentiate(call, attended, grad_out)
