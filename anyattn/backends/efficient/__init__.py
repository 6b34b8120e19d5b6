"""Torch's memory-efficient operator: any head size, float32, masks and older GPUs, on CUDA and ROCm."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.base import FEATURES, LAYOUTS
from anyattn.backends.common.fused import may_be_faint
from anyattn.backends.common.piecewise import Operands, PiecewiseBackend
from anyattn.backends.common.torch_gpu import GpuBackend, is_rocm
from anyattn.backends.efficient import operator, packed
from anyattn.backends.efficient.operator import MOST_DROPOUT_SCORES, Launch
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients, Traits

_MOST_ELEMENTS = 2**31 - 1  # in one batch row, which the kernel indexes in 32 bits
_FEW_QUERIES = 64  # they leave a tile part empty, which the other heads of their group can fill
# The kernel multiplies scores by log2(e), which turns `finfo.min` into -inf. A row whose whole bias is below the
# first number is moved to the second, which swallows its scores just the same.
_SWALLOWS, _SAFE = -(2.0**36), -(2.0**40)


class Efficient(GpuBackend, PiecewiseBackend):
    name = "efficient"
    priority = 40
    kernel = SDPBackend.EFFICIENT_ATTENTION
    capabilities = (*LAYOUTS, *(feature for feature in FEATURES if feature != "softcap"))
    own_dropout = True
    dtypes = (torch.float16, torch.bfloat16, torch.float32)

    @property
    def equal_sizes(self) -> bool:  # type: ignore[override]
        return is_rocm()

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.deterministic and traits.training and is_rocm():
            yield "is not deterministic on ROCm"
        width = traits.heads * max(traits.head_size, traits.value_size)
        if (elements := max(traits.q_length, traits.k_length) * width) > _MOST_ELEMENTS:
            yield f"up to {elements} elements in a sequence is above {_MOST_ELEMENTS}"

    def fewest_heads(self, call: Call) -> int:
        """Dropout rules folding out, so that which weights it drops does not depend on what needs gradients."""
        return 1 if call.q.shape[-3] <= _FEW_QUERIES and not call.dropout else call.q.shape[-2]

    def attend(self, call: Call) -> Attended:
        """With dropout both passes must be the operator's, or both `reference`'s, which saves nothing."""
        if call.dropout and not _can_drop(call):
            return reference.forward(call)
        attended = packed.attend(call) if packed.serves(call) else super().attend(call)
        return reference.forward(call) if call.dropout and may_be_faint(call, attended.lse) else attended

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if call.dropout and not attended.saved:
            return reference.backward(call, attended, grad_out, None)
        return (packed.differentiate if packed.serves(call) else super().differentiate)(call, attended, grad_out)

    def working_dtype(self, call: Call) -> torch.dtype:
        """The mask must have the inputs' dtype, so they widen rather than have it rounded."""
        exact = call.alibi_slopes is None and (call.bias is None or call.bias.dtype == call.q.dtype)
        return call.q.dtype if exact else torch.float32

    def run(self, call: Call, operands: Operands) -> Attended:
        mask = operands.mask
        top = None if mask is None else mask.amax(-1, keepdim=True).float()
        if mask is not None and top is not None and mask.dtype != torch.float16:
            swallowed = (top < _SWALLOWS) & (top > -math.inf)
            mask = (mask - torch.where(swallowed, top, 0).to(mask.dtype)).add_(swallowed, alpha=_SAFE)
        out, lse, generator = operator.forward(call, _launch(operands._replace(mask=mask)))
        if top is not None:
            lse = torch.where(top[..., 0] < _SWALLOWS, top[..., 0], lse)
        return Attended(out.transpose(1, 2), lse, generator)

    def run_backward(self, call: Call, operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
        by_token = attended._replace(out=attended.out.transpose(1, 2))
        dq, dk, dv, dmask, _ = operator.backward(call, _launch(operands), by_token, grad_out.transpose(1, 2))
        if (grad_mask := operands.grad_mask) is not None and dmask is not None:
            grad_mask += dmask.to(grad_mask.dtype).sum_to_size(grad_mask.shape)
        return Gradients(dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2))


def _launch(operands: Operands) -> Launch:
    q, k, v = (x.transpose(1, 2) for x in operands[:3])
    return Launch(q, k, v, operands.causal, operands.mask)


def _can_drop(call: Call) -> bool:
    """Packed calls are launched a few sequences at a time, so only their longest counts."""
    rows = call.q.shape[:2].numel() if call.packing is None else call.packing.max_length
    keys = call.k.shape[1] if call.kv_packing is None else call.kv_packing.max_length
    return call.dropout < 1 and call.q.shape[-2] * rows * keys <= MOST_DROPOUT_SCORES


backend = Efficient()
