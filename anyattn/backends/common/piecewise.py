"""Runs a call piece by piece, on an operator that takes an additive mask."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.common import pages
from anyattn.backends.common.fused import FusedBackend, may_be_faint
from anyattn.backends.common.pieces import EVERYTHING, Operator, Piece, pieces
from anyattn.backends.reference import accumulate
from anyattn.backends.reference import backend as reference
from anyattn.backends.reference.blocks import Block
from anyattn.backends.reference.formula import broadcast_part, by_group, rank4
from anyattn.core.call import Attended, Call, Gradients, empty_output

_HARMLESS = 2.0**20  # below this, a hidden key or value cannot overflow before its zero weight meets it


class Operands(NamedTuple):
    """One piece as the operator takes it: `[b, heads, tokens, size]`, with equal heads unless `takes_groups`."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # additive, [b or 1, heads or 1, rows or 1, keys]
    causal: bool  # top-left; never beside a mask
    scale: float
    softcap: float | None
    grad_mask: Tensor | None  # where a backward adds the mask's gradient; the scores sum to its shape


class PiecewiseBackend(FusedBackend):
    """Grouped heads become more rows of their key head, as far as that leaves the device enough to do at once."""

    takes_groups = False  # `run` takes fewer key heads than query heads

    def prefers_flag(self, call: Call, length: int) -> bool:
        """Whether a causal sequence this long runs faster whole, under the causal flag, than in masked strips."""
        return True

    def fewest_heads(self, call: Call) -> int:
        """The heads that keep the device busy. Key heads are repeated until there are as many."""
        raise NotImplementedError

    def working_dtype(self, call: Call) -> torch.dtype:
        raise NotImplementedError

    def mask_dtype(self, call: Call) -> torch.dtype:
        return self.working_dtype(call)

    def operator(self, call: Call) -> Operator:
        return Operator(self.mask_dtype(call), self.prefers_flag)

    def run(self, call: Call, operands: Operands) -> Attended:
        """The LSE is `[b, heads, rows]`, and -inf where a row has no key.

        With dropout, `saved` is the generator's seed and offset, which `run_backward` gets back.
        """
        raise NotImplementedError

    def run_backward(self, call: Call, operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
        """The LSE is finite."""
        raise NotImplementedError

    def attend(self, call: Call) -> Attended:
        layout = _Layout(call, self)
        out = lse = None
        saved: list[Tensor] = []
        for piece in pieces(call, self.operator(call)):
            part, part_lse, generator = self.run(call, layout.operands(piece))
            saved += generator or ()
            part, part_lse = layout.unfolded(part), layout.unfolded(part_lse)
            if piece.queries is EVERYTHING:
                return Attended(part.transpose(1, 2).to(call.q.dtype), part_lse.transpose(1, 2), saved or None)
            if out is None or lse is None:
                out, lse = layout.blank()
            _put(out, piece.queries, part)
            _put(lse, piece.queries, part_lse)
        if out is None or lse is None:
            out, lse = layout.blank()
        return Attended(_by_token(out, call.q), _by_token(lse, call.q), saved or None)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if not call.dropout and may_be_faint(call, attended.lse):
            return reference.backward(call, attended, grad_out, None)
        layout, totals = _Layout(call, self), None
        out, grad_out = _by_head(attended.out), _by_head(grad_out)
        lse = attended.lse.nan_to_num(math.nan, math.inf, 0)
        lse = (lse if lse.dim() == 3 else lse[None]).mT
        dbias = _blank_bias_gradient(call, call.bias) if call.bias is not None and call.bias_grad else None
        for n, piece in enumerate(pieces(call, self.operator(call))):
            generator = attended.saved[2 * n : 2 * n + 2] if call.dropout else None
            own = Attended(layout.rows(out, piece), layout.folded(_take(lse, piece.queries), piece), generator)
            dq, dk, dv, *_ = self.run_backward(call, layout.operands(piece, dbias), own, layout.rows(grad_out, piece))
            dq, dk, dv = layout.unfolded(dq), layout.by_key_head(dk), layout.by_key_head(dv)
            if piece.queries is EVERYTHING:
                totals = dq, dk, dv
                break
            totals = totals or layout.blank_gradients()
            _put(totals[0], piece.queries, dq)
            for total, part in ((totals[1], dk), (totals[2], dv)):
                if piece.own_keys:
                    _put(total, piece.keys, part)
                else:
                    accumulate(total.transpose(1, 2), piece.keys, part.to(total.dtype))
        dq, dk, dv = (_by_token(total, x).to(x.dtype) for total, x in zip(totals or layout.blank_gradients(), call[:3]))
        return Gradients(dq, dk, dv, None if dbias is None or call.bias is None else dbias.to(call.bias.dtype))


def _blank_bias_gradient(call: Call, bias: Tensor) -> Tensor:
    """Only a bias that is broadcast sums its gradient, and so needs more digits for it."""
    summed = bias.numel() < call.q.shape[:3].numel() * call.k.shape[1]
    return _zeros(bias, call.lse_dtype if summed else bias.dtype)


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    return pages.huge(torch.empty_like(like, dtype=dtype)).zero_()


def _by_head(x: Tensor) -> Tensor:
    return rank4(x).transpose(1, 2)


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    return x.transpose(1, 2) if like.dim() == 4 else x[0].transpose(0, 1)


def _take(x: Tensor, index: tuple[Any, Any]) -> Tensor:
    """A piece's tokens of `[B, H, S, ...]`."""
    if index is EVERYTHING:
        return x
    batch, tokens = index
    return x[batch, :, tokens] if isinstance(tokens, slice) else x.transpose(1, 2)[index].transpose(1, 2)


def _put(x: Tensor, index: tuple[Any, Any], part: Tensor) -> None:
    batch, tokens = index
    if isinstance(tokens, slice):
        x[batch, :, tokens] = part
    else:
        x.transpose(1, 2)[index] = part.transpose(1, 2).to(x.dtype)


class _Layout:
    """A call's tensors as `[B, H, S, D]`, and the conversions between those and the operator's."""

    def __init__(self, call: Call, backend: PiecewiseBackend) -> None:
        self.call, self.dtype, self.takes_groups = call, backend.working_dtype(call), backend.takes_groups
        self.q, self.k, self.v = _by_head(call.q), _by_head(call.k), _by_head(call.v)
        self.heads, self.kv_heads = self.q.shape[1], self.k.shape[1]
        self.folded_heads = self.heads
        if self.kv_heads < self.heads and not call.bias_grad:
            fewest = min(backend.fewest_heads(call), self.heads)
            counts = range(self.kv_heads, self.heads + 1, self.kv_heads)
            self.folded_heads = next(count for count in counts if count >= fewest and self.heads % count == 0)

    def folded(self, x: Tensor, piece: Piece) -> Tensor:
        """The operator's causal flag counts rows, so it rules folding out."""
        if self.folded_heads == self.heads or piece.causal:
            return x
        return x.reshape(x.shape[0], self.folded_heads, -1, *x.shape[3:])

    def unfolded(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == self.heads else x.reshape(x.shape[0], self.heads, -1, *x.shape[3:])

    def by_key_head(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == self.kv_heads else x.unflatten(1, (self.kv_heads, -1)).sum(2)

    def rows(self, x: Tensor, piece: Piece) -> Tensor:
        x = _take(x, piece.queries)
        return self.folded(x if x.dtype == self.dtype else x.to(self.dtype), piece)

    def operands(self, piece: Piece, dbias: Tensor | None = None) -> Operands:
        q, k, v = self.rows(self.q, piece), _take(self.k, piece.keys), _take(self.v, piece.keys)
        heads, mask, seen = q.shape[1], piece.mask, piece.seen
        if k.dtype != self.dtype:
            k, v = k.to(self.dtype), v.to(self.dtype)
        if seen is not None and not self._are_harmless:
            seen = seen if seen.shape[1] == 1 else seen.unflatten(1, (self.kv_heads, -1)).any(2)
            k, v = (torch.where(seen[..., None], x, 0) for x in (k, v))  # a hidden NaN would survive a weight of 0
        if heads > self.kv_heads and not self.takes_groups:
            k, v = (x.repeat_interleave(heads // self.kv_heads, 1) for x in (k, v))
        if mask is not None and heads < self.heads and mask.shape[1:3] != (1, 1):
            group, own = self.heads // heads, 1 if mask.shape[1] == 1 else heads
            mask = by_group(mask.expand(-1, own * group, q.shape[2] // group, -1), own)
        if mask is not None and mask.shape[3] == 1:
            mask = mask.expand(-1, -1, -1, k.shape[2])
        grad_mask = None if dbias is None else broadcast_part(dbias, Block(piece.queries, piece.keys, piece.queries[0]))
        return Operands(q, k, v, mask, piece.causal, self.call.scale, self.call.softcap, grad_mask)

    @functools.cached_property
    def _are_harmless(self) -> bool:
        """Of k and v. On a CPU, reading them takes a fraction of the time that clearing their hidden rows does."""
        k, v = self.call.k, self.call.v
        return k.is_cpu and all(abs(bound.item()) < _HARMLESS for bound in (*k.aminmax(), *v.aminmax()))

    def blank(self) -> tuple[Tensor, Tensor]:
        out = empty_output(self.q.transpose(1, 2), self.v.shape[-1]).transpose(1, 2)
        lse = self.q.new_full(self.q.shape[:-1], -math.inf, dtype=self.call.lse_dtype)
        return pages.huge(out).zero_(), lse

    def blank_gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        dtype = self.call.lse_dtype
        return _zeros(self.q, self.q.dtype), _zeros(self.k, dtype), _zeros(self.v, dtype)
