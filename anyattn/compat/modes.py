"""States of torch that change how a call may run."""

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device goes into a CUDA graph, which cannot sync and is replayed on other values."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Whether vmap, `torch.func` or forward mode is active, which only plain torch operations follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(x: Tensor) -> bool:
    """Whether x's memory holds its values, and nothing is watching the operations on it."""
    return (
        not is_compiling()
        and (type(x) is Tensor or type(x) is torch.nn.Parameter)
        and _C._has_storage(x)
        and not (x.is_conj() or x.is_neg() or _C._len_torch_dispatch_stack() or _C._is_tracing())
        and not _C._are_functorch_transforms_active()
    )
