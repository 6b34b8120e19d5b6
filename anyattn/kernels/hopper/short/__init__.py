"""Kernels for short sequences up to head size 64, which are bound by memory and by the gaps between tiles.

A program is one consumer warpgroup and the warps that feed it. Several share an SM, so that one multiplies while
another starts or ends a tile.
"""
