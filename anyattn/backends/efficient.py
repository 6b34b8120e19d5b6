"""Torch's memory-efficient operator: any head size, float32, masks and older GPUs, on CUDA and ROCm."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.common.piecewise import Operands, PiecewiseBackend
from anyattn.backends.common.torch_gpu import GpuBackend, aligned, dense, is_rocm, lse_unit, scaled
from anyattn.core.call import Attended, Call, Gradients, Traits

_MOST_ELEMENTS = 2**31 - 1  # in one batch row, which the kernel indexes in 32 bits
_LSE_STEP = 32
_FEW_QUERIES = 64  # they leave a tile part empty, which the other heads of their group can fill
# The kernel multiplies scores by log2(e), which turns `finfo.min` into -inf. A row whose whole bias is below the
# first number is moved to the second, which swallows its scores just the same.
_SWALLOWS, _SAFE = -(2.0**36), -(2.0**40)


class Efficient(GpuBackend, PiecewiseBackend):
    name = "efficient"
    priority = 40
    kernel = SDPBackend.EFFICIENT_ATTENTION
    capabilities = (
        *("dense", "training", "causal", "window", "mask", "bias", "bias_grad"),
        *("block_mask", "alibi_slopes", "sinks", "lse_grad"),
    )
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
        return 1 if call.q.shape[1] <= _FEW_QUERIES else call.q.shape[2]

    def working_dtype(self, call: Call) -> torch.dtype:
        """The mask must have the inputs' dtype, so they widen rather than have it rounded."""
        exact = call.alibi_slopes is None and (call.bias is None or call.bias.dtype == call.q.dtype)
        return call.q.dtype if exact else torch.float32

    def run(self, call: Call, operands: Operands) -> Attended:
        q, k, v, mask, causal, scale, *_ = operands
        top = None if mask is None else mask.amax(-1, keepdim=True).float()
        if mask is not None and top is not None and mask.dtype != torch.float16:
            swallowed = (top < _SWALLOWS) & (top > -math.inf)
            mask = (mask - torch.where(swallowed, top, 0).to(mask.dtype)).add_(swallowed, alpha=_SAFE)
        out, lse = _attend(*_by_token(q, k, v), _bias(mask, q), causal, scale)
        lse = scaled(lse[..., : q.shape[2]], lse_unit(q.device, _plain_lse))
        if top is not None:
            lse = torch.where(top[..., 0] < _SWALLOWS, top[..., 0], lse)
        return Attended(out.transpose(1, 2), lse)

    def run_backward(self, call: Call, operands: Operands, attended: Attended, grad_out: Tensor) -> Gradients:
        q, k, v, mask, causal, scale, _, grad_mask = operands
        out, lse, _ = attended
        lse = scaled(lse, 1 / lse_unit(q.device, _plain_lse))
        lse = F.pad(lse, (0, 0 if is_rocm() else -lse.shape[-1] % _LSE_STEP), value=math.inf)
        unused = torch.empty((), dtype=torch.int64, device=q.device if is_rocm() else "cpu")
        dq, dk, dv, dmask = torch.ops.aten._efficient_attention_backward.default(
            *(dense(grad_out.transpose(1, 2)), *_by_token(q, k, v), _bias(mask, q), dense(out.transpose(1, 2))),
            *(None, None, q.shape[2], k.shape[2], dense(lse), 0.0, unused, unused, int(causal), call.bias_grad),
            scale=scale,
            num_splits_key=1 if call.deterministic and not is_rocm() else None,
        )
        if grad_mask is not None:
            grad_mask += dmask.to(grad_mask.dtype).sum_to_size(grad_mask.shape)
        return Gradients(dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2))


def _by_token(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return aligned(q.transpose(1, 2)), aligned(k.transpose(1, 2)), aligned(v.transpose(1, 2))


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    """`[b, heads, rows, keys]`, with each row on a 16-byte boundary."""
    if mask is None:
        return None
    keys = mask.shape[3]
    mask = aligned(F.pad(mask, (0, -keys % 8)) if keys % 8 else mask)
    return mask[..., :keys].expand(*q.shape[:3], keys)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._efficient_attention_forward.default(
        q, k, v, bias, None, None, None, None, 0.0, int(causal), True, scale=scale
    )[:2]


def _plain_lse(x: Tensor) -> Tensor:
    return _attend(x, x, x, None, False, 1.0)[1]


backend = Efficient()
