"""Fast, correct attention and padding for PyTorch on CUDA, ROCm, ZLUDA, Ascend NPU and CPU."""

from anyattn.core.block_mask import BlockMask
from anyattn.core.errors import BackendError, PlatformError
from anyattn.core.packing import Packing
from anyattn.ops.attention import attention, explain, list_backends
from anyattn.platforms.routing import use_backends
from anyattn.platforms.selection import current_platform

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BlockMask",
    "Packing",
    "PlatformError",
    "attention",
    "current_platform",
    "explain",
    "list_backends",
    "use_backends",
]
