"""Any call, cut into pieces for the fused operator, or for batched products where those do better."""

import math

import torch
from torch import Tensor

from anyattn.backends.common.pieces import SHORT
from anyattn.backends.common.piecewise import Operands, PiecewiseBackend
from anyattn.backends.cpu import flash, products, sparse, tiles
from anyattn.backends.cpu.large_logits import CheckedOperator
from anyattn.backends.cpu.thresholds import thresholds
from anyattn.compat import operators
from anyattn.core.call import Attended, Call, Gradients

_TALL = 768  # from this many queries, the operator takes 256 at a time
_NARROW = 32  # below this head size, copies and masks cost more than folding grouped heads gains


class Cut(CheckedOperator, PiecewiseBackend):
    takes_groups = True

    def prefers_flag(self, call: Call, length: int) -> bool:
        group, size = call.q.shape[-2] // call.k.shape[-2], call.q.shape[-1]
        if self.working_dtype(call) == torch.float32 and tiles.onednn_pays(group * length, length, size, True):
            return True
        long = thresholds().long_causal * (
            1 if torch.get_num_threads() == 1 else 2 / 3
        )  # threads share strips less well
        return call.softcap is None and (not SHORT < length < long or not repays_strips(call, length))

    def fewest_heads(self, call: Call) -> int:
        # The operator's backward gives each thread whole heads.
        return call.q.shape[-2] if is_narrow(call) else torch.get_num_threads()

    def working_dtype(self, call: Call) -> torch.dtype:
        if call.q.dtype != torch.bfloat16 or call.kv_packing or call.neighborhood or call.softcap or call.bias_grad:
            return call.lse_dtype
        large = call.k.shape[1] >= thresholds().bfloat16_keys or (call.q.shape[1] >= _TALL and call.left is None)
        return (
            torch.bfloat16 if large and operators.onednn_has_bfloat16() and not suits_onednn(call) else call.lse_dtype
        )

    def mask_dtype(self, call: Call) -> torch.dtype:
        return call.lse_dtype

    def attend(self, call: Call) -> Attended:
        return sparse.attend(self, call) if sparse.serves(call) else super().attend(call)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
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


def work(call: Call, scores: int) -> int:
    """In multiplications, for this many scores in each head and batch row. A score's softmax costs as much as 16."""
    return scores * call.q.shape[:-3].numel() * call.q.shape[-2] * (call.q.shape[-1] + 16)


def is_narrow(call: Call) -> bool:
    return call.q.shape[-1] < _NARROW


def repays_strips(call: Call, length: int) -> bool:
    return call.q.shape[:-3].numel() * length * call.q.shape[-2] * call.q.shape[-1] >= shared(
        thresholds().strip_elements
    )


def shared(least: float) -> float:
    """A threshold for torch's threads. They shorten the arithmetic, and add to the cost of each call."""
    return least * (2 * torch.get_num_threads() - 1)


def suits_onednn(call: Call) -> bool:
    """Whether a dense call runs whole on oneDNN's float32 products, which beat the operator's bfloat16 too."""
    others = call.left, call.mask, call.ranges, call.bias, call.block_mask, call.alibi_slopes
    if call.right or any(x is not None for x in others):
        return False
    (_, rows, heads, size), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
    return call.q.dtype != torch.float64 and tiles.onednn_pays(heads // kv_heads * rows, keys, size, call.right == 0)


def _needs_products(operands: Operands) -> bool:
    return operands.softcap is not None or operands.grad_mask is not None or tiles.uses_onednn(operands)


def _for_operator(operands: Operands) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    q, k, v, mask = flash.readable(*operands[:4])
    times = flash.repeats(q.shape[0], q.shape[1], k.shape[1])
    return q, flash.repeated(k, times), flash.repeated(v, times), mask


backend = Cut()
