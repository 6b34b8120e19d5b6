"""The operators of `dispatch.operator_schema`. They route when they run, so tracing touches no device."""

import functools
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing, is_last_before_the_device
from anyattn.compat.scopes import without_autograd
from anyattn.compat.tensors import is_fake
from anyattn.core.call import Attended, Call, empty_lse, empty_output, lse_layout, output_layout
from anyattn.core.form import Packings
from anyattn.core.integers import on_host
from anyattn.core.offsets import graph_rule
from anyattn.core.packing import Packing
from anyattn.core.signature import UnsignedError, signature
from anyattn.dispatch import attention, cache, flops, formula, replay
from anyattn.dispatch.operator_schema import ARGUMENTS, Operands, unflatten
from anyattn.dispatch.placement import check_fits, placed
from anyattn.dispatch.routed import Routed
from anyattn.kernels.buffer import contiguous_strides
from anyattn.ops import selective_checkpoint
from anyattn.platforms.selection import platform_for

_library = torch.library.Library("anyattn", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"attention({ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {ARGUMENTS}) -> Tensor[]",
    tags=_TAGS,
)
_library.define("draw(Tensor drawn) -> (Tensor, Tensor)", tags=(*_TAGS, torch.Tag.nondeterministic_seeded))
_library.define("copy(Tensor x) -> Tensor", tags=_TAGS)  # a compiler would drop a `clone`
_SEED = Operands._fields.index("seed")  # the last


def _prepared(arguments: tuple[Any, ...]) -> tuple[Routed, Packings, list[Tensor]]:
    """What runs the call, and on what. One whose plan depends on no offsets is known again by its signature."""
    given = Operands(*arguments)
    try:
        key = Operands, signature(arguments)
    except UnsignedError:
        key = None
    if (routed := cache.entries.get(key)) is not None:
        check_fits(*(packings := given.packings()), given.q, given.k)
        return routed, packings, [*arguments[:3], *[getattr(given, name) for name in routed.form.names]]
    unplaced, name = unflatten(*arguments)
    call = placed(_sharing(unplaced))
    routed, packings = attention.plan(platform_for(call.q.device), call, name), (call.packing, call.kv_packing)
    if key is not None and packings == (unplaced.packing, unplaced.kv_packing) and call.ranges is given.ranges:
        cache.keep(key, routed)
    return routed, packings, routed.form.tensors(call)


def _sharing(call: Call) -> Call:
    packing, keys = call.packing, call.kv_packing
    if packing is None or keys is None or keys.parts[2] is not None:
        return call
    if not (on_host(packing.parts[0]) and on_host(keys.parts[0])):
        return call
    if is_capturing(call.q.device):
        raise RuntimeError(graph_rule(call.q.device))
    shared = _shared(packing)
    return call._replace(packing=shared, kv_packing=shared if keys is packing else _shared(keys))


def _shared(packing: Packing) -> Packing:
    """One object for equal values on the host, so that a batch's layers share what is derived from them."""
    groups = None if packing.groups is None else tuple(packing.groups.flatten().tolist())
    return _of_values(tuple(packing.cu_seqlens.tolist()), groups)


@functools.lru_cache(4)
def _of_values(offsets: tuple[int, ...], groups: Any) -> Packing:
    packing = Packing.from_cu_seqlens(offsets)
    if groups is not None:
        packing = Packing(packing.parts[0], torch.tensor(groups, dtype=torch.int32, device="cpu").view(-1, 3))
    return packing


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_output(q, v.shape[-1]), empty_lse(q, torch.promote_types(q.dtype, torch.float32))


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    flops.register(unflatten)
    return _empty_results(*arguments)


def _learned(given: Operands) -> list[str]:
    """The inputs that the backward gives a gradient for, after q, k and v."""
    return ["bias"] * given.bias_grad + ["sinks"] * (given.sinks is not None)


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    given = Operands(*arguments[4:])
    learned = [getattr(given, name) for name in _learned(given)]
    return [empty_output(x, x.shape[-1]) for x in given[:3]] + [x.new_empty(x.shape) for x in learned]


