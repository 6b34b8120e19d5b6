"""A call that has been checked, routed and planned, and the autograd function that runs it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import Backend, Passes, replaced
from anyattn.backends.common.kernel_passes import compile_together
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import needs_graph
from anyattn.compat.tensors import bare_apply, version
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.dropout import noise_of, noise_size
from anyattn.core.errors import KernelError
from anyattn.core.form import Form, Packings
from anyattn.core.memory import savable, with_memory
from anyattn.core.packing import Packing
from anyattn.dispatch import cache, formula, routing


class Routed:
    """It keeps no tensor and no packing, and serves every later call of the same signature."""

    def __init__(self, platform: routing.Platform, call: Call, name: str | None, heads_first: bool = False) -> None:
        """`call` is placed. A backend whose kernel does not compile or load is refused, and the next one tried."""
        form, self.training, self._platform, self._name = Form(call, heads_first), call.training, platform, name
        self.form: Form = cache.entries.get(key := (form.key, cache.epoch)) or cache.keep(key, form)
        self._ranks = [x.dim() for x in self.form.tensors(call)[3:] if x is not None]
        self._noise_size = noise_size(call.q, call.k) if call.dropout > 0 else 0
        if call.dropout > 0 and call.noise is None:
            call = call._replace(noise=call.q.new_empty(self._noise_size, dtype=torch.int32))
        traits = call.traits()
        while True:
            self.backend = routing.route(platform, traits, name)
            try:
                passes = self._plan(self.backend, call)
                if not call.q.is_cpu and (others := routing.for_other_sizes(platform, traits, name)):
                    compile_together([passes, *[self._plan(one, call) for one in others if one is not self.backend]])
                self.passes = passes.load()
                break
            except KernelError as error:
                routing.refuse(self.backend, traits, str(error))
        # Autograd does not watch what passes through a checkpoint or hooks.
        self.watched = [at for at, x in enumerate(self.form.names, 3) if x in ("block_mask", "alibi_slopes")]

    def refitted(self, packing: Packing | None, tensors: list[Tensor]) -> "Routed | None":
        """For q, k and v alone, of other lengths in the same `size_class`; None unless a plan fits them already.

        They need no other check: sizes that must agree have done so in every call, and so are one formula of the plan.
        """
        q, k, _ = tensors
        if size := self._noise_size and noise_size(q, k):
            tensors = [*tensors, q.new_empty(size, dtype=torch.int32)]
        passes = self.passes.refitted((packing, packing), tensors)
        return None if passes is None else replaced(self, passes=passes, _noise_size=size)

    def run(self, packings: Packings, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients. The form's tensors may lack their noise, and leading axes of 1."""
        if self.form.names:
            for at, rank in zip(range(3, len(tensors)), self._ranks):
                if (lacking := rank - tensors[at].dim()) > 0:
                    tensors[at] = tensors[at][(None,) * lacking]
            if len(tensors) < 3 + len(self.form.names):
                tensors.append(noise_of(self._noise_size, tensors[0].device))
        if self.training:
            return _apply(self, packings, *tensors)
        return self.passes.forward(packings, tensors)[:2]

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        """Any backend's backward can follow any forward, so the next one serves if this one's kernel fails."""
        try:
            return self.passes.backward(packings, tensors, attended, grad_out, grad_lse)
        except KernelError as error:
            call, backend, reason = self.form.call(packings, tensors), self.backend, str(error)
        routing.refuse(backend, call.traits(), reason)
        routing.refuse(backend, (call := call._replace(stateless=True)).traits(), reason)
        other = Routed(self._platform, call, self._name, self.form.heads_first)
        return other.backward(packings, tensors, Attended(*attended[:2]), grad_out, grad_lse)

    def _plan(self, backend: Backend, call: Call) -> Passes:
        """No other backend need mind empty tensors."""
        return (backend if call.q.numel() and call.k.numel() else reference).plan(self.form, call)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, routed: Routed, packings: Packings, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, saved = routed.passes.forward(packings, tensors)
        # Tensors go through autograd alone, so that checkpointing and offloading can free them.
        saved, held = (None, saved) if type(saved) is list else (saved, ())
        watched = [(tensors[at], version(tensors[at])) for at in routed.watched] if routed.watched else ()
        if len(tensors) > 3:
            tensors = *tensors[:3], *map(savable, tensors[3:])
        ctx.save_for_backward(out, lse, *tensors, *held)
        ctx.kept = routed, packings, saved, watched
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        routed, packings, saved, watched = ctx.kept
        if _were_edited(packings, watched):
            raise RuntimeError("the offsets, block mask or slopes of an attention call were edited before its backward")
        out, lse, *tensors = ctx.saved_tensors
        form = routed.form
        count = 3 + len(form.names)
        tensors, attended = tensors[:count], tuple.__new__(Attended, (out, lse, tensors[count:] or saved))
        grad_out = torch.zeros_like(out) if grad_out is None else with_memory("the output's gradient", grad_out)
        if grad_lse is not None:
            grad_lse = with_memory("the LSE's gradient", grad_lse)
        if not needs_graph(grad_out, grad_lse):
            gradients = routed.backward(packings, tensors, attended, grad_out, grad_lse)
        elif routed.backend.own_dropout and "noise" in form.names:
            raise RuntimeError(
                f"higher derivatives cannot replay {routed.backend.name}'s dropout: use backend='reference'"
            )
        else:
            gradients = form.backward(formula.backward, packings, tensors, attended, grad_out, grad_lse)
        return None, None, *gradients[:3], *[getattr(gradients, name, None) for name in form.names]


def _were_edited(packings: Any, watched: list[tuple[Tensor, int | None]]) -> bool:
    packing, keys = packings
    if keys is not None and (keys.is_outdated() or (packing is not keys and packing and packing.is_outdated())):
        return True
    return any([version(x) != count for x, count in watched]) if watched else False


_apply = bare_apply(_Attention)
