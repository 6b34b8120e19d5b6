"""Remembers how `attention` checked and routed a call on q, k and v alone, so that a repeat skips both."""

from numbers import Number
from typing import Any

from torch import _C, Tensor
from torch.compiler import is_compiling

from anyattn.backends import autograd, replay
from anyattn.backends.prepared import Prepared
from anyattn.core.call import Call
from anyattn.core.describe import autocast, describe
from anyattn.core.memo import epoch
from anyattn.core.modes import is_transformed
from anyattn.core.packing import Packing
from anyattn.platforms.selection import platform_for

OPTIONS = "causal", "window", "scale", "softcap", "dropout", "deterministic", "return_lse"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    kv_packing: Packing | None,
    options: tuple[Any, ...],
    name: str | None,
) -> tuple[Tensor, Tensor] | None:
    """Output and LSE, or None if the call is not a plain eager one. `options` are the values of `OPTIONS`."""
    if is_compiling() or (kv_packing is not None and kv_packing is not packing):
        return None
    if not type(q) is type(k) is type(v) is Tensor or _C._len_torch_dispatch_stack() or is_transformed():
        return None
    if _C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    device = q.device
    if packing is not None:
        if type(packing) is not Packing or q.is_meta:
            return None
        if packing.cu_seqlens.device != device:
            packing = packing.to(device)
    entries = replay.table(packing)
    try:
        # fmt: off
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
            device, k.device, v.device, q.data_ptr() % 16, k.data_ptr() % 16, v.data_ptr() % 16,
            _C.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            _C._get_deterministic_algorithms(), options, name, epoch(),
        )
        # fmt: on
        prepared = entries.get(key)
    except (RuntimeError, TypeError):  # a tensor without memory of its own, or an option such as a list
        return None
    if prepared is None:
        if q.is_meta or not _is_immutable(options):
            return None
        prepared = entries[key] = _prepare(describe(q, k, v, packing=packing, **dict(zip(OPTIONS, options))), name)
    return prepared.run(q, k, v, packing)


def _is_immutable(x: Any) -> bool:
    return all(map(_is_immutable, x)) if type(x) is tuple else x is None or isinstance(x, (int, float, str, Number))


def _prepare(call: Call, name: str | None) -> Prepared:
    return Prepared(platform_for(call.q.device).route(call, name), autograd.placed(call))
