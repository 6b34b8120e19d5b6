"""Ring attention: queries stay, while keys and values pass from rank to rank during the compute."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.compat.tensors import version
from anyattn.core.call import Attended, Call, output_dots, sink_gradient
from anyattn.core.dropout import split_noise
from anyattn.core.memory import with_memory
from anyattn.dispatch import attention, routing
from anyattn.dispatch.placement import placed
from anyattn.distributed.layout import Layout
from anyattn.distributed.pieces import Problem, RingPiece, schedule
from anyattn.distributed.ranks import Ranks
from anyattn.ops.merge import merge_attention
from anyattn.platforms.selection import platform_for

Step = list[tuple[RingPiece, Backend]]


def _refusals(whole: Call, square: bool) -> Iterator[str]:
    if whole.bias is not None:
        yield "bias"
    if whole.block_mask is not None:
        yield "block_mask"
    if whole.is_tree:
        yield "a tree, as from from_groups"
    if whole.ranges is not None:
        yield "a RangeMask"
    if whole.alibi_slopes is not None:
        if whole.alibi_slopes.requires_grad and torch.is_grad_enabled():
            yield "alibi_slopes that need a gradient"
        if whole.mask is not None or not square:
            yield "alibi_slopes together with a mask or with keys of other lengths"


class Ring:
    """One call, cut into pieces that are each routed before anything is sent. Its tensors are `[B or 1, S, H, D]`."""

    def __init__(self, whole: Call, ranks: Ranks, layout: Layout, backend: str | None) -> None:
        q_total, k_total = whole.q.shape[-3], whole.k.shape[-3]
        q_offsets, k_offsets = (
            (0, total) if packing is None else tuple(packing.host_offsets)
            for packing, total in ((whole.packing, q_total), (whole.kv_packing, k_total))
        )
        if refused := list(_refusals(whole, q_offsets == k_offsets)):
            raise ValueError(f"strategy 'ring' does not take {', or '.join(refused)}; 'ulysses' does")
        band = whole.left, whole.right, whole.top_left, whole.alibi_slopes is not None
        problem = Problem(layout, q_total // ranks.size, k_total // ranks.size, q_offsets, k_offsets, *band)
        self.whole, self.ranks = whole, ranks
        self.platform = platform = platform_for(whole.q.device)
        stand_ins = [x if x.dim() == 4 else x[None] for x in whole[:3]]
        self.steps: list[Step] = [
            [(piece, routing.route(platform, self._call(piece, *stand_ins)[0].traits(), backend)) for piece in pieces]
            for pieces in schedule(problem, ranks.rank)
        ]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return _RingAttention.apply(q, k, v, self.whole.sinks, self)

    def edits(self) -> list[int | None]:
        """Counts of the edits to the caller's tensors that the backward reads again, and autograd does not hold."""
        return [version(x) for x in (self.whole.mask, self.whole.alibi_slopes) if x is not None]

    def _call(self, piece: RingPiece, q: Tensor, k: Tensor, v: Tensor) -> tuple[Call, Tensor | None]:
        """The piece as a call on two shards, and what its LSE lacks, if anything."""
        whole, rows, keys = self.whole, (piece.batch, piece.shard_rows), (piece.batch, piece.shard_keys)
        mask, slopes, noise, bias, lacking = whole.mask, whole.alibi_slopes, whole.noise, None, None
        if mask is not None:
            mask = mask[:, :, piece.rows] if mask.shape[2] > 1 else mask
            mask = mask[..., piece.keys] if mask.shape[3] > 1 else mask
        if slopes is not None and whole.packing is not None and len(slopes) > 1:
            slopes = slopes[piece.sequences]
        if slopes is not None and piece.diagonal is not None:
            (bias, lacking), slopes = _distant_alibi(piece, piece.diagonal, slopes.to(whole.lse_dtype)), None
        if noise is not None:
            of_queries, of_keys, of_heads = split_noise(noise, whole.q, whole.k)
            noise = torch.cat([of_queries[..., piece.rows].flatten(), of_keys[..., piece.keys].flatten(), of_heads])
        call = whole._replace(
            q=q[rows],
            k=k[keys],
            v=v[keys],
            packing=piece.packing,
            kv_packing=piece.kv_packing,
            left=piece.left,
            right=piece.right,
            top_left=piece.top_left,
            mask=mask,
            bias=bias,
            alibi_slopes=slopes,
            sinks=None,
            noise=noise,
            stateless=True,
        )
        return placed(call), lacking

    def _pass_on(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts sending to the next rank. The function that it returns waits for the previous rank's tensors."""
        ranks, sent = self.ranks, [x.contiguous() for x in tensors]
        if ranks.size == 1:
            return lambda: sent
        received = [torch.empty_like(x) for x in sent]
        transfers = [dist.P2POp(dist.isend, x, ranks.peer(1), ranks.group) for x in sent]
        transfers += [dist.P2POp(dist.irecv, x, ranks.peer(-1), ranks.group) for x in received]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> list[Tensor]:
            for request in requests:
                request.wait()
            transfers.clear()  # kept until now, so that what is being sent stays allocated
            return received

        return wait

    def _circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """Each step with its keys and values, while the next step's are on their way."""
        for step in self.steps[:-1]:
            arrival = self._pass_on((k, v))
            yield step, k, v
            k, v = arrival()
        yield self.steps[-1], k, v

    def forward(self, q: Tensor, own_k: Tensor, own_v: Tensor) -> tuple[Tensor, Tensor]:
        dtype, sinks = self.whole.lse_dtype, self.whole.sinks
        out = q.new_zeros((*q.shape[:-1], own_v.shape[-1]), dtype=dtype)
        lse = q.new_empty(q.shape[:-1], dtype=dtype)
        lse[:] = -math.inf if sinks is None else sinks
        for step, k, v in self._circulate(own_k, own_v):
            for piece, backend in step:
                (call, lacking), rows = self._call(piece, q, k, v), (piece.batch, piece.shard_rows)
                part = attention.forward(self.platform, call, backend.name)
                part_lse = part.lse if lacking is None else part.lse + lacking
                out[rows], lse[rows] = merge_attention((out[rows], part.out), (lse[rows], part_lse))
        return out.to(q.dtype), lse

    def backward(
        self, q: Tensor, own_k: Tensor, own_v: Tensor, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None
    ) -> list[Tensor]:
        """The gradients of a shard's keys and values follow it one step behind, and so end at its owner."""
        dtype, arrival = self.whole.lse_dtype, None
        dq = torch.zeros_like(q, dtype=dtype)
        for step, k, v in self._circulate(own_k, own_v):
            dk, dv = k.new_zeros(k.shape, dtype=dtype), v.new_zeros(v.shape, dtype=dtype)
            for piece, backend in step:
                call, lacking = self._call(piece, q, k, v)
                rows, keys = (piece.batch, piece.shard_rows), (piece.batch, piece.shard_keys)
                seen = Attended(
                    attended.out[rows], attended.lse[rows] if lacking is None else attended.lse[rows] - lacking
                )
                part = attention.backward(
                    self.platform,
                    call,
                    seen,
                    grad_out[rows],
                    None if grad_lse is None else grad_lse[rows],
                    backend.name,
                )
                for total, gradient in ((dq[rows], part.q), (dk[keys], part.k), (dv[keys], part.v)):
                    total.add_(gradient)
            if arrival is not None:
                dk, dv = map(Tensor.add_, arrival(), (dk, dv))
            arrival = self._pass_on((dk, dv))
        assert arrival is not None
        return [x.to(q.dtype) for x in (dq, *arrival())]


def _distant_alibi(piece: RingPiece, diagonal: int, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """ALiBi for keys all on one side of the queries: a bias `[B, H, 1, keys]` and a term `[B, rows, H]` of the LSE.

    They are the distances from each key to the nearest one, and from that one to each query.
    """
    rows, keys = (torch.arange(span.stop - span.start, device=slopes.device) for span in (piece.rows, piece.keys))
    nearest = len(keys) - 1 if diagonal > 0 else 0
    of_keys, of_rows = (keys - nearest).abs(), (rows + diagonal - nearest).abs()
    return -slopes[:, :, None, None] * of_keys, -slopes[:, None] * of_rows[:, None]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> tuple[Tensor, Tensor]:
        out, lse = ring.forward(q, k, v)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring, ctx.edits = ring, ring.edits()
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("strategy 'ring' has no second derivatives (create_graph=True); 'ulysses' has")
        q, k, v, sinks, out, lse = ctx.saved_tensors
        ring: Ring = ctx.ring
        if ring.edits() != ctx.edits:
            raise RuntimeError("the mask or slopes of an attention call were edited before its backward")
        grad_out, grad_lse = (with_memory("each gradient", x) for x in (grad_out, grad_lse))
        gradients = ring.backward(q, k, v, Attended(out, lse), grad_out, grad_lse if ring.whole.return_lse else None)
        if not ctx.needs_input_grad[3]:
            return *gradients, None, None
        delta = output_dots(out, grad_out, lse.dtype) - grad_lse
        return *gradients, sink_gradient(sinks, lse, delta), None
