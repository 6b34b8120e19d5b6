"""Attention as torch operators, for compiled graphs, dispatch modes and tensors without data.

They route when they run, so tracing touches no device. Plain eager calls skip them, which saves their host cost.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, empty_lse, empty_output
from anyattn.core.dropout import draw_noise
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing
from anyattn.dispatch import autograd, replay
from anyattn.ops import flops, selective_checkpoint, traced

_TENSORS = "bias sinks mask grid alibi_slopes noise cu_q cu_k groups starts block_table"
_ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _TENSORS.split())}, "
    "float scale, SymInt? left, SymInt? right, bool top_left, int[]? block_size, SymInt[]? neighborhood, "
    "float? softcap, float dropout, bool deterministic, bool training, bool bias_grad, bool return_lse, str? backend"
)
_TENSOR_COUNT = 3 + len(_TENSORS.split())

_library = torch.library.Library("anyattn", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"attention_backward(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def is_traced(x: Tensor) -> bool:
    """Whether something needs to see the call as one operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or x.is_meta
        or isinstance(x, torch._subclasses.FakeTensor)
    )


def attend(call: Call, backend: str | None) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        flops.register(unflatten)
    return torch.ops.anyattn.attention(*flatten(call, backend))


def flatten(call: Call, backend: str | None) -> tuple[Any, ...]:
    """The operators' arguments."""
    packing, keys, blocks = call.packing, call.kv_packing, call.block_mask
    # Host offsets are passed where they are: the operator checks them there, then moves them.
    return (
        call.q,
        call.k,
        call.v,
        call.bias,
        call.sinks,
        call.mask,
        None if blocks is None else blocks.grid,
        call.alibi_slopes,
        draw_noise(call.q, call.k) if call.dropout > 0 and call.noise is None else call.noise,
        None if packing is None else packing.cu_seqlens,
        None if keys is None or keys is packing else keys.cu_seqlens,
        *((None, None, None) if keys is None else (keys.groups, keys.starts, keys.block_table)),
        call.scale,
        call.left,
        call.right,
        call.top_left,
        None if blocks is None else list(blocks.block_size),
        None if call.neighborhood is None else call.neighborhood.flatten(),
        call.softcap,
        call.dropout,
        call.deterministic,
        call.training,
        call.bias_grad,
        call.return_lse,
        backend,
    )


def unflatten(*arguments: Any) -> tuple[Call, str | None]:
    q, k, v, bias, sinks, mask, grid, alibi_slopes, noise, cu_q, cu_k, groups, starts, table = arguments[:_TENSOR_COUNT]
    scale, left, right, top_left, block_size, neighborhood, softcap, dropout, *flags, name = arguments[_TENSOR_COUNT:]
    packing = None if cu_q is None else Packing(cu_q, groups)
    call = Call(
        *(q, k, v, scale, packing),
        packing if cu_k is None else Packing(cu_k, None, starts, table),
        *(left, right, top_left, mask, bias),
        None if grid is None else BlockMask(grid, block_size),
        None if neighborhood is None else Neighborhood.unflatten(neighborhood),
        *(alibi_slopes, softcap, sinks, dropout, noise, *flags),
    )
    return call._replace(stateless=True), name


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


def _as_promised(results: tuple[Any, ...], promised: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A traced graph relies on the strides of the fake results, whichever backend serves."""
    return tuple(
        like if x is None else x if x.stride() == like.stride() and x.storage_offset() == 0 else like.copy_(x)
        for x, like in zip(results, promised)
    )


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    attended = autograd.forward(*traced.routed(*unflatten(*arguments)))
    return _as_promised(attended[:2], _empty_results(*arguments))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    grad_out, grad_lse, out, lse = arguments[:4]
    gradients = autograd.backward(*traced.routed(*unflatten(*arguments[4:])), Attended(out, lse), grad_out, grad_lse)
    return _as_promised(gradients, _empty_gradients(*arguments))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSOR_COUNT])
    ctx.options = inputs[_TENSOR_COUNT:]


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.options)
    bias_grad, return_lse = arguments[-3:-1]
    gradients: tuple[Any, ...]
    if torch.is_grad_enabled() and not torch._subclasses.fake_tensor.is_fake(out):
        gradients = autograd.formula_gradients(autograd.placed(unflatten(*arguments)[0]), grad_out, grad_lse)
    else:
        gradients = torch.ops.anyattn.attention_backward(
            grad_out, grad_lse if return_lse else None, out, lse, *arguments
        )
    dq, dk, dv, dbias, dsinks = gradients
    wanted = dq, dk, dv, dbias if bias_grad else None, None if tensors[4] is None else dsinks
    return *wanted, *[None] * (len(arguments) - len(wanted))


# A graph may reuse a buffer of offsets without a trace, so a replay derives its work lists from them each time.
_library.impl("attention", functools.partial(replay.repeat, _forward), "CompositeExplicitAutograd")
_library.impl("attention_backward", functools.partial(replay.repeat, _backward), "CompositeExplicitAutograd")
torch.library.register_fake("anyattn::attention", _fake_forward, lib=_library)
torch.library.register_fake("anyattn::attention_backward", _empty_gradients, lib=_library)
torch.library.register_autograd("anyattn::attention", _differentiate, setup_context=_save, lib=_library)
selective_checkpoint.register("anyattn::attention", _library)
