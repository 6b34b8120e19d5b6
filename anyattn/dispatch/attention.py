"""Takes an attention call down: to the plan that it has, or the first time through checks and routing to a new one."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_any_autocast_enabled, is_deterministic, is_eager, is_traced
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients, changed, size_class
from anyattn.core.describe import autocast, describe
from anyattn.core.dropout import draw_noise
from anyattn.core.form import EXTRAS
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.core.signature import kind, signature
from anyattn.dispatch import cache, formula, operator_schema, routing
from anyattn.dispatch.placement import check_fits, placed, snapshot_of
from anyattn.dispatch.routed import Routed
from anyattn.dispatch.routing import Platform

OPTIONS = "causal", "window", "scale", "softcap", "dropout", "deterministic", "return_lse"


def attend(
    platform: Platform,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing | None,
    kv_packing: Packing | None,
    extras: tuple[Any, ...],
    options: tuple[Any, ...],
    name: str | None,
    neighborhood: Neighborhood | None = None,
) -> tuple[Tensor, Tensor]:
    """Output and LSE, with gradients. `extras` are the values of `EXTRAS`, or nothing; `options` those of `OPTIONS`."""
    key: Any = None
    class_key = None
    if is_eager() and (kv_packing is None or kv_packing is packing) and (options[1] is None or _is_plain(options[1])):
        try:
            if is_any_autocast_enabled():
                q, k, v = autocast(q), autocast(k), autocast(v)
            tensors, grad = [q, k, v], torch.is_grad_enabled()
            kinds: Any = grad and (q.requires_grad or k.requires_grad or v.requires_grad)
            if extras:
                tensors += [x if type(x) is Tensor else _tensor_of(x, q) for x in extras if x is not None]
                kinds = kinds, *[x if x is None else _kind(x, grad) for x in extras]
            types = (*map(type, options),)  # equal values can differ in what is refused, as 1 and 1 + 0j do
            key = signature(tensors), kinds, options, types, name, neighborhood, is_deterministic(), cache.epoch
            snapshot: Any = None if packing is None else snapshot_of(packing, q.device)
            table = cache.entries if snapshot is None else snapshot.plans
            routed, sequences = table.get(key), snapshot
            if snapshot is not None and snapshot.parts[1] is not None:
                sequences, *tensors[3:3] = snapshot.as_ranges(len(k))
            if routed is None and len(tensors) == 3:
                sizes = size_class(q.shape, k.shape, snapshot, snapshot), snapshot and snapshot.knows_lengths
                class_key = kind(key[0]), key[1:], q.shape[-2:], k.shape[-2], v.shape[-1], sizes
        except (TypeError, AttributeError, IndexError):  # a tensor with no memory, a list, or a bad argument
            key = routed = None
        if (alike := class_key and cache.entries.get(class_key)) and (routed := alike.refitted(snapshot, tensors)):
            check_fits(snapshot, snapshot, q, k)
            cache.keep(key, routed, table)
        if routed is not None:
            return routed.run((sequences, sequences), tensors)
    call = describe(q, k, v, packing=packing, kv_packing=kv_packing, **dict(zip(OPTIONS + EXTRAS, options + extras)))
    if neighborhood is not None:
        call = changed(call, neighborhood=neighborhood)
    if key is None or call.q.is_meta or formula.is_needed(call) or not _is_immutable(options):
        return attend_call(platform, call, name)
    routed = Routed(platform, placed(call, (snapshot, snapshot)), name)
    if class_key is not None:
        cache.keep(class_key, routed)
    return cache.keep(key, routed, table).run((sequences, sequences), tensors)


def attend_call(platform: Platform, call: Call, name: str | None = None) -> tuple[Tensor, Tensor]:
    """`attend` for a call that is described already, eager or traced."""
    if formula.is_needed(call):
        if not torch.compiler.is_compiling():
            routing.route(platform, call.traits(), name)  # a backend that is named and refuses is still an error
        return formula.attend(_with_noise(placed(call)))
    if is_traced(call.q):
        return operator_schema.attend(call, name)
    call = _with_noise(placed(call))
    routed = plan(platform, call, name)
    return routed.run((call.packing, call.kv_packing), routed.form.tensors(call))


def forward(platform: Platform, call: Call, name: str | None = None) -> Attended:
    """One pass of a `placed` call, without autograd."""
    routed = plan(platform, call, name)
    return routed.passes.forward((call.packing, call.kv_packing), routed.form.tensors(call))


def backward(
    platform: Platform,
    call: Call,
    attended: Attended,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    name: str | None = None,
) -> Gradients:
    routed = plan(platform, call, name)
    return routed.backward((call.packing, call.kv_packing), routed.form.tensors(call), attended, grad_out, grad_lse)


def plan(platform: Platform, call: Call, name: str | None) -> Routed:
    """Of a `placed` call. It is kept on the packing if it may depend on that one's lengths."""
    packing: Any = call.packing
    keys: Any = call.kv_packing
    blocks = call.block_mask
    tensors = *call[:3], call.mask, call.bias, blocks and blocks.grid, call.alibi_slopes, call.sinks, call.noise
    options = call.scale, call.left, call.right, call.top_left, call.softcap, call.dropout, call.neighborhood
    flags = call.deterministic, call.training, call.bias_grad, call.return_lse, call.stateless
    forms = packing and packing.form, keys and keys.form, packing is keys, blocks and blocks.block_size
    key = signature((*tensors, call.ranges, call.positions)), options, flags, forms, name, cache.epoch
    table = packing.plans if packing is keys and packing is not None and packing.knows_lengths else cache.entries
    return table.get(key) or cache.keep(key, Routed(platform, call, name), table)


def _with_noise(call: Call) -> Call:
    return call._replace(noise=draw_noise(call.q, call.k)) if call.dropout > 0 and call.noise is None else call


def _tensor_of(extra: Any, q: Tensor) -> Any:
    return extra.grid if type(extra) is BlockMask else extra.ranges_for(q) if type(extra) is RangeMask else extra


def _kind(extra: Any, grad: bool) -> Any:
    if type(extra) is RangeMask:
        return RangeMask
    return extra.block_size if type(extra) is BlockMask else grad and extra.requires_grad


def _is_plain(window: Any) -> bool:
    """Whether an equal window means the same: a float would equal an int, but is refused."""
    return type(window) is tuple and all([side is None or type(side) is int for side in window])


def _is_immutable(x: Any) -> bool:
    return all(map(_is_immutable, x)) if type(x) is tuple else x is None or isinstance(x, (int, float, str, Number))
