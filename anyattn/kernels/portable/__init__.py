"""Attention in plain Triton, with every option. The backward is deterministic."""

from anyattn.kernels.portable.launchers import Begun, backward, forward
from anyattn.kernels.portable.tables import unsupported

__all__ = ["Begun", "backward", "forward", "unsupported"]
