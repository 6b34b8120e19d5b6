"""Runs a Call on a backend, under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.backends import replay
from anyattn.backends.base import Backend
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.dropout import draw_noise
from anyattn.core.modes import is_transformed


def placed(call: Call) -> Call:
    """The call with its packings on q's device and checked against the tensors."""
    packing, kv_packing = call.packing, call.kv_packing
    if kv_packing is None:
        return call
    q_tokens, k_tokens = call.q.shape[:-2], call.k.shape[:-2]
    if packing is not None:
        packing.check_fits(q_tokens)
    if kv_packing is not packing or k_tokens != q_tokens:
        kv_packing.check_fits(k_tokens)
    device = call.q.device
    if kv_packing.device == device and (packing is None or packing is kv_packing or packing.device == device):
        return call
    moved = kv_packing.to(device)
    return call._replace(packing=moved if packing is kv_packing else packing and packing.to(device), kv_packing=moved)


def forward(backend: Backend, call: Call) -> Attended:
    """A backend's forward on a `placed` call, as `Backend.forward` expects to be run."""
    return _run_pass(backend, "forward", (call,))


def backward(backend: Backend, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    return _run_pass(backend, "backward", (call, attended, grad_out, grad_lse))


def _run_pass(backend: Backend, name: str, arguments: tuple[Any, ...]) -> Any:
    call = arguments[0]
    tensors: list[Tensor] = []
    recording = replay.find(backend, arguments, tensors) if backend.replayable else None
    if recording is not None and recording.program is not None:
        return recording.program(*tensors)
    if call.q.numel() == 0 or call.k.numel() == 0:
        backend, recording = reference, None
    function: Callable[..., Any] = getattr(backend, name)
    if recording is not None:
        function, arguments = replay.run, (recording, function, arguments)
    if torch._C._is_any_autocast_enabled():
        with torch.autocast(call.q.device.type, enabled=False):
            return function(*arguments)
    return function(*arguments)


def needs_formula(call: Call) -> bool:
    """Whether the call wants derivatives or batching that only plain torch operations give."""
    return is_transformed() or (
        call.alibi_slopes is not None and call.alibi_slopes.requires_grad and torch.is_grad_enabled()
    )


def formula(call: Call) -> tuple[Tensor, Tensor]:
    """Output and LSE through operations that autograd follows to any order."""
    return forward(reference, call)[:2]


def formula_gradients(call: Call, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    """Gradients that can be differentiated again."""
    names = [name for name in Gradients._fields if getattr(call, name) is not None]

    def attend(*inputs: Any) -> tuple[Tensor, Tensor]:
        return formula(call._replace(**dict(zip(names, inputs))))

    (_, lse), pull_back, *_ = torch.func.vjp(attend, *(getattr(call, name) for name in names))
    return Gradients(**dict(zip(names, pull_back((grad_out, torch.zeros_like(lse) if grad_lse is None else grad_lse)))))


def run(backend: Backend, call: Call) -> tuple[Tensor, Tensor]:
    """Output and LSE, with gradients."""
    call = placed(call)
    return formula(_with_noise(call)) if needs_formula(call) else run_placed(backend, call)


def run_placed(
    backend: Backend, call: Call, recording: replay.Recording | None = None, tensors: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """`run` of a call that needs no formula. The forward's `recording` may be given, with the call's `tensors`."""
    program = recording.program if recording is not None and replay.is_current(call.q) else None
    if program is not None:
        if not call.training:
            return program(*tensors)[:2]
        return _apply_attention(call.q, call.k, call.v, call.bias, call.sinks, backend, call, (program, tensors))
    call = _with_noise(call)
    if call.training:
        return _Attention.apply(call.q, call.k, call.v, call.bias, call.sinks, backend, call, None)
    return forward(backend, call)[:2]


def _with_noise(call: Call) -> Call:
    return call._replace(noise=draw_noise(call.q, call.k)) if call.dropout > 0 and call.noise is None else call


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        q, k, v, bias, sinks, backend, call, replayed = arguments
        out, lse, saved = forward(backend, call) if replayed is None else replayed[0](*replayed[1])
        ctx.saved, held = (None, saved) if isinstance(saved, list) else (saved, [])
        # Large tensors go through autograd alone, so that checkpointing and offloading can free them.
        ctx.save_for_backward(q, k, v, bias, sinks, call.mask, out, lse, *held)
        ctx.backend, ctx.edits = backend, _edits(call)
        ctx.options = call[3:] if bias is None and call.mask is None else call._replace(mask=None, bias=None)[3:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, mask, out, lse, *held = ctx.saved_tensors
        call = Call(q, k, v, *ctx.options)
        if bias is not None or sinks is not None or mask is not None:
            call = call._replace(bias=bias, sinks=sinks, mask=mask)
        if _edits(call) != ctx.edits:
            raise RuntimeError("the offsets, block mask or slopes of an attention call were edited before its backward")
        grad_out, grad_lse = torch.zeros_like(out) if grads[0] is None else grads[0], grads[1]
        if not torch.is_grad_enabled() and not is_batched(grad_out, grad_lse):
            attended = Attended(out, lse, held or ctx.saved)
            return *backward(ctx.backend, call, attended, grad_out, grad_lse), None, None, None
        if ctx.backend.own_dropout and call.dropout > 0:
            raise RuntimeError(
                f"higher derivatives cannot replay {ctx.backend.name}'s dropout: use backend='reference'"
            )
        return *formula_gradients(call, grad_out, grad_lse), None, None, None


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves `torch.func`, for tensors that are known to have memory."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


_apply_attention = bare_apply(_Attention)


def _edits(call: Call) -> int:
    """Of the small tensors that a backward reads, which autograd does not watch."""
    edits = 0 if call.kv_packing is None else call.kv_packing.edits()
    if call.packing is not None and call.packing is not call.kv_packing:
        edits += call.packing.edits()
    for tensor in (call.alibi_slopes, None if call.block_mask is None else call.block_mask.grid):
        if tensor is not None and not tensor.is_inference():
            edits += tensor._version
    return edits


def is_batched(*grads: Tensor | None) -> bool:
    """Whether a backward runs under vmap, as for `is_grads_batched` or a vectorised Jacobian."""
    return torch._C._are_functorch_transforms_active() or any(
        grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads
    )
