"""Block-sparse patterns."""

from typing import Any

import torch
from torch import Tensor

from anyattn.core.integers import as_int


class BlockMask:
    """Which blocks of keys each block of queries sees.

    grid: bool `[B or 1, H or 1, query blocks, key blocks]`, True takes part.
    block_size: `(rows, keys)` a block, or one number for both. The last block on each axis may be short.
    """

    def __init__(self, grid: Tensor, block_size: int | tuple[int, int]) -> None:
        if not isinstance(grid, Tensor) or grid.dtype != torch.bool:
            raise TypeError(f"grid must be a bool tensor, got {getattr(grid, 'dtype', type(grid).__name__)}")
        if grid.dim() != 4:
            raise ValueError(f"grid must be [B or 1, H or 1, query blocks, key blocks], got {tuple(grid.shape)}")
        sizes = tuple(block_size) if isinstance(block_size, tuple | list) else (block_size, block_size)
        if len(sizes) != 2:
            raise ValueError(f"block_size must be one number or (rows, keys), got {block_size!r}")
        self.grid = grid
        self.block_size = as_int("block_size", sizes[0], 1), as_int("block_size", sizes[1], 1)

    def __repr__(self) -> str:
        return f"BlockMask(grid={tuple(self.grid.shape)}, block_size={self.block_size})"


def as_block_mask(block_mask: Any, q_length: int, k_length: int) -> BlockMask:
    """The `block_mask` argument of a call with these lengths, as a BlockMask."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be an anyattn.BlockMask, got {type(block_mask).__name__}")
    return block_mask
