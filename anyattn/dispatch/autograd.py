"""Runs a Call on a backend, under autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import is_transformed
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.dropout import draw_noise
from anyattn.core.packing import Packing
from anyattn.dispatch import replay
from anyattn.kernels.recording import forbid

Packings = tuple[Packing | None, Packing | None]  # of the queries and of the keys

EXTRAS = "mask", "bias", "block_mask", "alibi_slopes", "sinks"  # in a Call's order
_EXTRA_PLACES = tuple(map(Call._fields.index, EXTRAS))
_WATCHED = tuple(map(Call._fields.index, ("block_mask", "alibi_slopes")))
_OPTIONS, _BIAS, _BLOCKS, _SINKS, _NOISE = map(Call._fields.index, ("left", "bias", "block_mask", "sinks", "noise"))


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
    backend = serving(backend, call)
    function = getattr(backend, name)
    if not backend.replayable:
        forbid()  # nor may a recording around this pass repeat it
    if (recording := replay.find(backend, arguments, tensors)) is None:
        return without_autocast(function, *arguments)
    if recording.program is not None:
        return recording.program(*tensors)
    return replay.run(recording, functools.partial(without_autocast, function), arguments, replay.holds(call))


def serving(backend: Backend, call: Call) -> Backend:
    """No other backend need mind empty tensors."""
    return backend if call.q.numel() and call.k.numel() else reference


def without_autocast(function: Callable[..., Any], call: Call, *rest: Any) -> Any:
    if not torch._C._is_any_autocast_enabled():
        return function(call, *rest)
    with torch.autocast(call.q.device.type, enabled=False):
        return function(call, *rest)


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
    if call.dropout > 0 and call.noise is None:
        call = call._replace(noise=draw_noise(call.q, call.k))
    if needs_formula(call):
        return formula(call)
    if not call.training:
        return forward(backend, call)[:2]
    form = Form(backend, call)
    tensors = [call.block_mask.grid if at == _BLOCKS else call[at] for at in form.places]  # type: ignore[union-attr]
    return _Attention.apply(form, (call.packing, call.kv_packing), *call[:3], *tensors)


class Form:
    """A call without its packings and tensors. Those are q, k, v, then the `EXTRAS` and the noise that it has."""

    def __init__(self, backend: Backend, call: Call) -> None:
        self.backend, self.scale, self.options = backend, call.scale, list(call[_OPTIONS:])
        self.places = [at for at in _EXTRA_PLACES if call[at] is not None] + [_NOISE] * (call.dropout > 0)
        self.watched = [index for index, at in enumerate(self.places, 3) if at in _WATCHED]
        self.block_size = call.block_mask and call.block_mask.block_size
        for at in self.places:
            self.options[at - _OPTIONS] = None

    def call(self, packings: Packings, tensors: Sequence[Tensor]) -> Call:
        fields = [*tensors[:3], self.scale, *packings, *self.options]
        for at, x in zip(self.places, tensors[3:]):
            fields[at] = BlockMask(x, self.block_size) if at == _BLOCKS else x  # type: ignore[arg-type]
        return tuple.__new__(Call, fields)

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        return forward(self.backend, self.call(packings, tensors))

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        call = self.call(packings, tensors)
        if not needs_graph(grad_out, grad_lse):
            return backward(self.backend, call, attended, grad_out, grad_lse)
        if self.backend.own_dropout and call.dropout > 0:
            raise RuntimeError(
                f"higher derivatives cannot replay {self.backend.name}'s dropout: use backend='reference'"
            )
        return formula_gradients(call, grad_out, grad_lse)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Form, packings: Packings, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, saved = form.forward(packings, tensors)
        if out._is_view() or lse._is_view():  # autograd would not let the caller edit those in place
            out, lse = out.detach(), lse.detach()
        # Tensors go through autograd alone, so that checkpointing and offloading can free them.
        saved, held = (None, saved) if type(saved) is list else (saved, ())
        ctx.save_for_backward(out, lse, *tensors[:3], *map(savable, tensors[3:]), *held)
        watched = [tensors[index] for index in form.watched]
        ctx.kept = form, packings, saved, watched, _edits(*packings, watched)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        form, packings, saved, watched, edits = ctx.kept
        if _edits(packings[0], packings[1], watched) != edits:
            raise RuntimeError("the offsets, block mask or slopes of an attention call were edited before its backward")
        out, lse, *tensors = ctx.saved_tensors
        count = 3 + len(form.places)
        attended = tuple.__new__(Attended, (out, lse, tensors[count:] or saved))
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        q, k, v, bias, sinks = form.backward(packings, tensors[:count], attended, grad_out, grad_lse)
        return None, None, q, k, v, *[bias if at == _BIAS else sinks if at == _SINKS else None for at in form.places]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves `torch.func`, for tensors that are known to have memory."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


apply_form = bare_apply(_Attention)


def _edits(packing: Packing | None, kv_packing: Packing | None, watched: list[Tensor]) -> int:
    """Autograd watches no offsets, nor any tensor that passes through a checkpoint or hooks."""
    edits = 0 if kv_packing is None else kv_packing.edits()
    if packing is not None and packing is not kv_packing:
        edits += packing.edits()
    for tensor in watched:
        edits += 0 if tensor.is_inference() else tensor._version
    return edits


def savable(x: Tensor) -> Tensor:
    """Trainers score a batch under inference mode, then train on it with the same maps and masks."""
    return x.clone() if not torch.compiler.is_compiling() and x.is_inference() else x


def needs_graph(*grads: Tensor | None) -> bool:
    """Whether a backward is itself differentiated, or runs under vmap, as for a vectorised Jacobian."""
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return True
    return any([grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads])
