"""Attention in Gluon for NVIDIA Hopper: persistent kernels in which warps load, multiply and write side by side."""

from anyattn.kernels.hopper.launchers import backward, forward

__all__ = ["backward", "forward"]
