"""Attention above head size 256, as plain matmuls through scores in memory.

No fused kernel has registers for such a head, so one must split it and repeat the products. Here nothing is repeated,
and a score's trip through memory costs less than its products do. A slab of queries goes at a time.
"""

from anyattn.kernels.hopper.materialized.launchers import backward, forward, serves

__all__ = ["backward", "forward", "serves"]
