"""States of torch that change how a call may run."""

import torch
from torch.autograd import forward_ad


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device goes into a CUDA graph, which cannot sync and is replayed on other values."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Whether vmap, `torch.func` or forward mode is active, which only plain torch operations follow."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
