"""Torch's flex attention. Each new set of options compiles for seconds, so it runs only when asked for by name."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import triton_failure
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.torch_gpu import aligned
from anyattn.core.call import Attended, Call, Gradients, Traits

_BLOCK = 128
_MAX_HEAD_SIZE = 256
_MAX_ROWS = 32768  # batch times heads, which share one axis of the launch grid


class Flex(FusedBackend):
    name = "flex"
    priority = 20
    capabilities = ("dense", "training", "causal", "window", "alibi_slopes", "softcap", "sinks", "lse_grad")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    size_step = 32
    device_type = "cuda"  # on the CPU it has neither an LSE nor a backward

    def unavailable(self) -> str | None:
        return triton_failure() if torch.backends.cuda.is_built() else "this torch is not a CUDA or ROCm build"

    def by_name_only(self, device: torch.device) -> str | None:
        return "compiles for each new set of options, so it runs only when asked for by name"

    def constraints(self, traits: Traits) -> Iterator[str]:
        if traits.device.type != self.device_type:
            yield f"needs a GPU tensor, got one on {traits.device}"
        if (size := max(traits.head_size, traits.value_size + traits.lse_grad)) > _MAX_HEAD_SIZE:
            yield f"head size {size} is above {_MAX_HEAD_SIZE}"
        if (rows := traits.sequences * traits.heads) > _MAX_ROWS:
            yield f"batch times heads, up to {rows}, is above {_MAX_ROWS}"
        if traits.stateless:
            yield "calls the compiler itself, so it cannot run inside a traced or distributed call"

    def attend(self, call: Call) -> Attended:
        return Attended(*_attend(call, *(x.detach() for x in call[:3])))

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        """Its backward is public only through autograd, so the forward runs again."""
        leaves = [x.detach().requires_grad_() for x in call[:3]]
        with torch.enable_grad():
            out, lse = _attend(call, *leaves)
        # These keys hold only this share of each row's weight, if the row has a sink or keys elsewhere.
        share = (lse.detach() - attended.lse).exp().nan_to_num(0)
        grad_lse = share * ((out.detach().float() - attended.out) * grad_out).sum(-1)
        return Gradients(*torch.autograd.grad((out, lse), leaves, (grad_out * share[..., None], grad_lse)))


@functools.cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    # Numbers reach the kernel in tensors, so that a new length or window compiles nothing.
    diagonal = torch.arange(q.shape[1], device=q.device) + (0 if call.top_left else k.shape[1] - q.shape[1])
    # Under 128 queries torch picks its decoding kernel, which has no configuration for more rows than a block.
    crowded = q.shape[1] * (q.shape[2] // k.shape[2]) > _BLOCK
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "return_lse is deprecated")  # its successor is not in every supported torch
        out, lse = _compiled()(
            *(aligned(x).transpose(1, 2) for x in (q, k, v)),
            score_mod=_score_mod(call, diagonal),
            block_mask=None if call.left is None and call.right is None else _band(call, diagonal),
            scale=call.scale,
            enable_gqa=q.shape[2] != k.shape[2],
            return_lse=True,
            kernel_options={"FORCE_USE_FLEX_ATTENTION": True} if crowded else None,
        )
    return out.transpose(1, 2), lse.transpose(1, 2)


def _score_mod(call: Call, diagonal: Tensor) -> Callable[..., Tensor] | None:
    if call.softcap is None and call.alibi_slopes is None:
        return None
    cap = None if call.softcap is None else diagonal.new_full((), call.softcap, dtype=torch.float32)
    slopes = None if call.alibi_slopes is None else call.alibi_slopes.float().expand(len(call.q), -1).contiguous()

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        return score if slopes is None else score - slopes[batch, head] * (key - diagonal[row]).abs()

    return score_mod


def _band(call: Call, diagonal: Tensor) -> Any:
    """The block mask, in memory linear in length but for one flag per pair of blocks."""
    from torch.nn.attention.flex_attention import BlockMask

    rows, keys = len(diagonal), call.k.shape[1]
    left, right = (rows + keys if side is None else side for side in (call.left, call.right))
    first, last = diagonal - left, diagonal + right
    top = torch.arange(0, rows, _BLOCK, device=diagonal.device)[:, None]
    bottom = (top + _BLOCK - 1).clamp(max=rows - 1)
    start = torch.arange(math.ceil(keys / _BLOCK), device=diagonal.device) * _BLOCK
    full = (first[bottom] <= start) & (start + _BLOCK - 1 <= last[top].clamp(max=keys - 1))
    partial = (first[top] < start + _BLOCK) & (start <= last[bottom]) & ~full
    lists: Any = [
        part[None, None].int()
        for flags in (partial, full)
        for part in (flags.sum(1), flags.byte().argsort(dim=1, descending=True, stable=True))
    ]

    def mask_mod(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (first[row] <= key) & (key <= last[row])

    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_BLOCK, mask_mod=mask_mod, seq_lengths=(rows, keys))  # type: ignore[misc]


backend = Flex()
