"""What torch's CUDA and ROCm operators ask of a call, and of its memory."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda as switches
from torch.nn.attention import SDPBackend

from anyattn.backends.common.fused import FusedBackend
from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Traits

GRID_LIMIT = 65535
_PROBES = {
    SDPBackend.FLASH_ATTENTION: (
        switches.can_use_flash_attention,
        switches.flash_sdp_enabled,
        switches.enable_flash_sdp,
    ),
    SDPBackend.EFFICIENT_ATTENTION: (
        switches.can_use_efficient_attention,
        switches.mem_efficient_sdp_enabled,
        switches.enable_mem_efficient_sdp,
    ),
    SDPBackend.CUDNN_ATTENTION: (
        switches.can_use_cudnn_attention,
        switches.cudnn_sdp_enabled,
        switches.enable_cudnn_sdp,
    ),
}
_switching = threading.Lock()


class GpuBackend(FusedBackend):
    kernel: SDPBackend
    size_step = 8

    def unavailable(self) -> str | None:
        return None if switches.is_built() else "this torch is not a CUDA or ROCm build"

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if max(traits.sequences, traits.heads) > GRID_LIMIT:
            yield f"up to {traits.sequences} sequences of {traits.heads} heads may exceed a grid's {GRID_LIMIT}"
        # A checkpointed pass runs once without gradients, and must drop the same weights when it is run again.
        training = traits.training or traits.dropout
        sizes = self.padded_sizes(traits.head_size, traits.value_size + traits.lse_grad)
        if traits.dtype in self.dtypes and not accepts(
            self.kernel, traits.device, traits.dtype, sizes, training, traits.dropout
        ):
            yield f"torch has no such kernel on this device for {traits.dtype} and head sizes {sizes}"


@functools.cache
def accepts(
    kernel: SDPBackend, device: torch.device, dtype: torch.dtype, sizes: tuple[int, int], training: bool, dropout: bool
) -> bool:
    """Asks torch, since its limits move with every release and chip."""
    if device.type != "cuda":
        return False
    can_use, is_enabled, enable = _PROBES[kernel]
    with torch.cuda.device(device), torch.inference_mode(False), torch.enable_grad(), _switching:
        q, v = (torch.empty(1, 1, 128, size, dtype=dtype, device=device, requires_grad=training) for size in sizes)
        # The answer is kept, so it must not depend on an `sdpa_kernel` block around the first call.
        enabled = is_enabled()
        enable(True)
        try:
            return can_use(switches.SDPAParams(q, q, v, None, 0.5 * dropout, False, False))
        finally:
            enable(enabled)


def is_rocm() -> bool:
    return torch.version.hip is not None


@functools.cache
def lse_unit(device: torch.device, lse_of: Callable[[Tensor], Tensor]) -> float:
    """What turns an operator's LSE into a natural logarithm: some of ROCm's give it in base 2.

    `lse_of` attends a `[1, S, H, D]` tensor to itself.
    """
    if not is_rocm():
        return 1.0
    keys = 16
    found = float(lse_of(torch.zeros(1, keys, 1, 64, dtype=torch.float16, device=device)).flatten()[0])
    return math.log(2) if math.isclose(found, math.log2(keys), rel_tol=0.01) else 1.0


def scaled(lse: Tensor, factor: float) -> Tensor:
    return lse if factor == 1 else lse * factor


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy whose rows start on 16-byte boundaries and do not overlap."""
    return with_aligned_rows(x, broadcasts=False)


def efficient_bias(mask: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A bool or additive mask as the memory-efficient operator takes it: of this shape, with aligned rows."""
    keys, spare = shape[-1], -shape[-1] % 8
    if mask.dtype == torch.bool:
        rows = mask.new_zeros((*mask.shape[:-1], keys + spare), dtype=dtype)
        return torch.log(mask, out=rows[..., :keys]).expand(shape)
    return aligned(F.pad(mask, (0, spare)) if spare else mask)[..., :keys].expand(shape)


def dense(x: Tensor) -> Tensor:
    return aligned(x.contiguous())
