"""Block-sparse patterns."""

import sys
from typing import Any

import torch
from torch import Tensor

from anyattn.core.flex_mask import Band, flex_grid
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
        self.grid = grid
        self.block_size = as_block_size(block_size)

    @classmethod
    def unchecked(cls, grid: Tensor, block_size: tuple[int, int]) -> "BlockMask":
        """For our own code, from the parts of one that was checked."""
        blocks = cls.__new__(cls)
        blocks.grid, blocks.block_size = grid, block_size
        return blocks

    def __repr__(self) -> str:
        return f"BlockMask(grid={tuple(self.grid.shape)}, block_size={self.block_size})"


def as_block_size(block_size: Any) -> tuple[int, int]:
    listed = block_size.tolist() if hasattr(block_size, "tolist") else block_size
    sizes = tuple(listed) if isinstance(listed, (tuple, list)) else (listed, listed)
    if len(sizes) != 2:
        raise ValueError(f"block_size must be one number or (rows, keys), got {block_size!r}")
    return as_int("block_size", sizes[0], 1), as_int("block_size", sizes[1], 1)


def as_block_mask(block_mask: Any, q_length: int, k_length: int, batch: int, heads: int, band: Band) -> BlockMask:
    """The `block_mask` argument of a call with these sizes and this band, as a BlockMask."""
    if isinstance(block_mask, BlockMask):
        return block_mask
    flex = sys.modules.get("torch.nn.attention.flex_attention")  # slow to import, and loaded by whoever has its masks
    if flex is None or not isinstance(block_mask, flex.BlockMask):
        raise TypeError(
            f"block_mask must be an anyattn.BlockMask(grid, block_size) or flex attention's BlockMask, "
            f"got {type(block_mask).__name__}"
        )
    return BlockMask(flex_grid(block_mask, (batch, heads, q_length, k_length), band), block_mask.BLOCK_SIZE)
