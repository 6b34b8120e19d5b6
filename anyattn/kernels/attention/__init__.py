"""Attention in plain Triton, with every option. The backward is deterministic."""

from anyattn.kernels.attention.launchers import Begun, backward, forward
from anyattn.kernels.attention.tables import unsupported

__all__ = ["Begun", "backward", "forward", "unsupported"]
