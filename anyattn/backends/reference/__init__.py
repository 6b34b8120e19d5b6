"""Plain torch, in blocks: it defines every option, and serves every call on every device in linear memory."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import FEATURES, LAYOUTS, Backend
from anyattn.backends.common.exponential import exp_
from anyattn.backends.reference.blocks import Block, blocks
from anyattn.backends.reference.formula import attend, broadcast_part, by_group, by_head, rank4, score, take
from anyattn.core.call import FAINT_LSE, Attended, Call, Gradients, sink_gradient


class Reference(Backend):
    name = "reference"
    priority = 0
    operations = ("attention", "neighborhood", "merge")
    capabilities = LAYOUTS + FEATURES
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def forward(self, call: Call) -> Attended:
        """Autograd, forward mode and vmap can all follow this."""
        shape, dtype = rank4(call.q).shape[:-1], call.q.dtype
        parts = ((block, *attend(call, block)) for block in blocks(call))
        first = next(parts, None) or (_NOTHING, *attend(call, _NOTHING))
        # Made from a result, so that they are batched under vmap whenever any input is.
        out, lse = first[1].new_zeros((*shape, call.v.shape[-1]), dtype=dtype), first[2].new_full(shape, -math.inf)
        if call.sinks is not None:
            lse[:] = call.sinks
        for block, block_out, block_lse in itertools.chain([first], parts):
            out[block.queries] = block_out.transpose(1, 2).to(dtype)
            lse[block.queries] = block_lse[..., 0].transpose(1, 2)
        return Attended(out, lse) if call.packing is None else Attended(out[0], lse[0])

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        dtype, heads, kv_heads = call.lse_dtype, call.q.shape[-2], call.k.shape[-2]
        dq = torch.zeros_like(call.q)
        dk, dv = torch.zeros_like(call.k, dtype=dtype), torch.zeros_like(call.v, dtype=dtype)
        dbias = torch.zeros_like(call.bias, dtype=dtype) if call.bias is not None and call.bias_grad else None
        deltas = (torch.zeros_like(attended.lse) if grad_lse is None else -grad_lse)[..., None]
        for block in blocks(call):
            q, k, v, scores, tanh, kept = score(call, block)
            lse, do = take(attended.lse[..., None], block.queries, dtype), take(grad_out, block.queries, dtype)
            delta = (take(attended.out, block.queries, dtype) * do).sum(-1, keepdim=True)
            delta += take(deltas, block.queries, dtype)
            weights = exp_(scores.sub_(lse.clamp(min=torch.finfo(dtype).min)))
            row_sum = None if call.bias is None else _lost_row_sum(weights, lse, call.sinks)
            if row_sum is not None:
                weights /= row_sum
            # Kept for the sinks' gradient, whose weight lacks the same factor.
            rank4(deltas)[block.queries] = (delta if row_sum is None else delta / row_sum).transpose(1, 2)
            do = by_group(do, kv_heads)
            accumulate(dv, block.keys, by_group(weights if kept is None else weights * kept, kv_heads).mT @ do)
            ds = by_head(do @ v.mT, heads)
            ds = (ds if kept is None else ds.mul_(kept)).sub_(delta).mul_(weights)
            if dbias is not None:
                part = broadcast_part(dbias, block)
                part += ds.sum_to_size(part.shape)
            ds = by_group(ds if tanh is None else ds.addcmul_(ds * tanh, tanh, value=-1), kv_heads)
            rank4(dq)[block.queries] = by_head(ds @ k, heads).mul_(call.scale).transpose(1, 2).to(dq.dtype)
            accumulate(dk, block.keys, ds.mT @ q)
        return Gradients(
            dq,
            dk.to(dq.dtype),
            dv.to(dq.dtype),
            None if dbias is None or call.bias is None else dbias.to(call.bias.dtype),
            None if call.sinks is None else sink_gradient(call.sinks, attended.lse, deltas[..., 0]),
        )


# Stands in when no query sees a key, so that the results still hang on the inputs.
_NOTHING = Block((slice(0, 0), slice(0, 0)), (slice(0, 0), slice(0, 0)), slice(0, 0))


def _lost_row_sum(weights: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """What the recomputed weights of a row with a faint LSE add up to, its sink's included; 1 for other rows."""
    row_sum = weights.sum(-1, keepdim=True)
    if sinks is not None:
        row_sum += (sinks[:, None, None] - lse).exp_()
    return torch.where((lse < FAINT_LSE) & (row_sum > 0), row_sum, 1)


def accumulate(total: Tensor, index: tuple[Any, Any], part: Tensor) -> None:
    total, part = rank4(total), part.transpose(1, 2)
    if isinstance(index[0], Tensor):
        total.index_put_(index, part, accumulate=True)
    elif isinstance(index[1], Tensor):
        total[index[0]].index_add_(1, index[1], part)
    else:
        total[index].add_(part)


backend = Reference()
