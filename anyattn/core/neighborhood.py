"""Neighbourhood patterns, and their layout in cells that the block and tile loops walk."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cells(NamedTuple):
    """A neighbourhood's tokens, reordered into cells of equal size that are compact on the grid.

    A slot is a place in a cell. No cell mixes samples or dilation groups. A query sees a key in one of the cells
    that its own cell lists exactly when `(code[key] + lower[query]) & (upper[query] - code[key]) & guard == guard`
    and the key's slot is not empty: each axis has a bit field, whose top bit is in `guard`. All tensors are int32.

    A list is a row `(full, partial, cells...)`: first the `full` cells in which every slot sees, or is seen by,
    every slot of this cell (neither has an empty slot), then the `partial` ones.
    """

    tokens: Tensor  # [slots]: the token in each slot, or -1
    code: Tensor  # [slots]
    lower: Tensor  # [slots]
    upper: Tensor  # [slots]
    guard: int
    key_lists: Tensor  # [cells, 2 + longest list]: for a cell of queries, its cells of keys
    query_lists: Tensor  # likewise, for a cell of keys, its cells of queries


class Neighborhood(NamedTuple):
    """Samples laid end to end on one token axis, each flattened row-major. Every tuple has one item per axis."""

    grids: tuple[tuple[int, ...], ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    causal: tuple[bool, ...]

    def flatten(self) -> list[int]:
        """As integers, for an operator's schema."""
        rows = [self.window, self.stride, self.dilation, tuple(int(flag) for flag in self.causal), *self.grids]
        return [len(self.window)] + [number for row in rows for number in row]

    @classmethod
    def unflatten(cls, numbers: list[int]) -> "Neighborhood":
        axes = numbers[0]
        window, stride, dilation, causal, *grids = (tuple(numbers[i : i + axes]) for i in range(1, len(numbers), axes))
        return cls(tuple(grids), window, stride, dilation, tuple(map(bool, causal)))

    def cells(self, size: int, device: torch.device) -> Cells:
        """The layout in cells of `size` slots, a power of two. It is cached."""
        raise NotImplementedError
