"""Runs a call piece by piece, on an operator that takes an additive mask."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.fused.base import FusedBackend
from anyattn.backends.fused.pieces import EVERYTHING, Piece, pieces
from anyattn.backends.reference import accumulate
from anyattn.backends.reference import backend as reference
from anyattn.backends.reference.blocks import Block
from anyattn.backends.reference.formula import broadcast_part, by_group, rank4
from anyattn.core.call import FAINT_LSE, Attended, Call, Gradients, empty_output


class Operands(NamedTuple):
    """One piece as the operator takes it: `[b, heads, tokens, size]`, with one number of heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # additive, [b or 1, heads or 1, rows or 1, keys]
    causal: bool  # top-left; never beside a mask
    scale: float


class PiecewiseBackend(FusedBackend):
    """Grouped heads become more rows of their key head, as far as that leaves the device enough to do at once."""

    def fewest_heads(self, call: Call) -> int:
        """The heads that keep the device busy. Key heads are repeated until there are as many."""
        raise NotImplementedError

    def working_dtype(self, call: Call) -> torch.dtype:
        raise NotImplementedError

    def mask_dtype(self, call: Call) -> torch.dtype:
        return self.working_dtype(call)

    def run(self, operands: Operands) -> tuple[Tensor, Tensor]:
        """The output, and the LSE `[b, heads, rows]`, which is -inf where a row has no key."""
        raise NotImplementedError

    def run_backward(self, call: Call, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        """`lse` is finite. The mask's gradient, if the call wants it, covers every score."""
        raise NotImplementedError

    def attend(self, call: Call) -> Attended:
        layout = _Layout(call, self)
        out = lse = None
        for piece in pieces(call, self.mask_dtype(call)):
            part, part_lse = self.run(layout.operands(piece))
            part, part_lse = layout.by_token(part), layout.by_token(part_lse)
            if piece.queries is EVERYTHING:
                return Attended(part.to(call.q.dtype), part_lse)
            if out is None or lse is None:
                out, lse = layout.blank()
            _put(out, piece.queries, part)
            _put(lse, piece.queries, part_lse)
        if out is None or lse is None:
            out, lse = layout.blank()
        return Attended(out, lse) if call.packing is None else Attended(out[0], lse[0])

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if call.bias is not None and _may_be_faint(attended.lse):
            return reference.backward(call, attended, grad_out, None)
        layout, dtype = _Layout(call, self), call.q.dtype
        results = [rank4(attended.out), rank4(attended.lse.nan_to_num(math.nan, math.inf, 0)[..., None])]
        results.append(rank4(grad_out))
        totals: list[Tensor] = []
        dbias = torch.zeros_like(call.bias, dtype=call.lse_dtype) if call.bias is not None and call.bias_grad else None
        for piece in pieces(call, self.mask_dtype(call)):
            out, lse, grad = (layout.rows(x, piece, x is results[1]) for x in results)
            dq, dk, dv, dmask, _ = self.run_backward(call, layout.operands(piece), out, lse[..., 0], grad)
            dq, dk, dv = layout.by_token(dq), layout.by_key_head(dk), layout.by_key_head(dv)
            if dbias is not None and dmask is not None:
                part = broadcast_part(dbias, Block(piece.queries, piece.keys, piece.queries[0]))
                part += layout.by_token(dmask).transpose(1, 2).to(part.dtype).sum_to_size(part.shape)
            if piece.queries is EVERYTHING:
                totals = [dq, dk.transpose(1, 2), dv.transpose(1, 2)]
                break
            totals = totals or layout.blank_gradients()
            _put(totals[0], piece.queries, dq)
            for total, part in ((totals[1], dk), (totals[2], dv)):
                if piece.own_keys:
                    _put(total, piece.keys, part.transpose(1, 2))
                else:
                    accumulate(total, piece.keys, part.to(total.dtype))
        totals = totals or layout.blank_gradients()
        dq, dk, dv = (total.to(dtype).view(x.shape) for total, x in zip(totals, call))
        return Gradients(dq, dk, dv, None if dbias is None or call.bias is None else dbias.to(call.bias.dtype))


def _may_be_faint(lse: Tensor) -> bool:
    """Whether a huge finite bias may hide a whole row, whose weights the operators then fail to normalise."""
    if lse.is_cuda and torch.cuda.is_current_stream_capturing():
        return True
    return bool(((lse < FAINT_LSE) & (lse > -math.inf)).any())


def _put(total: Tensor, index: tuple[Any, Any], part: Tensor) -> None:
    total[index] = part if isinstance(index[1], slice) else part.to(total.dtype)


class _Layout:
    """Converts between a call's `[B, S, H, D]` and the operator's layout."""

    def __init__(self, call: Call, backend: PiecewiseBackend) -> None:
        self.call, self.dtype = call, backend.working_dtype(call)
        self.q, self.k, self.v = rank4(call.q), rank4(call.k), rank4(call.v)
        self.heads, self.kv_heads = self.q.shape[2], self.k.shape[2]
        self.folded = self.heads  # the operator's heads, unless it is causal
        if self.kv_heads < self.heads:
            fewest = min(backend.fewest_heads(call), self.heads)
            counts = range(self.kv_heads, self.heads + 1, self.kv_heads)
            self.folded = next(count for count in counts if count >= fewest and self.heads % count == 0)

    def rows(self, x: Tensor, piece: Piece, keep_dtype: bool = False) -> Tensor:
        x = x[piece.queries].transpose(1, 2)
        x = x if keep_dtype or x.dtype == self.dtype else x.to(self.dtype)
        return x if self.folded == self.heads or piece.causal else by_group(x, self.folded)

    def operands(self, piece: Piece) -> Operands:
        q, mask, seen = self.rows(self.q, piece), piece.mask, piece.seen
        k, v = self.k[piece.keys].transpose(1, 2), self.v[piece.keys].transpose(1, 2)
        if k.dtype != self.dtype:
            k, v = k.to(self.dtype), v.to(self.dtype)
        if seen is not None:
            seen = seen if seen.shape[1] == 1 else seen.unflatten(1, (self.kv_heads, -1)).any(2)
            k, v = (torch.where(seen[..., None], x, 0) for x in (k, v))  # a hidden NaN would survive a weight of 0
        heads = q.shape[1]
        if heads > self.kv_heads:
            k, v = (x.repeat_interleave(heads // self.kv_heads, 1) for x in (k, v))
        if mask is not None and heads < self.heads and mask.shape[1:3] != (1, 1):
            group, own = self.heads // heads, 1 if mask.shape[1] == 1 else heads
            mask = by_group(mask.expand(-1, own * group, q.shape[2] // group, -1), own)
        if mask is not None and mask.shape[3] == 1:
            mask = mask.expand(-1, -1, -1, k.shape[2])
        return Operands(q, k, v, mask, piece.causal, self.call.scale)

    def by_token(self, x: Tensor) -> Tensor:
        """The operator's `[b, heads, rows, ...]` as `[b, rows, H, ...]`."""
        if x.shape[1] != self.heads:
            x = x.reshape(x.shape[0], self.heads, -1, *x.shape[3:])
        return x.transpose(1, 2)

    def by_key_head(self, x: Tensor) -> Tensor:
        return x if x.shape[1] == self.kv_heads else x.unflatten(1, (self.kv_heads, -1)).sum(2)

    def blank(self) -> tuple[Tensor, Tensor]:
        lse = self.q.new_full(self.q.shape[:-1], -math.inf, dtype=self.call.lse_dtype)
        return empty_output(self.q, self.v.shape[-1]).zero_(), lse

    def blank_gradients(self) -> list[Tensor]:
        return [torch.zeros_like(self.q), *(torch.zeros_like(x, dtype=self.call.lse_dtype) for x in (self.k, self.v))]
