"""Kernels for few keys at head size 64, which are bound by memory and by the gaps between tiles.

A program has several crews that share nothing, so that one multiplies while another starts or ends a tile. A crew is a
warpgroup and the single warps that feed it.
"""
