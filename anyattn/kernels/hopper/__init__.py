"""Attention in Gluon for NVIDIA Hopper: persistent, warp-specialised kernels on TMA and wgmma."""

from anyattn.kernels.hopper.choice import backward, forward

__all__ = ["backward", "forward"]
