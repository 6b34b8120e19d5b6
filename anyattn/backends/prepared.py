"""A call that has been checked and routed, kept without its tensors for later calls of the same signature."""

from typing import Any

from torch import Tensor

from anyattn.backends import autograd, replay
from anyattn.backends.base import Backend
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.packing import Packing

EXTRAS = "mask", "bias", "block_mask", "alibi_slopes", "sinks"  # in a Call's order


class Prepared:
    """For a placed call with one packing or none, which needs no formula.

    The signature covers the layout of q, k and v; with `signs_extras`, also that of the call's `EXTRAS`.
    """

    def __init__(self, backend: Backend, call: Call, signs_extras: bool = False) -> None:
        self.backend, self.scale = backend, call.scale
        given = {name: x for name in EXTRAS if (x := getattr(call, name)) is not None}
        self.places = [(Call._fields.index(name), x.dim() if isinstance(x, Tensor) else 0) for name, x in given.items()]
        # Not the packing, whose cache may hold this.
        self.options = call._replace(**dict.fromkeys(given))[Call._fields.index("kv_packing") + 1 :]  # type: ignore[arg-type]
        repeats = call.dropout == 0 and (signs_extras or not given)
        self.recording = replay.find(backend, (call,), []) if repeats else None

    def run(self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, *extras: Any) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients. `extras` are those that the call has, perhaps without their leading axes."""
        fields, tensors = [q, k, v, self.scale, packing, packing, *self.options], [q, k, v]
        if self.places:
            for (place, rank), x in zip(self.places, extras):
                if rank and x.dim() < rank:
                    x = x[(None,) * (rank - x.dim())]
                fields[place] = x
                tensors.append(x.grid if isinstance(x, BlockMask) else x)
        return autograd.run_placed(self.backend, tuple.__new__(Call, fields), self.recording, tensors)
