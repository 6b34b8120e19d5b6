"""Attention in Gluon for NVIDIA Hopper: persistent kernels in which warps load, multiply and write side by side."""

from anyattn.kernels.hopper.launchers import backward, forward
from anyattn.kernels.hopper.self_check import disagreement, has_run_on_hardware

__all__ = ["backward", "disagreement", "forward", "has_run_on_hardware"]
