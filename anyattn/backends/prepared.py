"""A call that has been checked and routed, kept without its tensors for later calls of the same signature."""

from torch import Tensor

from anyattn.backends import autograd, replay
from anyattn.backends.base import Backend
from anyattn.core.call import Call
from anyattn.core.packing import Packing


class Prepared:
    """For a placed call with one packing or none, which needs no formula. It may have a mask or a bias, but no more."""

    def __init__(self, backend: Backend, call: Call) -> None:
        self.backend, self.scale = backend, call.scale
        # Not the packing, whose cache may hold this.
        self.options = call._replace(mask=None, bias=None)[Call._fields.index("kv_packing") + 1 :]
        self.scores = "mask" if call.mask is not None else "bias" if call.bias is not None else None
        self.recording = None if self.scores or call.dropout > 0 else replay.find(backend, (call,), [])

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, scores: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients. `scores` is the mask or the bias."""
        call = tuple.__new__(Call, (q, k, v, self.scale, packing, packing, *self.options))
        if self.scores is not None:
            call = call._replace(mask=scores) if self.scores == "mask" else call._replace(bias=scores)
        return autograd.run_placed(self.backend, call, self.recording)
