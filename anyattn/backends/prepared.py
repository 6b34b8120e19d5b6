"""A call that has been checked and routed, kept without its tensors for later calls of the same signature."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import _C, Tensor

from anyattn.backends import autograd, replay
from anyattn.backends.autograd import EXTRAS, Form, Packings
from anyattn.backends.base import Backend
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.dropout import draw_noise
from anyattn.core.modes import is_capturing
from anyattn.core.packing import Packing


class Prepared(Form):
    """For a placed call with one packing or none, which needs no formula. The signature covers every tensor's layout.

    With `heads_first`, q, k, v, the output and their gradients are `[B, H, S, D]`, and autograd sees no transposition.
    """

    def __init__(self, backend: Backend, call: Call, heads_first: bool = False) -> None:
        super().__init__(backend, call)
        self.heads_first, self.training, self.holds = heads_first, call.training, replay.holds(call)
        self.ranks = [getattr(x, "ndim", 0) for name in EXTRAS if (x := getattr(call, name)) is not None]
        self.drops = call.dropout > 0
        self.replays = backend.replayable and call.q.numel() > 0 and call.k.numel() > 0
        self.recording = replay.Recording()
        self.backwards: dict[Hashable, replay.Recording] = {}  # saved tensors may come back in another layout

    def run(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, *extras: Any) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients. `extras` are those that the call has, perhaps without their leading axes."""
        tensors = [q, k, v]
        if self.places:
            tensors += map(_as_in_call, extras, self.ranks)
            if self.drops:
                tensors.append(draw_noise(self._turned(q), self._turned(k)))
        if self.training:
            return autograd.apply_form(self, (packing, packing), *tensors)
        return self.forward((packing, packing), tensors)[:2]

    def call(self, packings: Packings, tensors: Sequence[Tensor]) -> Call:
        return super().call(packings, (*map(self._turned, tensors[:3]), *tensors[3:]) if self.heads_first else tensors)

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        if not (self.replays and replay.is_current(tensors[0])):
            return self._fresh_forward(packings, tensors)
        if (program := self.recording.program) is not None:
            return program(*tensors)
        return replay.run(self.recording, self._fresh_forward, (packings, tensors), self.holds)

    def backward(self, *arguments: Any) -> Gradients:
        _, (q, *_), _, grad_out, grad_lse = arguments
        tensors: list[Tensor] = []
        if (
            not (self.replays and replay.is_current(q))
            or _C._len_torch_dispatch_stack()
            or autograd.needs_graph(grad_out, grad_lse)
            or (self.holds and is_capturing(q.device))
            or (recording := replay.look_up(self.backwards, arguments[1:], tensors)) is None
        ):
            return self._fresh_backward(*arguments)
        if recording.program is not None:
            return recording.program(*tensors)
        return replay.run(recording, self._fresh_backward, arguments, self.holds)

    def _fresh_forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        attended = super().forward(packings, tensors)
        # A function's output cannot be edited in place if it is a view.
        return Attended(self._turned(attended.out).detach(), *attended[1:]) if self.heads_first else attended

    def _fresh_backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        if not self.heads_first:
            return super().backward(packings, tensors, attended, grad_out, grad_lse)
        attended = Attended(self._turned(attended.out), *attended[1:])
        grads = super().backward(packings, tensors, attended, self._turned(grad_out), grad_lse)
        return Gradients._make((*map(self._turned, grads[:3]), *grads[3:]))

    def _turned(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self.heads_first else x


def _as_in_call(x: Tensor | BlockMask, rank: int) -> Tensor:
    if isinstance(x, BlockMask):
        return x.grid
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]
