"""The FlashAttention-2 inside torch, dense and packed, on CUDA and ROCm."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.fused.gpu import GpuBackend, aligned, dense, is_rocm, lse_unit, scaled
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients, Traits
from anyattn.core.packing import Packing


class TorchFlash(GpuBackend):
    name = "torch_flash"
    priority = 50
    kernel = SDPBackend.FLASH_ATTENTION
    capabilities = ("dense", "packed", "training", "causal", "window", "sinks", "dropout", "lse_grad")
    own_dropout = True

    def constraints(self, traits: Traits) -> Iterator[str]:
        reasons = list(super().constraints(traits))
        yield from reasons
        if not traits.square and (traits.causal or traits.window):
            if traits.top_left or is_rocm():
                yield "has one causal alignment, so here it needs as many keys as queries"
            elif not traits.causal:
                yield "misplaces a window's right side unless there are as many keys as queries"
        if traits.window and is_rocm():
            yield "does not support window on ROCm"
        if traits.deterministic and (traits.training or traits.layout == "packed"):
            yield "is not deterministic"
        if traits.layout == "packed" and not reasons and not _packs_its_lse(traits.device):
            yield "pads the LSE of packed sequences in this build of torch"

    def attend(self, call: Call) -> Attended:
        if call.dropout == 1:  # which the operator rejects
            return reference.forward(call)
        out, lse, *generator, _ = torch.ops.aten._flash_attention_forward.default(
            *map(aligned, call[:3]), *_sequences(call), call.dropout, call.right == 0, False, **_options(call)
        )
        lse = scaled(lse, lse_unit(lse.device, _dense_lse)).transpose(-1, -2)
        if _may_have_blind_rows(call):
            lse = lse.nan_to_num_(math.nan, -math.inf, -math.inf)
        _fill_outside(out, call.packing, 0)
        _fill_outside(lse, call.packing, -math.inf)
        return Attended(out, lse, generator if call.dropout > 0 else None)

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if call.dropout == 1:
            return reference.backward(call, attended, grad_out, None)
        out, lse, generator = attended
        lse = scaled(lse, 1 / lse_unit(lse.device, _dense_lse)).transpose(-1, -2)
        if _may_have_blind_rows(call):
            lse = lse.nan_to_num(math.nan, math.inf, math.inf)
        dq, dk, dv = torch.ops.aten._flash_attention_backward.default(
            *(dense(grad_out), *map(aligned, call[:3]), dense(out), lse.contiguous(), *_sequences(call)),
            *(call.dropout, call.right == 0, *(generator or (out.new_empty(2, dtype=torch.uint64),) * 2)),
            **_options(call),
        )
        for gradient, packing in ((dq, call.packing), (dk, call.kv_packing), (dv, call.kv_packing)):
            _fill_outside(gradient, packing, 0)
        return Gradients(dq, dk, dv)


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _sequences(call: Call) -> tuple[Tensor | None, Tensor | None, int, int]:
    """Offsets and longest lengths. A captured graph is replayed with other offsets, so it gets bounds."""
    q, k, packing, kv_packing = call.q, call.k, call.packing, call.kv_packing
    if packing is None or kv_packing is None:
        return None, None, q.shape[1], k.shape[1]
    q_longest, k_longest = (len(q), len(k)) if _is_captured(q) else (packing.max_length, kv_packing.max_length)
    # Told that the longest is 1, the operator assumes that no sequence is empty.
    return packing.cu_seqlens, kv_packing.cu_seqlens, max(q_longest, 2), max(k_longest, 2)


def _options(call: Call) -> dict[str, Any]:
    return {"scale": call.scale, "window_size_left": call.left, "window_size_right": call.right or None}


def _may_have_blind_rows(call: Call) -> bool:
    """The operator gives such rows an LSE of +inf."""
    if call.packing is not None:
        return call.packing is not call.kv_packing
    return call.right is not None and call.q.shape[1] > call.k.shape[1]


def _fill_outside(x: Tensor, packing: Packing | None, value: float) -> None:
    """The operator never writes the tokens past the last sequence."""
    if packing is None:
        return
    if _is_captured(x):
        outside = torch.arange(len(x), device=x.device) >= packing.cu_seqlens[-1]
        x.masked_fill_(outside.view(-1, *[1] * (x.dim() - 1)), value)
    elif (total := packing.host_offsets[-1]) < len(x):
        x[total:] = value


def _lse(x: Tensor, offsets: Tensor | None) -> Tensor:
    length = x.shape[-3]
    return torch.ops.aten._flash_attention_forward(x, x, x, offsets, offsets, length, length, 0.0, False, False)[1]


_dense_lse = functools.partial(_lse, offsets=None)


@functools.cache
def _packs_its_lse(device: torch.device) -> bool:
    """Whether a packed call's LSE is `[H, T]`. Older ROCm builds give `[sequences, H, longest]`."""
    x = torch.zeros(32, 3, 64, dtype=torch.float16, device=device)
    return _lse(x, torch.arange(0, 33, 16, dtype=torch.int32, device=device)).shape == (3, 32)


backend = TorchFlash()
