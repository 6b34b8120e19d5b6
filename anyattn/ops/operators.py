"""The operators of `dispatch.operator_schema`. They route when they run, so tracing touches no device."""

import functools
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing
from anyattn.compat.tensors import is_fake
from anyattn.core.call import Attended, Call, empty_lse, empty_output, lse_layout, output_layout
from anyattn.core.integers import on_host
from anyattn.core.offsets import graph_rule
from anyattn.core.packing import Packing
from anyattn.dispatch import attention, flops, formula
from anyattn.dispatch.operator_schema import ARGUMENTS, TENSOR_COUNT, unflatten
from anyattn.dispatch.placement import placed
from anyattn.kernels.buffer import contiguous_strides
from anyattn.ops import selective_checkpoint
from anyattn.platforms.selection import platform_for

_library = torch.library.Library("anyattn", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"attention({ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def _placed(arguments: tuple[Any, ...]) -> tuple[Call, str | None]:
    call, name = unflatten(*arguments)
    packing, keys = call.packing, call.kv_packing
    if (
        packing is None
        or keys is None
        or keys.parts[2] is not None
        or not (on_host(packing.parts[0]) and on_host(keys.parts[0]))
    ):
        return placed(call), name
    if is_capturing(call.q.device):
        raise RuntimeError(graph_rule(call.q.device))
    shared = _shared(packing)
    return placed(call._replace(packing=shared, kv_packing=shared if keys is packing else _shared(keys))), name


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


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """An input that gets no gradient has an empty tensor in its place."""
    q, k, v, bias, sinks = arguments[4:9]
    bias_grad = arguments[-3]
    extras = (q.new_empty(0) if x is None else x.new_empty(x.shape) for x in (bias if bias_grad else None, sinks))
    return *(empty_output(x, x.shape[-1]) for x in (q, k, v)), *extras


def _as_promised(x: Tensor, layout: tuple[tuple[int, ...], tuple[int, ...]]) -> Tensor:
    """A traced graph relies on the strides of the fake results, whichever backend serves."""
    return x if x.stride() == layout[1] and x.storage_offset() == 0 else x.new_empty_strided(*layout).copy_(x)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    call, name = _placed(arguments)
    out, lse, _ = attention.forward(platform_for(call.q.device), call, name)
    return _as_promised(out, output_layout(call.q, out.shape[-1])), _as_promised(lse, lse_layout(call.q))


def _backward(
    grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    call, name = _placed(arguments)
    gradients = attention.backward(platform_for(call.q.device), call, Attended(out, lse), grad_out, grad_lse, name)
    own = [_as_promised(grad, output_layout(x, x.shape[-1])) for grad, x in zip(gradients[:3], arguments)]  # type: ignore[arg-type]
    return *own, *[out.new_empty(0) if x is None else _as_promised(x, _dense_layout(x)) for x in gradients[3:]]


def _dense_layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return x.shape, contiguous_strides(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:TENSOR_COUNT])
    ctx.options = inputs[TENSOR_COUNT:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.options)
    bias_grad, return_lse = arguments[-3:-1]
    gradients: tuple[Any, ...]
    if torch.is_grad_enabled() and not is_fake(out):
        gradients = formula.backward(placed(unflatten(*arguments)[0]), None, grad_out, grad_lse)
    else:
        gradients = torch.ops.anyattn.attention_backward(
            grad_out, grad_lse if return_lse else None, out, lse, *arguments
        )
    dq, dk, dv, dbias, dsinks = gradients
    wanted = dq, dk, dv, dbias if bias_grad else None, None if tensors[4] is None else dsinks
    return *wanted, *[None] * (len(arguments) - len(wanted))


_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::attention", _fake_forward, lib=_library)
torch.library.register_fake("anyattn::attention_backward", _empty_gradients, lib=_library)
torch.library.register_autograd("anyattn::attention", _differentiate, setup_context=_save, lib=_library)
selective_checkpoint.register("anyattn::attention", _library)
