"""Routes and places an operator's call. A graph passes bare offsets, so its packings are new and know nothing."""

import functools
from typing import Any

import torch

from anyattn.backends import triton
from anyattn.backends.base import Backend
from anyattn.backends.triton import kernels
from anyattn.core.call import Call
from anyattn.core.integers import on_host
from anyattn.core.packing import Packing
from anyattn.dispatch import autograd
from anyattn.platforms.selection import platform_for


def routed(call: Call, name: str | None) -> tuple[Backend, Call]:
    """The backend, and the call as `autograd.placed` gives it."""
    call = _placed(call)
    return platform_for(call.q.device).route(call, name), call


def _placed(call: Call) -> Call:
    packing, keys, device = call.packing, call.kv_packing, call.q.device
    if packing is None or keys is None or keys.starts is not None:
        return autograd.placed(call)
    if on_host(packing.cu_seqlens) and on_host(keys.cu_seqlens):
        shared = _shared(packing)
        return autograd.placed(call._replace(packing=shared, kv_packing=shared if keys is packing else _shared(keys)))
    if not (
        packing.device == keys.device == device and triton.backend.serves(device) and kernels("checks").suits(device)
    ):
        return autograd.placed(call)
    rows, columns = len(call.q), len(call.k)
    kernels("checks").require_offsets(keys.cu_seqlens, min(rows, columns) if keys is packing else columns)
    if keys is not packing:
        kernels("checks").require_offsets(packing.cu_seqlens, rows)
    return call


def _shared(packing: Packing) -> Packing:
    """One object for equal values, so that a batch's layers share what is derived from them."""
    groups = None if packing.groups is None else tuple(packing.groups.flatten().tolist())
    return _of_values(tuple(packing.cu_seqlens.tolist()), groups)


@functools.lru_cache(4)
def _of_values(offsets: tuple[int, ...], groups: Any) -> Packing:
    packing = Packing.from_cu_seqlens(offsets)
    if groups is not None:
        packing = Packing(packing.cu_seqlens, torch.tensor(groups, dtype=torch.int32, device="cpu").view(-1, 3))
    return packing
