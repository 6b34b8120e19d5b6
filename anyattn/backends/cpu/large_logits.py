"""Torch's CPU operator rounds a logit differently in its two passes, which spoils the gradients of huge ones."""

import math

from torch import Tensor

from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.reference import backend as reference
from anyattn.core.call import Attended, Call, Gradients

_HUGE = 2.0**13  # a rounding step of such a logit moves its weight by 0.1%


class CheckedOperator(FusedBackend):
    """Leaves both passes to `reference` when the LSE shows such logits."""

    def forward(self, call: Call) -> Attended:
        attended = super().forward(call)
        return reference.forward(call) if call.training and _is_huge(call, attended.lse) else attended

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        serve = reference.backward if _is_huge(call, attended.lse) else super().backward
        return serve(call, attended, grad_out, grad_lse)


def _is_huge(call: Call, lse: Tensor) -> bool:
    if math.frexp(call.scale)[0] == 0.5:  # a power of two scales exactly
        return False
    least, most = map(float, lse.aminmax())
    if least == -math.inf:  # a row with no key
        least = float(lse.nan_to_num(neginf=0).min())
    return most > _HUGE or (least < -_HUGE and call.bias is None)  # a bias that low is a mask, which has its own path
