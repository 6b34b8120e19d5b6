"""What the backends on flash-attn 2, 3 and 4 share: the layouts, the limits, and the rows that they leave unwritten."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.common import isolation
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.torch_gpu import GRID_LIMIT, aligned
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import is_capturing
from anyattn.core.call import Attended, Call, Gradients, Traits

_MAX_ELEMENTS = 2**31


class FlashFamily(FusedBackend):
    """Subclasses pass everything by keyword, since positions move between releases."""

    capabilities: tuple[str, ...] = ("dense", "packed", "training", "causal", "window", "softcap", "sinks", "lse_grad")
    size_step = 8
    blind_lse = -math.inf  # what the backward expects for a query with no key
    reads_neighbors = False  # its tiles run past the end of a packed sequence

    def max_head_size(self, traits: Traits) -> int:
        return 256

    def run(self, call: Call, offsets: dict[str, Any]) -> Attended:
        """The LSE is `[B, H, Sq]` or `[H, T]`. `offsets` is empty for a dense call."""
        raise NotImplementedError

    def run_backward(self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor) -> Gradients:
        raise NotImplementedError

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        size = max(self.padded_sizes(traits.head_size, traits.value_size + traits.lse_grad))
        if size > (limit := self.max_head_size(traits)):
            yield f"head size {size}, as padded, is above {limit}"
        if traits.top_left and not traits.square:
            yield "aligns the diagonal bottom-right only, and queries and keys may differ in number"
        if traits.layout != "dense" and traits.deterministic:
            yield "a packed sequence's bits would depend on what it is packed with"
        if traits.sequences > GRID_LIMIT:
            yield f"up to {traits.sequences} sequences may exceed a grid's {GRID_LIMIT}"
        rows = traits.sequences if traits.layout == "dense" else 1
        if rows * size * max(traits.q_length, traits.k_length) * traits.heads > _MAX_ELEMENTS:
            yield f"may index wrongly above {_MAX_ELEMENTS} elements in a tensor"

    def attend(self, call: Call) -> Attended:
        part, offsets = self._within_sequences(call)
        if _is_trivial(part):
            return reference.forward(call)
        with torch.cuda.device_of(call.q):
            out, lse, saved = self._run_isolated(part, offsets)
        lse = lse.mT
        if (blind := _blind_queries(part)) is not None:
            out, lse = out.masked_fill_(blind[..., None], 0), lse.masked_fill_(blind, -math.inf)
        return Attended(extended(out, call.q, 0), extended(lse, call.q, -math.inf), saved)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        part, offsets = self._within_sequences(call)
        if _is_trivial(part):
            return reference.backward(call, attended, grad_out, None)
        out, lse, grad_out = (x[: len(part.q)] for x in (attended.out, attended.lse, grad_out))
        if self.blind_lse > 0:
            lse = lse.nan_to_num(math.nan, math.inf, self.blind_lse)
        attended = Attended(aligned(out), lse.mT.contiguous(), attended.saved)
        with torch.cuda.device_of(call.q):
            gradients = self._run_backward_isolated(part, offsets, attended, aligned(grad_out))
        dq, dk, dv = (extended(gradient, x, 0) for gradient, x in zip(gradients[:3], (call.q, call.k, call.v)))
        if _is_captured(call) and call.packing is not None and call.kv_packing is not None:
            for gradient, packing in ((dq, call.packing), (dk, call.kv_packing), (dv, call.kv_packing)):
                outside = torch.arange(len(gradient), device=gradient.device) >= packing.cu_seqlens[-1]
                gradient.masked_fill_(outside[:, None, None], 0)
        return Gradients(dq, dk, dv)

    def _run_isolated(self, call: Call, offsets: dict[str, Any]) -> Attended:
        if not self.reads_neighbors or call.packing is None or call.kv_packing is None:
            return self.run(call, offsets)
        v, spoiled = isolation.cleaned(call.v, call.kv_packing)  # scores are masked, so queries and keys cannot leak
        attended = self.run(call._replace(v=aligned(v)), offsets)
        isolation.spoil(attended.out, spoiled, call.packing)
        return attended

    def _run_backward_isolated(
        self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor
    ) -> Gradients:
        if not self.reads_neighbors or call.packing is None or call.kv_packing is None:
            return self.run_backward(call, offsets, attended, grad_out)
        packings = call.packing, call.kv_packing, call.kv_packing, call.packing
        finite, flags = zip(*map(isolation.cleaned, (call.q, call.k, call.v, grad_out), packings))
        q, k, v, grad_out = map(aligned, finite)
        gradients = self.run_backward(call._replace(q=q, k=k, v=v), offsets, attended, grad_out)
        spoiled = torch.stack(flags).any(0)
        for gradient, packing in zip(gradients[:3], packings):
            isolation.spoil(gradient, spoiled, packing)
        return gradients

    def _within_sequences(self, call: Call) -> tuple[Call, dict[str, Any]]:
        """The call without the tokens past its last sequence, and the keywords that describe its sequences."""
        q, k, v, packing, kv_packing = call.q, call.k, call.v, call.packing, call.kv_packing
        offsets = {}
        if packing is not None and kv_packing is not None:
            q_longest, k_longest = len(q), len(k)
            if not _is_captured(call):
                q_total, k_total = packing.host_offsets[-1], kv_packing.host_offsets[-1]
                q, k, v = q[:q_total], k[:k_total], v[:k_total]
                q_longest, k_longest = packing.max_length, kv_packing.max_length
            offsets = {
                "cu_seqlens_q": packing.cu_seqlens,
                "cu_seqlens_k": kv_packing.cu_seqlens,
                # At 1, flash-attn 2 takes a path that assumes exactly one query in every sequence.
                "max_seqlen_q": max(q_longest, 2),
                "max_seqlen_k": k_longest,
            }
        return call._replace(q=aligned(q), k=aligned(k), v=aligned(v)), offsets


def band(call: Call, unbounded: int | None) -> dict[str, Any]:
    return {
        "window_size_left": unbounded if call.left is None else call.left,
        "window_size_right": unbounded if call.right is None else call.right,
    }


def new_gradients(call: Call) -> dict[str, Tensor]:
    """For a backward that fills what it is given. It may skip the tokens that see nothing, or that nothing sees."""
    inputs = {"dq": call.q, "dk": call.k, "dv": call.v}
    return {name: (x.new_empty if _is_square(call) else x.new_zeros)(x.shape) for name, x in inputs.items()}


def _is_trivial(call: Call) -> bool:
    return call.q.numel() == 0 or call.k.numel() == 0 or call.dropout == 1


def _is_captured(call: Call) -> bool:
    """A CUDA graph is replayed with other offsets, so a packed call in one may use no length from the host."""
    return call.packing is not None and is_capturing(call.q.device)


def _is_square(call: Call) -> bool:
    return call.packing is call.kv_packing and (call.packing is not None or call.q.shape[1] == call.k.shape[1])


def _blind_queries(call: Call) -> Tensor | None:
    """bool `[tokens, 1]`: the queries that see no key, whose LSE each build fills differently."""
    packing, kv_packing, right = call.packing, call.kv_packing, call.right
    if _is_square(call) and not _is_captured(call):
        return None
    if packing is None or kv_packing is None:
        count = 0 if right is None else call.q.shape[1] - call.k.shape[1] - right
        return torch.arange(call.q.shape[1], device=call.q.device)[:, None] < count if count > 0 else None
    keys, starts, ends = kv_packing.lengths, packing.cu_seqlens[:-1], packing.cu_seqlens[1:]
    first_seeing = torch.where(keys == 0, ends, starts if right is None else ends.long() - keys - right)
    total = len(call.q)
    return (torch.arange(total, device=ends.device) < isolation.per_token(first_seeing, packing, total, total))[:, None]


def extended(x: Tensor, like: Tensor, value: float = 0) -> Tensor:
    """With the tokens that follow the last sequence."""
    missing = len(like) - len(x)
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, missing), value=value) if missing else x
