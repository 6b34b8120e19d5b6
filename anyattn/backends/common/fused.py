"""A backend on a fused operator, with the options that can be composed around any of them."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.base import Backend
from anyattn.backends.reference import backend as reference
from anyattn.compat.modes import is_capturing
from anyattn.core.call import FAINT_LSE, Attended, Call, Gradients, Traits, output_dots, sink_gradient


class FusedBackend(Backend):
    """Adds sinks, the LSE's gradient and any head size to `attend` and `differentiate`."""

    kernel: SDPBackend | None = None  # what torch calls this operator, if its own function can choose it
    size_step = 1  # the operator's head sizes are multiples of this
    equal_sizes = True  # and the value's is the key's
    composes = True  # false in a `specialized` backend whose calls need nothing added

    def attend(self, call: Call) -> Attended:
        """`forward` for a call without sinks, whose head sizes the operator takes."""
        raise NotImplementedError

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        """`backward` for such a call."""
        raise NotImplementedError

    def constraints(self, traits: Traits) -> Iterator[str]:
        if not traits.positive_scale:
            yield "needs a positive scale, since it masks scores before it scales them"

    def beats_torch(self, call: Call) -> bool:
        """Whether it serves this `sdpa` call faster than torch's function does with the same operator."""
        return False

    def padded_sizes(self, head_size: int, value_size: int) -> tuple[int, int]:
        if self.equal_sizes:
            head_size = value_size = max(head_size, value_size)
        return head_size + -head_size % self.size_step, value_size + -value_size % self.size_step

    def needs_composing(self, call: Call) -> bool:
        sizes = call.q.shape[-1], call.v.shape[-1]
        return call.sinks is not None or self.padded_sizes(*sizes) != sizes

    def forward(self, call: Call) -> Attended:
        if not self.composes:
            return self.attend(call)
        value_size = call.v.shape[-1]
        out, lse, saved = self.attend(self._operands(call, value_size))
        if out.shape[-1] != value_size:
            out = out[..., :value_size].clone()
        if call.sinks is not None:
            total = torch.logaddexp(lse, call.sinks.to(lse.dtype))
            if may_be_faint(call, total):  # such an LSE cannot tell the sink's share
                return reference.forward(call)
            out, lse = out.mul_((lse - total).exp_().nan_to_num_(0)[..., None]), total
        return Attended(out, lse, saved)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        if grad_lse is None and not self.composes:
            return self.differentiate(call, attended, grad_out)
        out, lse, saved = attended
        dsinks = None
        if call.sinks is not None:
            if may_be_faint(call, lse):
                return reference.backward(call, attended, grad_out, grad_lse)
            delta = output_dots(out, grad_out, lse.dtype)
            dsinks = sink_gradient(call.sinks, lse, delta if grad_lse is None else delta - grad_lse)
        if grad_lse is not None:
            # The operator reads `out` only for `(out * grad_out).sum(-1)`, from which the LSE's gradient is to be
            # taken. One more column, which is zero in the values, does that.
            out = F.pad(out, (0, 1), value=-1)
            grad_out = torch.cat([grad_out, grad_lse[..., None].to(out.dtype)], -1)
        operands = self._operands(call, out.shape[-1])
        out, grad_out = _widened(out, operands.v.shape[-1]), _widened(grad_out, operands.v.shape[-1])
        dq, dk, dv, dbias, _ = self.differentiate(operands, Attended(out, lse, saved), grad_out)
        return Gradients(_cut(dq, call.q), _cut(dk, call.k), _cut(dv, call.v), dbias, dsinks)

    def _operands(self, call: Call, value_size: int) -> Call:
        size, value_size = self.padded_sizes(call.q.shape[-1], value_size)
        if call.sinks is None and size == call.q.shape[-1] and value_size == call.v.shape[-1]:
            return call
        return call._replace(
            q=_widened(call.q, size), k=_widened(call.k, size), v=_widened(call.v, value_size), sinks=None
        )


def may_be_faint(call: Call, lse: Tensor) -> bool:
    """Whether a huge finite bias may hide a whole row, whose weights the operators then fail to normalise."""
    if call.bias is None:
        return False
    if is_capturing(lse.device):
        return True
    return bool(((lse < FAINT_LSE) & (lse > -math.inf)).any())


def _widened(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))


def _cut(gradient: Tensor, like: Tensor) -> Tensor:
    return gradient if gradient.shape[-1] == like.shape[-1] else gradient[..., : like.shape[-1]]
