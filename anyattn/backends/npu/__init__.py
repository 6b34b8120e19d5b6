"""Ascend's fused attention operator, from torch-npu."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import import_failure
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.npu.cutting import MAX_TOKENS, Launch, launches
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients, Traits

_MAX_HEAD_SIZE = 512
_MAX_HEADS = 256
_MAX_BATCH = 2**21
_LANES = 8  # each softmax statistic is stored this many times over
_WITHOUT_OPERATOR = re.compile(r"Ascend310.*|Ascend910(Premium|Pro)?[AB]")


class Npu(FusedBackend):
    """It refuses a bias, which the operator would round to the query's dtype and give no gradient."""

    name = "npu"
    priority = 60
    capabilities = ("dense", "packed", "training", "causal", "window", "mask", "sinks", "dropout", "lse_grad")
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    own_dropout = True

    def unavailable(self) -> str | None:
        return import_failure("torch_npu")

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.device.type == "npu":
            chip = torch.get_device_module("npu").get_device_name(traits.device)
            if _WITHOUT_OPERATOR.fullmatch(chip):
                yield f"needs an Atlas A2 chip or later, got {chip}"
        if (size := max(traits.head_size, traits.value_size + traits.lse_grad)) > _MAX_HEAD_SIZE:
            yield f"head size {size} is above {_MAX_HEAD_SIZE}"
        if traits.heads > _MAX_HEADS:
            yield f"{traits.heads} heads are above {_MAX_HEADS}"
        if traits.layout == "dense" and traits.sequences > _MAX_BATCH:
            yield f"takes a batch of at most {_MAX_BATCH}"
        if max(traits.q_length, traits.k_length) > MAX_TOKENS:
            yield f"takes at most {MAX_TOKENS} tokens on the token axis"
        if traits.top_left and traits.window and not traits.square and not traits.mask:
            yield "aligns a window bottom-right only, and queries and keys may differ in number"
        if traits.layout != "dense" and traits.training and traits.left == traits.right == 0:
            yield "CANN refuses the backward of a packed window that holds only the diagonal"

    def attend(self, call: Call) -> Attended:
        if call.dropout == 1:
            return reference.forward(call)
        q, (k, v) = call.q, _shown_keys(call)
        parts, states = [], []
        for launch in launches(call):
            queries = q[launch.queries]
            out, peak, total, _, *state = torch.ops.npu.npu_fusion_attention(
                queries, k[launch.keys], v[launch.keys], **_options(call, launch), scale=call.scale
            )
            lse = peak[..., 0] + total[..., 0].log()
            lse = lse.mT if launch.places is None else lse.flatten()[launch.places]
            if launch.blind is not None:
                out, lse = out.masked_fill(launch.blind[..., None], 0), lse.masked_fill(launch.blind, -math.inf)
            parts.append((launch.queries, out, lse))
            states.append(dict(zip(("seed", "offset", "numels"), state)))
        out = _assembled(q, q.shape, q.dtype, 0, [(index, out) for index, out, _ in parts])
        lse = _assembled(q, q.shape[:-1], torch.float32, -math.inf, [(index, lse) for index, _, lse in parts])
        return Attended(out, lse, tuple(states))

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if call.dropout == 1:
            return reference.backward(call, attended, grad_out, None)
        q, (k, v) = call.q, _shown_keys(call)
        dq_parts, dk, dv = [], None, None
        for number, launch in enumerate(launches(call)):
            dy, lse = grad_out[launch.queries], attended.lse[launch.queries]
            if launch.blind is not None:
                dy, lse = dy.masked_fill(launch.blind[..., None], 0), lse.masked_fill(launch.blind, 0)
            # With the LSE as the maximum and 1 as the sum, the operator recovers the same weights.
            peak = _statistic(launch, lse)
            with _ordered_sums(call):
                dq, dk_part, dv_part, *_ = torch.ops.npu.npu_fusion_attention_grad(
                    *(q[launch.queries], k[launch.keys], v[launch.keys], dy),
                    **_options(call, launch),
                    **(attended.saved[number] if call.dropout else {}),
                    scale_value=call.scale,
                    softmax_max=peak,
                    softmax_sum=torch.ones_like(peak),
                    attention_in=attended.out[launch.queries],
                )
            dq_parts.append((launch.queries, dq))
            dk, dv = _added(dk, k, launch.keys, dk_part), _added(dv, v, launch.keys, dv_part)
        dk, dv = (torch.zeros_like(x) if total is None else total.to(x.dtype) for total, x in ((dk, k), (dv, v)))
        return Gradients(_assembled(q, q.shape, q.dtype, 0, dq_parts), dk, dv)


@contextlib.contextmanager
def _ordered_sums(call: Call) -> Iterator[None]:
    """CANN's backward has a deterministic form, and only torch's global switch selects it."""
    switches = call.deterministic and not torch.are_deterministic_algorithms_enabled()
    if switches:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if switches:
            torch.use_deterministic_algorithms(False)


def _options(call: Call, launch: Launch) -> dict[str, Any]:
    return {"head_num": call.q.shape[-2], "keep_prob": 1 - call.dropout, **launch.options}


def _shown_keys(call: Call) -> tuple[Tensor, Tensor]:
    """Keys and values with zeros where the mask hides them from every query, since the operator multiplies them."""
    if call.mask is None:
        return call.k, call.v
    shown = call.mask.any(2)
    if shown.shape[1] > 1:
        shown = shown.unflatten(1, (call.k.shape[2], -1)).any(2)
    hidden = ~shown.mT[..., None]
    return call.k.masked_fill(hidden, 0), call.v.masked_fill(hidden, 0)


def _statistic(launch: Launch, values: Tensor) -> Tensor:
    """`[..., tokens, H]` in the operator's layout."""
    if launch.places is None:
        values = values.mT
    else:
        values = values.new_empty(values.numel()).scatter_(0, launch.places.flatten(), values.flatten()).view_as(values)
    return values[..., None].expand(*values.shape, _LANES).contiguous()


def _assembled(
    like: Tensor, shape: torch.Size, dtype: torch.dtype, fill: float, parts: list[tuple[Any, Tensor]]
) -> Tensor:
    if len(parts) == 1 and parts[0][1].shape == shape:
        return parts[0][1]
    whole = like.new_full(shape, fill, dtype=dtype)
    for index, part in parts:
        whole[index] = part
    return whole


def _added(total: Tensor | None, like: Tensor, index: Any, part: Tensor) -> Tensor:
    if total is None and part.shape == like.shape:
        return part
    total = torch.zeros_like(like, dtype=torch.float32) if total is None else total.float()
    total[index] += part
    return total


backend = Npu()
