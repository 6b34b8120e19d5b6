"""Torch's fused CPU operator, on whole sequences or on strips of them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.base import LAYOUTS
from anyattn.backends.fused.piecewise import Operands, PiecewiseBackend
from anyattn.core.call import Call, Gradients

_SMALL = 2**18  # scores that stay in cache, where batched products beat the fused backward
_FEW_ROWS = 128  # too few to repay the work that is done once per key
_BFLOAT16_KEYS = 512  # from here the processor's bfloat16 products beat widening to float32


class Cpu(PiecewiseBackend):
    name = "cpu"
    priority = 50
    kernel = SDPBackend.FLASH_ATTENTION
    operations = ("attention", "neighborhood")
    capabilities = (
        *LAYOUTS,
        *("training", "causal", "window", "mask", "bias", "block_mask", "alibi_slopes", "sinks", "lse_grad"),
    )
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def beats_torch(self, call: Call) -> bool:
        """Torch's float16 products are slow, and it skips neither masked keys nor most of a short causal square."""
        _, rows, heads, _ = call.q.shape
        keys = call.k.shape[1]
        if rows < _FEW_ROWS or heads * rows * keys < _SMALL or heads < torch.get_num_threads():
            return False
        if call.q.dtype == torch.float16:
            return True
        return call.q.dtype != torch.bfloat16 and (call.mask is not None or (call.right == 0 and rows > 2 * _FEW_ROWS))

    def fewest_heads(self, call: Call) -> int:
        return torch.get_num_threads()  # the operator's backward gives each thread whole heads

    def working_dtype(self, call: Call) -> torch.dtype:
        long = call.kv_packing is None and call.neighborhood is None and call.k.shape[1] >= _BFLOAT16_KEYS
        return torch.bfloat16 if call.q.dtype == torch.bfloat16 and long and has_bfloat16() else call.lse_dtype

    def mask_dtype(self, call: Call) -> torch.dtype:
        return call.lse_dtype

    def run(self, operands: Operands) -> tuple[Tensor, Tensor]:
        q, k, v, mask = _readable(*operands[:4])
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, operands.causal, attn_mask=mask, scale=operands.scale
        )
        if mask is not None and not lse.all():  # the operator gives a row with no key an LSE of 0
            lse.masked_fill_(mask.amax(-1) == -math.inf, -math.inf)
        return out, lse

    def run_backward(self, call: Call, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        q, k, v, mask, causal, scale = operands
        if len(q) == 1 and not causal and q.dtype == lse.dtype and lse.numel() * k.shape[2] <= _SMALL:
            return _small_backward(operands, out[0], lse[0], grad_out[0])
        q, k, v, mask, out = _readable(q, k, v, mask, out)
        return Gradients(
            *torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                grad_out, q, k, v, out, lse, 0.0, causal, attn_mask=mask, scale=scale
            )
        )


@functools.cache
def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _readable(*tensors: Any) -> list[Any]:
    """The operator assumes, and does not check, that the last axis is contiguous."""
    return [x if x is None or x.stride(3) == 1 else x.contiguous() for x in tensors]


def _small_backward(operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
    q, k, v, mask, scale = operands.q[0], operands.k[0], operands.v[0], operands.mask, operands.scale
    weights = torch.baddbmm(lse[..., None], q, k.mT, beta=-1, alpha=scale)
    weights = (weights if mask is None else weights.add_(mask[0])).exp_()
    delta = (out * grad_out).sum(-1, keepdim=True)
    grad_scores = torch.baddbmm(delta, grad_out, v.mT, beta=-scale, alpha=scale).mul_(weights)
    return Gradients(grad_scores.bmm(k)[None], grad_scores.mT.bmm(q)[None], weights.mT.bmm(grad_out)[None])


backend = Cpu()
