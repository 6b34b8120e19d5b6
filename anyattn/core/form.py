"""A call without its tensors, which is what a plan keeps of it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.packing import Packing

Packings = tuple[Packing | None, Packing | None]  # of the queries and of the keys

EXTRAS = "mask", "bias", "block_mask", "alibi_slopes", "sinks"  # the tensors that `attention` takes beside q, k and v
TENSORS = "ranges", "positions", *EXTRAS
_FIRST_OPTION = Call._fields.index("left")


class Form:
    """A call's options. Its `tensors` are q, k and v, then those of `TENSORS` that it has, then dropout's noise.

    With `heads_first`, q, k, v, the output and their gradients are `[B, H, S, D]`, as `sdpa` has them.
    """

    def __init__(self, call: Call, heads_first: bool = False) -> None:
        self.heads_first, self.scale, self.options = heads_first, call.scale, list(call[_FIRST_OPTION:])
        self.names = [name for name in TENSORS if getattr(call, name) is not None] + ["noise"] * (call.dropout > 0)
        self.places = [Call._fields.index(name) for name in self.names]
        self.block_size: Any = call.block_mask and call.block_mask.block_size
        for at in self.places:
            self.options[at - _FIRST_OPTION] = None
        self.key = heads_first, self.scale, self.block_size, *self.options, *self.names
        self.plans: dict[Hashable, Any] = {}  # what backends keep for its calls of any length

    def tensors(self, call: Call) -> list[Tensor]:
        extras: list[Any] = [call[at] for at in self.places]
        return [*self._turned(call[:3], 3), *[x.grid if isinstance(x, BlockMask) else x for x in extras]]

    def call(self, packings: Packings, tensors: Sequence[Tensor]) -> Call:
        fields = [*self._turned(tensors[:3], 3), self.scale, *packings, *self.options]
        for name, at, x in zip(self.names, self.places, tensors[3:]):
            fields[at] = BlockMask.unchecked(x, self.block_size) if name == "block_mask" else x
        return Call._make(fields)

    def forward(self, forward: Callable[[Call], Attended], packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        attended = forward(self.call(packings, tensors))
        return Attended._make(self._turned(attended, 1)) if self.heads_first else attended

    def backward(
        self,
        backward: Callable[..., Gradients],
        packings: Packings,
        tensors: Sequence[Tensor],
        attended: Attended,
        grad_out: Tensor,
        grad_lse: Tensor | None,
    ) -> Gradients:
        call = self.call(packings, tensors)
        if not self.heads_first:
            return backward(call, attended, grad_out, grad_lse)
        gradients = backward(call, Attended._make(self._turned(attended, 1)), grad_out.transpose(1, 2), grad_lse)
        return Gradients._make(self._turned(gradients, 3))

    def _turned(self, values: Sequence[Any], count: int) -> Sequence[Any]:
        return [*[x.transpose(1, 2) for x in values[:count]], *values[count:]] if self.heads_first else values
