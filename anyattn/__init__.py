"""Fast, correct attention and padding for PyTorch on CUDA, ROCm, ZLUDA, Ascend NPU and CPU."""

from anyattn.core import autoload  # noqa: F401 (first: it imports torch past a broken torch-npu)
from anyattn.core.block_mask import BlockMask
from anyattn.core.errors import BackendError, PlatformError
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.core.version import __version__ as __version__
from anyattn.dispatch.routing import use_backends
from anyattn.ops.attention import attention, explain, list_backends
from anyattn.ops.merge import merge_attention
from anyattn.ops.neighborhood import neighborhood_attention, spatio_temporal_attention
from anyattn.ops.padding import pad, unpad
from anyattn.ops.padding.bert_padding import index_first_axis, pad_input, rearrange, unpad_input
from anyattn.ops.sdpa import sdpa
from anyattn.ops.sdpa.patch import patch_sdpa
from anyattn.ops.topk import topk_block_mask
from anyattn.platforms.selection import current_platform, init
from anyattn.shims import flash_registry as _flash_registry

_flash_registry.register()

__all__ = [
    "BackendError",
    "BlockMask",
    "Packing",
    "PlatformError",
    "RangeMask",
    "attention",
    "current_platform",
    "explain",
    "index_first_axis",
    "init",
    "list_backends",
    "merge_attention",
    "neighborhood_attention",
    "pad",
    "pad_input",
    "patch_sdpa",
    "rearrange",
    "sdpa",
    "spatio_temporal_attention",
    "topk_block_mask",
    "unpad",
    "unpad_input",
    "use_backends",
]


def __getattr__(name: str) -> object:
    if name == "distributed":  # imported on first need
        return __import__(f"{__name__}.{name}", fromlist=[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
