"""The exponential of a whole block of scores or logits."""

import math

from torch import Tensor


def exp_(x: Tensor) -> Tensor:
    """In place. On some processors torch's `exp2` is four times as fast as its `exp`."""
    # Not `log2(math.e)`: a dynamic graph would make that global symbolic, which breaks its checkpoints.
    return x.mul_(1 / math.log(2)).exp2_() if x.is_cpu else x.exp_()
