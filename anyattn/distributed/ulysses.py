"""Ulysses: ranks trade their tokens of all heads for all tokens of some heads, attend, and trade back."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.dispatch import routing
from anyattn.distributed.layout import Layout
from anyattn.distributed.ranks import Ranks
from anyattn.ops.attention import attend
from anyattn.platforms.selection import platform_for


class Ulysses:
    """One call, on this rank's heads, routed before anything is sent. Its tensors are `[B or 1, S, H, D]`."""

    def __init__(self, whole: Call, ranks: Ranks, layout: Layout, backend: str | None) -> None:
        heads, kv_heads = whole.q.shape[-2], whole.k.shape[-2]
        if heads % ranks.size:
            raise ValueError(
                f"strategy 'ulysses' needs the {ranks.size} ranks to divide q's {heads} heads; 'ring' does not"
            )
        self.whole, self.ranks, self.layout, self.backend = whole, ranks, layout, backend
        self.copies = math.lcm(kv_heads, ranks.size) // kv_heads  # the fewest that give each rank whole key heads
        counts = heads, kv_heads * self.copies, kv_heads * self.copies
        stand_ins = (x[..., :1, :].expand(*x.shape[:-2], n // ranks.size, -1) for x, n in zip(whole[:3], counts))
        routing.route(platform_for(whole.q.device), self._call(*stand_ins).traits(), backend)

    def _call(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        whole, blocks, noise = self.whole, self.whole.block_mask, self.whole.noise

        def own_heads(x: Any, dim: int) -> Any:
            return x if x is None or x.shape[dim] == 1 else x.narrow(dim, self.ranks.rank * q.shape[-2], q.shape[-2])

        if noise is not None:
            noise = torch.cat([noise[: -whole.q.shape[-2]], own_heads(noise[-whole.q.shape[-2] :], 0)])
        return whole._replace(
            q=q,
            k=k,
            v=v,
            mask=own_heads(whole.mask, 1),
            bias=own_heads(whole.bias, 1),
            block_mask=blocks and BlockMask(own_heads(blocks.grid, 1), blocks.block_size),
            alibi_slopes=own_heads(whole.alibi_slopes, 1),
            sinks=own_heads(whole.sinks, 0),
            noise=noise,
            stateless=noise is not None,  # a backend with its own dropout would drop the same weights on every rank
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        if self.copies > 1:
            k, v = k.repeat_interleave(self.copies, 2), v.repeat_interleave(self.copies, 2)
        tensors, packed = _Trade.apply(True, self.ranks, self.layout, q, k, v), self.whole.packing is not None
        results = attend(self._call(*(x.squeeze(0) if packed else x for x in tensors)), self.backend)
        wanted = [x[None] if packed else x for x in results[: 1 + self.whole.return_lse]]
        return _Trade.apply(False, self.ranks, self.layout, *wanted)


class _Trade(torch.autograd.Function):
    """`[B, S / ranks, H, ...]` -> `[B, S, H / ranks, ...]` if `to_heads`, else back.

    All tensors share one node, so every rank's backward sends the same ones in the same order.
    """

    @staticmethod
    def forward(ctx: Any, to_heads: bool, ranks: Ranks, layout: Layout, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = not to_heads, ranks, layout
        transfers = []
        for x in tensors:
            sent = torch.stack(x.chunk(ranks.size, 2)).contiguous() if to_heads else layout.split(x, 1)
            received = torch.empty_like(sent)
            transfers.append((dist.all_to_all_single(received, sent, group=ranks.group, async_op=True), sent, received))
        results = []
        for request, _, received in transfers:
            request.wait()
            results.append(layout.join(list(received), 1) if to_heads else torch.cat(list(received), 2))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Trade.apply(*ctx.way_back, *grads)
