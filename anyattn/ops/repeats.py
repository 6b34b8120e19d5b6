"""Remembers how `attention` checked and routed a call, so that a repeat skips both."""

from numbers import Number
from typing import Any

from torch import _C, Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from anyattn.compat.modes import is_transformed
from anyattn.core.block_mask import BlockMask
from anyattn.core.describe import autocast, describe
from anyattn.core.memo import epoch
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing
from anyattn.dispatch import autograd, replay
from anyattn.dispatch.autograd import EXTRAS
from anyattn.dispatch.prepared import Prepared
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
    extras: tuple[Any, ...] = (),
    neighborhood: Neighborhood | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Output and LSE, or None if the call is not a plain eager one.

    `options` are the values of `OPTIONS`; `extras` those of `EXTRAS`, or nothing if all are None.
    """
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
    entries = replay.table(packing, neighborhood, device)
    try:
        # fmt: off
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
            device, k.device, v.device, q.data_ptr() % 16, k.data_ptr() % 16, v.data_ptr() % 16,
            _C.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
            _C._get_deterministic_algorithms(), options, name, epoch(), extras and tuple(map(_signed, extras)),
        )
        # fmt: on
        prepared = entries.get(key)
    except (RuntimeError, TypeError):  # a tensor without memory of its own, a subclass, or an option such as a list
        return None
    if prepared is None:
        if q.is_meta or not _is_immutable(options):
            return None
        call = describe(q, k, v, packing=packing, **dict(zip(OPTIONS + EXTRAS, options + extras)))
        if autograd.needs_formula(call):
            return None
        call = call if neighborhood is None else call._replace(neighborhood=neighborhood)
        prepared = entries[key] = Prepared(platform_for(device).route(call, name), autograd.placed(call))
    if extras:
        return prepared.run(q, k, v, packing, *[x for x in extras if x is not None])
    return prepared.run(q, k, v, packing)


def _signed(x: Any) -> Any:
    if x is None:
        return None
    kind = type(x)
    if kind is Tensor or kind is Parameter:
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16, x.requires_grad and _C.is_grad_enabled()
    if kind is BlockMask:
        return _signed(x.grid), x.block_size
    raise TypeError


def _is_immutable(x: Any) -> bool:
    return all(map(_is_immutable, x)) if type(x) is tuple else x is None or isinstance(x, (int, float, str, Number))
