"""Attention in plain Triton, with every option. The backward is deterministic."""

from anyattn.kernels.ahead import compiling_ahead
from anyattn.kernels.portable import launchers
from anyattn.kernels.portable.launchers import Begun, backward
from anyattn.kernels.portable.tables import unsupported

forward = compiling_ahead(launchers.forward, backward)

__all__ = ["Begun", "backward", "forward", "unsupported"]
