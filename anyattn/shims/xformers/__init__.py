"""The attention of xformers 0.0.35, on every platform."""

from anyattn.shims.xformers import ops
from anyattn.shims.xformers.ops import memory_efficient_attention
from anyattn.shims.xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask, BlockDiagonalMask, LowerTriangularMask

__version__ = "0.0.35"

__all__ = ["BlockDiagonalCausalMask", "BlockDiagonalMask", "LowerTriangularMask", "memory_efficient_attention", "ops"]
