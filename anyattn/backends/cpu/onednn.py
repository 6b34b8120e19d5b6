"""Float32 matrix products through oneDNN, for processors on which torch's own run at half speed.

oneDNN compiles a kernel for each new shape, which takes half a millisecond and keeps half a megabyte. So callers give
it only a few regular shapes.
"""

import functools

import torch
from torch import Tensor

from anyattn.backends.cpu.thresholds import thresholds
from anyattn.compat import operators


def is_faster() -> bool:
    measured = thresholds().onednn
    return bool(suits_processor() if measured is None else measured) and bool(torch.backends.mkldnn.enabled)


@functools.cache
def suits_processor() -> bool:
    """Torch multiplies with MKL, which leaves AVX-512 unused on AMD processors. From Zen 5 that is half their speed."""
    has: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch does not tell
    zen5 = has.get("sse4a") and has.get("avx512_vp2intersect")
    return bool(zen5) and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`[1, m, k] @ [1, k, n]`. b or its transpose must be contiguous, or this is a thousand times slower."""
    return operators.onednn_linear(a, b[0].T)