def _as_promised(x: Tensor, layout: tuple[tuple[int, ...], tuple[int, ...]]) -> Tensor:
    """A traced graph relies on the strides of the fake results, whichever backend serves."""
    return x if x.stride() == layout[1] and x.storage_offset() == 0 else x.new_empty_strided(*layout).copy_(x)


def _seed(arguments: tuple[Any, ...]) -> int:
    return 0 if len(arguments) <= _SEED or arguments[_SEED] is None else int(arguments[_SEED])


def _replayed(seed: int, routed: Routed, packings: Packings, tensors: list[Tensor]) -> Attended:
    with replay.seeded(seed, tensors[0].device):
        return routed.passes.forward(packings, tensors)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    q, seed = arguments[0], _seed(arguments)
    routed, packings, tensors = _prepared(arguments if seed else arguments[:_SEED])
    out, lse, _ = _replayed(seed, routed, packings, tensors) if seed else routed.passes.forward(packings, tensors)
    return _as_promised(out, output_layout(q, out.shape[-1])), _as_promised(lse, lse_layout(q))


def _backward(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    seed = _seed(arguments)
    routed, packings, tensors = _prepared(arguments if seed else arguments[:_SEED])
    attended = _replayed(seed, routed, packings, tensors) if seed else Attended(out, lse)
    gradients = routed.backward(packings, tensors, attended, grad_out, grad_lse)
    own = [_as_promised(grad, output_layout(x, x.shape[-1])) for grad, x in zip(gradients[:3], arguments)]  # type: ignore[arg-type]
    learned = [getattr(gradients, name) for name in _learned(Operands(*arguments))]
    return own + [_as_promised(x, (x.shape, contiguous_strides(x.shape))) for x in learned]


def _with_autograd(keys: Any, *arguments: Any) -> tuple[Tensor, ...]:
    """What `register_autograd` does, less a second trip through the dispatcher in each call of a compiled graph."""
    if torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in arguments]):
        return _Differentiable.apply(*arguments)
    return _forward(*arguments) if is_last_before_the_device(keys) else _below_autograd(*arguments)


def _below_autograd(*arguments: Any) -> tuple[Tensor, Tensor]:
    with without_autograd():
        return torch.ops.anyattn.attention.default(*arguments)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        results = _below_autograd(*arguments)
        ctx.save_for_backward(*results, *[x if isinstance(x, Tensor) else None for x in arguments])
        ctx.options = [None if isinstance(x, Tensor) else x for x in arguments]
        return results

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        out, lse, *tensors = ctx.saved_tensors
        given = Operands(*[option if x is None else x for x, option in zip(tensors, ctx.options)])
        if torch.is_grad_enabled() and not is_fake(out):
            if given.seed is not None:
                raise RuntimeError("higher derivatives cannot replay a vendor's dropout: use backend='reference'")
            found = formula.backward(placed(unflatten(*given)[0]), None, grad_out, grad_lse)._asdict()
        else:
            upstream = grad_out, grad_lse if given.return_lse else None
            gradients = torch.ops.anyattn.attention_backward(*upstream, out, lse, *given)
            found = dict(zip(["q", "k", "v", *_learned(given)], gradients))
        return tuple([found.get(name) if needed else None for name, needed in zip(given._fields, ctx.needs_input_grad)])


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention", _with_autograd, "Autograd", with_keyset=True)
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::attention", _fake_forward, lib=_library)
torch.library.register_fake("anyattn::attention_backward", _empty_gradients, lib=_library)
_library.impl("draw", replay.draw, "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::draw", replay.fake_draw, lib=_library)
_library.impl("copy", torch.clone, "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::copy", torch.empty_like, lib=_library)
selective_checkpoint.register("anyattn::attention", _library)
