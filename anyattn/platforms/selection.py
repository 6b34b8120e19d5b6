"""Chooses the platform at first use."""

import functools

import torch

from anyattn.platforms import cpu, cuda
from anyattn.platforms.base import Platform


@functools.cache
def current_platform() -> Platform:
    return cpu.platform if cuda.platform.absent() else cuda.platform


def platform_for(device: torch.device) -> Platform:
    """The platform that serves tensors on `device`."""
    return cpu.platform if device.type == "cpu" else current_platform()
