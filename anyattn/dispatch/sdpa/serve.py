"""Serves the arguments of `scaled_dot_product_attention` on a platform. Every microsecond here shows in small calls."""

from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_any_autocast_enabled, is_deterministic, is_eager, is_traced
from anyattn.compat.sdpa import switches
from anyattn.core.call import Call
from anyattn.core.describe import autocast, autocast_dtype
from anyattn.core.signature import UnsignedError, signature
from anyattn.dispatch import attention, cache, routing
from anyattn.dispatch.routed import Routed
from anyattn.dispatch.routing import Platform
from anyattn.dispatch.sdpa import handoff
from anyattn.dispatch.sdpa.arguments import Arguments, call_torch, compact, only_torch_serves, restore, translate


def serve(platform: Platform, arguments: Arguments) -> tuple[Tensor, str]:
    """The output, and the route: a backend's name, one of `handoff`'s, "traced", or "original" for torch's function."""
    key = None
    if is_eager() and type(arguments[0]) is type(arguments[1]) is type(arguments[2]) is Tensor:
        if is_any_autocast_enabled():
            arguments = autocast(arguments[0]), autocast(arguments[1]), autocast(arguments[2]), *arguments[3:]
        key = _key(*arguments)
        if (known := cache.entries.get(key)) is not None and (served := known(arguments)):
            return served
    if only_torch_serves(*arguments[:4]):
        return call_torch(*arguments), "original"
    call, leading = translate(*arguments)
    if is_traced(call.q):
        return restore(attention.attend_call(platform, call)[0], leading), "traced"
    if is_eager() and (key is None or key not in cache.entries):
        way = handoff.find(platform, call, arguments) or (key and _heads_first(platform, call, arguments))
        if way and key and not handoff.reads_mask(call):
            cache.keep(key, way)
        if way and (served := way(arguments)):
            return served
    out = attention.attend_call(platform, call)[0]
    return restore(out, leading), routing.route(platform, call.traits(), None).name


def _key(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: Any, is_causal: Any, scale: Any, gqa: Any
) -> tuple[Any, ...] | None:
    """All that torch's choice of kernel, or our plan, depends on; or None if that is not all in a signature."""
    if mask is not None and type(mask) is not Tensor and type(mask) is not torch.nn.Parameter:
        return None
    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor) or not type(is_causal) is type(gqa) is bool:
        return None
    try:
        layouts = signature((query, key, value) if mask is None else (query, key, value, mask))
    except UnsignedError:
        return None
    grads = torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad,
        mask is not None and mask.requires_grad,
    )
    cast = mask is not None and is_any_autocast_enabled() and autocast_dtype(query.device)
    return layouts, grads, cast, dropout_p, is_causal, scale, gqa, is_deterministic(), switches(query.is_cpu)


def _heads_first(platform: Platform, call: Call, arguments: Arguments) -> handoff.Way | None:
    """Our plan, if the tensors are the call's but for the order of their axes. Autograd then sees no transposition."""
    mask = arguments[3]
    fits = all(x.dim() == 4 and x.transpose(1, 2).shape == y.shape for x, y in zip(arguments[:3], call[:3]))  # type: ignore[union-attr]
    if not fits or (mask is not None and mask.dim() != 4) or handoff.reads_mask(call):
        return None
    routed = Routed(platform, call, None, heads_first=True)

    def run(arguments: Arguments) -> tuple[Tensor, str]:
        query, key, value, mask = arguments[:4]
        tensors = [query, key, value] if mask is None else [query, key, value, compact(mask)]
        return routed.run((None, None), tensors)[0], routed.backend.name

    return run
