"""A call that has been checked and routed, kept without its tensors for later calls of the same signature."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import _C, Tensor

from anyattn.backends.base import Backend
from anyattn.compat.modes import is_capturing
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.dropout import noise_of, noise_size
from anyattn.core.packing import Packing
from anyattn.dispatch import autograd, replay
from anyattn.dispatch.autograd import EXTRAS, Form, Packings


class Prepared(Form):
    """For a placed call with one packing or none, which needs no formula. A signature has every tensor's layout."""

    def __init__(self, backend: Backend, call: Call) -> None:
        super().__init__(autograd.serving(backend, call).specialized(call), call)
        self.training, self.holds, self.replays = call.training, replay.holds(call), self.backend.replayable
        self.ranks = [getattr(x, "ndim", 0) for name in EXTRAS if (x := getattr(call, name)) is not None]
        self.noise = noise_size(call.q, call.k) if call.dropout > 0 else None
        self.recording = replay.Recording()
        self.backwards: dict[Hashable, replay.Recording] = {}  # saved tensors may come back in another layout

    def run(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, *extras: Any) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients. `extras` are those that the call has, perhaps without their leading axes."""
        tensors = [q, k, v]
        if self.places:
            tensors += map(_as_in_call, extras, self.ranks)
            if self.noise is not None:
                tensors.append(noise_of(self.noise, q.device))
        if self.training:
            return autograd.apply_form(self, (packing, packing), *tensors)
        return self.forward((packing, packing), tensors)[:2]

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        if not (self.replays and replay.is_current(tensors[0])):
            return self._fresh_forward(packings, tensors)
        if (program := self.recording.program) is not None:
            return program(*tensors)
        return replay.run(self.recording, self._fresh_forward, (packings, tensors), self.holds)

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        q, given = tensors[0], (tensors, attended, grad_out, grad_lse)
        listed: list[Tensor] = []
        if (
            not (self.replays and replay.is_current(q))
            or _C._len_torch_dispatch_stack()
            or autograd.needs_graph(grad_out, grad_lse)
            or (self.holds and is_capturing(q.device))
            or (recording := replay.look_up(self.backwards, given, listed)) is None
        ):
            return self._fresh_backward(packings, *given)
        if recording.program is not None:
            return recording.program(*listed)
        return replay.run(recording, self._fresh_backward, (packings, *given), self.holds)

    def _fresh_forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        return autograd.without_autocast(self.backend.forward, self.call(packings, tensors))

    def _fresh_backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, *grads: Any
    ) -> Gradients:
        if autograd.needs_graph(*grads):
            return super().backward(packings, tensors, attended, *grads)
        return autograd.without_autocast(self.backend.backward, self.call(packings, tensors), attended, *grads)


class HeadsFirst(Prepared):
    """q, k, v, the output and their gradients are `[B, H, S, D]`. Autograd sees no transposition, and a replay none."""

    def _fresh_forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        out, lse, saved = super()._fresh_forward(packings, _turned(tensors, 3))
        return Attended(out.transpose(1, 2), lse, saved)

    def _fresh_backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, *grads: Any
    ) -> Gradients:
        attended = Attended._make(_turned(attended, 1))
        found = super()._fresh_backward(packings, _turned(tensors, 3), attended, *_turned(grads, 1))
        return Gradients._make(_turned(found, 3))


def _turned(values: Sequence[Any], count: int) -> list[Any]:
    return [*(x.transpose(1, 2) for x in values[:count]), *values[count:]]


def _as_in_call(x: Tensor | BlockMask, rank: int) -> Tensor:
    if isinstance(x, BlockMask):
        return x.grid
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]
