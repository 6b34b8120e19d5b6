"""`attention`, and what tells how it is routed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends import registry
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.describe import Window, describe
from anyattn.core.packing import Packing
from anyattn.dispatch import autograd, routing
from anyattn.ops import operators, repeats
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
    mask: Tensor | None = None,
    block_mask: BlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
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
    if results := repeats.attend(q, k, v, packing, kv_packing, options, backend, extras):
        return results if return_lse else results[0]
    call = describe(
        q,
        k,
        v,
        packing=packing,
        kv_packing=kv_packing,
        causal=causal,
        window=window,
        scale=scale,
        mask=mask,
        block_mask=block_mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        deterministic=deterministic,
        return_lse=return_lse,
    )
    results = attend(call, backend)
    return results if return_lse else results[0]


def attend(call: Call, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Output and LSE of a described call, with gradients, eager or traced."""
    if operators.is_traced(call.q) and not autograd.needs_formula(call):
        return operators.attend(call, backend)
    if torch.compiler.is_compiling():
        return autograd.run(autograd.reference, call)
    return platform_for(call.q.device).attend(call, backend)


def explain(q: Tensor, k: Tensor, v: Tensor, *, backend: str | None = None, **options: Any) -> routing.Route:
    """How `attention` would route these arguments, without running it.

    `.backend` is a name, or None if nothing serves them; `.refusals` maps each backend that would not to its reason.
    """
    traits = describe(q, k, v, **options).traits()
    return routing.explain(platform_for(q.device).backends, traits, backend, exhaustive=True)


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
