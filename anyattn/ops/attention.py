"""`attention`, and what tells how it is routed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends import registry
from anyattn.backends.common.kernel_passes import KernelBackend
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.describe import Window, describe
from anyattn.core.dropout import noise_size
from anyattn.core.form import Form
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.dispatch import routing
from anyattn.dispatch.attention import attend_call
from anyattn.dispatch.placement import placed
from anyattn.ops import dtensor, operators  # noqa: F401 (importing it registers the operators)
from anyattn.platforms.selection import current_platform, platform_for


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    packing: Packing | None = None,
    kv_packing: Packing | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: Tensor | RangeMask | None = None,
    block_mask: BlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,  # a default of 0.0 would be symbolic in a dynamic graph, and then break its checkpoints
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention, dense or packed, on the fastest backend that takes every option.

    q: `[B, Sq, H, D]`, k: `[B, Sk, Hk, D]`, v: `[B, Sk, Hk, Dv]` -> `[B, Sq, H, Dv]`; `Hk` divides `H`.
    With `packing`, one token axis `[T, ...]` replaces the first two. A query that sees no key gives 0.

    Args:
        packing, kv_packing: the sequences of the queries and of the keys; the second defaults to the first.
        causal: True or "bottom_right", where the last query sees every key, or "top_left". For 2 queries and 5 keys:

                bottom_right  1 1 1 1 0     top_left  1 0 0 0 0
                              1 1 1 1 1               1 1 0 0 0

        window: `(left, right)` keys around that diagonal, both inclusive; None is unbounded.
        scale: the factor on `q.k`, by default `D ** -0.5`.
        mask, bias: bool (True takes part) and float; they broadcast to `[B, H, Sq, Sk]`. Dense calls only.
            `mask` may also be a `RangeMask`, dense or packed.
        block_mask: a `BlockMask`. Dense calls only.
        alibi_slopes: `[H]` or `[sequences, H]`; adds `-slope * abs(distance from the diagonal)`.
        softcap: scores become `softcap * tanh(score / softcap)`, before bias, ALiBi and masks.
        sinks: `[H]` logits that join the softmax's denominator.
        dropout: the share of weights to drop, following torch's generator.
        deterministic: the same bits on every run, and for a packed sequence whatever it is packed with.
        return_lse: also return the natural log-sum-exp, float32 and shaped `out.shape[:-1]`.
        backend: a backend's name. It bypasses the filters, and its refusal is an error.
    """
    plain = mask is None and block_mask is None and bias is None and alibi_slopes is None and sinks is None
    options = causal, window, scale, softcap, dropout, deterministic, return_lse
    extras = () if plain else (mask, bias, block_mask, alibi_slopes, sinks)
    if (type(q) is not Tensor or extras) and dtensor.has_dtensor((q, *extras)):
        results = dtensor.attend(q, k, v, packing, kv_packing, extras, options, backend)
    elif isinstance(q, Tensor):
        results = platform_for(q.device).attention(q, k, v, packing, kv_packing, extras, options, backend)
    else:
        raise TypeError(f"q, k and v must be tensors, got {', '.join(type(x).__name__ for x in (q, k, v))}")
    return results if return_lse else results[0]


def attend(call: Call, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Output and LSE of a described call, with gradients, eager or traced."""
    return attend_call(platform_for(call.q.device), call, backend)


class Explanation(NamedTuple):
    backend: str | None  # None if nothing serves the call
    refusals: dict[str, str]  # why each backend that was passed over does not
    kernels: dict[str, list[str]]  # for "forward" and "backward", those of ours that the pass launches, in order


def explain(q: Tensor, k: Tensor, v: Tensor, *, backend: str | None = None, **options: Any) -> Explanation:
    """How `attention` would route these arguments, and which of our kernels it would launch. It compiles nothing."""
    call = describe(q, k, v, **options)
    route = routing.explain(platform_for(q.device), call.traits(), backend, exhaustive=True)
    chosen = registry.backends().get(route.backend or "")
    if not isinstance(chosen, KernelBackend) or not (call.q.numel() and call.k.numel()):
        return Explanation(*route, {})
    noise = call.q.new_empty(noise_size(call.q, call.k), dtype=torch.int32) if call.dropout > 0 else None
    call = placed(call._replace(noise=noise))
    return Explanation(*route, chosen.plan(Form(call), call).kernels())


class BackendInfo(NamedTuple):
    name: str
    priority: int
    operations: tuple[str, ...]
    capabilities: tuple[str, ...]
    available: bool
    reason: str | None  # why it is not available


def list_backends() -> list[BackendInfo]:
    """Every platform's backends, highest priority first. This imports the optional packages of the current one's."""
    platform = current_platform()
    served = platform.backends + platform_for(torch.device("cpu")).backends
    listed = []
    for one in registry.backends().values():
        usable = one in served or one.name not in registry.BUILT_IN
        reason = one.unavailable() if usable else None
        if reason is None and one not in served:
            reason = f"is not a backend of the {platform.name} platform"
        listed.append(BackendInfo(one.name, one.priority, (*one.operations,), (*one.capabilities,), not reason, reason))
    return listed
