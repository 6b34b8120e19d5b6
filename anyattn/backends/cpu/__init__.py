"""Torch's fused CPU operator on whole sequences or strips of them, and batched products where those do better."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.base import FEATURES, LAYOUTS
from anyattn.backends.cpu import flash, loop, products, short, sparse, tiles
from anyattn.backends.fused.pieces import SHORT, shown_share
from anyattn.backends.fused.piecewise import Operands, PiecewiseBackend
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients

_BFLOAT16_KEYS = 512  # from here the processor's bfloat16 products beat widening to float32
_SIZEABLE = 2**15  # scores in a batch row, below which our own host time outweighs any gain
_SPARSE = 0.75  # the share of scores below which skipping the rest repays cutting a call into pieces
_LONG = 1536  # from this length the operator's own causal blocks waste less than strips do
_CAUSAL_LENGTHS = range(384, 1024)  # where strips beat the operator's own causal blocks of 512 keys


class Cpu(PiecewiseBackend):
    name = "cpu"
    priority = 50
    kernel = SDPBackend.FLASH_ATTENTION
    operations = ("attention", "neighborhood")
    capabilities = (*LAYOUTS, *(feature for feature in FEATURES if feature != "dropout"))
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    takes_groups = True

    def beats_torch(self, call: Call) -> bool:
        """Torch's float16 products are slow, and it skips neither masked keys nor much of a short causal square."""
        _, rows, heads, _ = call.q.shape
        if heads * rows * call.k.shape[1] < _SIZEABLE or heads < torch.get_num_threads():
            return False
        if call.q.dtype == torch.float16:
            return rows >= 16  # fewer do not repay widening the keys
        if _suits_onednn(call):
            return True
        if self.working_dtype(call) != call.q.dtype:
            return False
        if call.mask is not None:
            return shown_share(call) < _SPARSE
        return call.q.dtype != torch.bfloat16 and call.bias is None and call.right == 0 and rows in _CAUSAL_LENGTHS

    def prefers_flag(self, call: Call, length: int) -> bool:
        group, size = call.q.shape[-2] // call.k.shape[-2], call.q.shape[-1]
        if self.working_dtype(call) == torch.float32 and tiles.onednn_pays(group * length, length, size, True):
            return True
        long = _LONG if torch.get_num_threads() == 1 else _LONG * 2 // 3  # threads share strips less well
        return call.softcap is None and (length >= long or (length <= SHORT and group == 1))

    def fewest_heads(self, call: Call) -> int:
        return torch.get_num_threads()  # the operator's backward gives each thread whole heads

    def working_dtype(self, call: Call) -> torch.dtype:
        if call.q.dtype != torch.bfloat16 or call.kv_packing or call.neighborhood or call.softcap or call.bias_grad:
            return call.lse_dtype
        native = call.k.shape[1] >= _BFLOAT16_KEYS and _has_bfloat16() and not _suits_onednn(call)
        return torch.bfloat16 if native else call.lse_dtype

    def mask_dtype(self, call: Call) -> torch.dtype:
        return call.lse_dtype

    def forward(self, call: Call) -> Attended:
        if (call.softcap or 0) > products.LARGEST_CAP:
            return reference.forward(call)
        return (short.serves(call) and short.forward(call)) or super().forward(call)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if attended.saved is not None:
            return short.backward(call, attended.saved[0], grad_out)
        if (call.softcap or 0) > products.LARGEST_CAP:
            return reference.backward(call, attended, grad_out, grad_lse)
        return super().backward(call, attended, grad_out, grad_lse)

    def attend(self, call: Call) -> Attended:
        if loop.serves(call):
            return loop.attend(call)
        return sparse.attend(self, call) if sparse.serves(call) else super().attend(call)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if loop.serves(call):
            return loop.differentiate(call, attended, grad_out)
        if sparse.serves(call):
            return sparse.differentiate(self, call, attended, grad_out)
        return super().differentiate(call, attended, grad_out)

    def run(self, call: Call, operands: Operands) -> Attended:
        if _needs_products(operands):
            return products.forward(operands)
        q, k, v, mask = _for_operator(operands)
        out, lse = flash.forward(q, k, v, 0.0, operands.causal, attn_mask=mask, scale=operands.scale)
        if mask is not None and not lse.all():  # the operator gives a row with no key an LSE of 0
            lse.masked_fill_(mask.amax(-1) == -math.inf, -math.inf)
        return Attended(out, lse)

    def run_backward(self, call: Call, operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
        if _needs_products(operands):
            return products.backward(operands, attended, grad_out)
        (q, k, v, mask), (out,) = _for_operator(operands), flash.readable(attended.out)
        return Gradients(
            *flash.backward(
                grad_out, q, k, v, out, attended.lse, 0.0, operands.causal, attn_mask=mask, scale=operands.scale
            )
        )


def _suits_onednn(call: Call) -> bool:
    """Whether a dense call runs whole on oneDNN's float32 products, which beat the operator's bfloat16 too."""
    if call.right or any(x is not None for x in (call.left, call.mask, call.bias, call.block_mask, call.alibi_slopes)):
        return False
    (_, rows, heads, size), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
    return call.q.dtype != torch.float64 and tiles.onednn_pays(heads // kv_heads * rows, keys, size, call.right == 0)


def _needs_products(operands: Operands) -> bool:
    return operands.softcap is not None or operands.grad_mask is not None or tiles.uses_onednn(operands)


def _for_operator(operands: Operands) -> list[Any]:
    """q, k, v and the mask. Older torch needs a key head for each query head; a single one is repeated as a view."""
    q, k, v, mask = flash.readable(*operands[:4])
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    return [q, k, v, mask]


@functools.cache
def _has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


backend = Cpu()
