"""Attention in Gluon for NVIDIA Hopper: persistent, warp-specialised kernels on TMA and wgmma."""

from anyattn.kernels.ahead import compiling_ahead
from anyattn.kernels.hopper import launchers
from anyattn.kernels.hopper.launchers import backward
from anyattn.kernels.hopper.self_check import disagreement, has_run_on_hardware

forward = compiling_ahead(launchers.forward, backward)

__all__ = ["backward", "disagreement", "forward", "has_run_on_hardware"]
