"""`pad` and `unpad`."""

from torch import Tensor

from anyattn.core.packing import Packing
from anyattn.dispatch.padding import check_rank
from anyattn.platforms.selection import platform_for


def pad(x: Tensor, packing: Packing) -> Tensor:
    """x: `[T, ...]` -> `[B, S, ...]`, with zeros where the padding was. Any dtype and strides.

    Without a mask, rows are right-padded to the longest sequence. A tree gives a row for each
    leaf, and a prefix's gradient adds up over its copies. Tokens outside every sequence are dropped.
    """
    check_rank("x", x, 1, "[T, ...]")
    return platform_for(x.device).pad(x, packing)


def unpad(x: Tensor, packing: Packing) -> Tensor:
    """x: `[B, S, ...]` -> `[T, ...]`. The mask `[[0, 1, 1], [1, 0, 0]]` keeps flat rows 1, 2 and 3.

    Without a mask, x is right-padded to any width. In a tree a prefix is read from its first row. Unused capacity is 0.
    """
    check_rank("x", x, 2, "[B, S, ...]")
    return platform_for(x.device).unpad(x, packing)
