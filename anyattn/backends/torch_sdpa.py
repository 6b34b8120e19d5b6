"""Torch's public `scaled_dot_product_attention`, piece by piece, for devices on which we know no other operator."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anyattn.backends.base import LAYOUTS
from anyattn.backends.common.piecewise import Operands, PiecewiseBackend
from anyattn.backends.reference import backend as reference
from anyattn.compat.sdpa import TORCH_SDPA
from anyattn.core.call import Attended, Call, Gradients, Traits

# In one call of the function. Where the device has no fused kernel for it, torch holds them all.
MOST_SCORES = 2**27


class TorchSdpa(PiecewiseBackend):
    """The function gives no LSE, so its backward is had by running it again under autograd."""

    name = "torch_sdpa"
    priority = 10
    capabilities = (*LAYOUTS, "training", "causal", "window", "mask", "ranges", "block_mask")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.stateless:
            yield "has no LSE, which a traced or distributed backward starts from"

    def prefers_flag(self, call: Call, length: int) -> bool:
        keys = call.k.shape[1] if call.kv_packing is None else call.kv_packing.max_length
        return call.q.shape[:-3].numel() * call.q.shape[-2] * length * keys <= MOST_SCORES

    def fewest_heads(self, call: Call) -> int:
        return call.q.shape[-2]

    def working_dtype(self, call: Call) -> torch.dtype:
        return call.q.dtype

    def forward(self, call: Call) -> Attended:
        return reference.forward(call) if call.return_lse else super().forward(call)

    def run(self, call: Call, operands: Operands) -> Attended:
        """Nothing reads the LSE of these calls."""
        out = torch.cat([_attend(strip) for _, strip in _strips(operands)], 2)
        return Attended(out, out.new_zeros(out.shape[:3], dtype=call.lse_dtype))

    def run_backward(self, call: Call, operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
        dq, dk, dv = [], *(torch.zeros_like(x, dtype=call.lse_dtype) for x in operands[1:3])
        for rows, strip in _strips(operands):
            q, k, v = leaves = [x.detach().requires_grad_() for x in strip[:3]]
            with torch.enable_grad():
                out = _attend(strip._replace(q=q, k=k, v=v))
            own_dq, own_dk, own_dv = torch.autograd.grad(out, leaves, grad_out[:, :, rows])
            dq.append(own_dq)
            dk += own_dk
            dv += own_dv
        return Gradients(torch.cat(dq, 2), dk, dv)


def _strips(operands: Operands) -> Iterator[tuple[slice, Operands]]:
    """A piece under the causal flag is small enough as it is."""
    q, k, _, mask = operands[:4]
    length = q.shape[2]
    step = length if operands.causal else max(1, MOST_SCORES // (q.shape[:2].numel() * k.shape[2]))
    for first in range(0, length, step):
        rows = slice(first, first + step)
        own_mask = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        yield rows, operands._replace(q=q[:, :, rows], mask=own_mask)


def _attend(operands: Operands) -> Tensor:
    q, k, v, mask, causal, scale, *_ = operands
    if mask is None:
        return TORCH_SDPA(q, k, v, is_causal=causal, scale=scale)
    blind = mask.amax(-1, keepdim=True) == -math.inf  # for such rows, devices give 0 or NaN
    return TORCH_SDPA(q, k, v, mask.masked_fill(blind, 0), scale=scale).masked_fill(blind, 0)


backend = TorchSdpa()
