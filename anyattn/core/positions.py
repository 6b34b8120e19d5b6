"""Where each token of a packing lies: in its sequence, on its path through a tree, and in a right-padded batch.

`offsets` are a packing's `cu_seqlens`, and `groups` its table of a tree's segments, or None. Nothing here syncs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.core import trees
from anyattn.core.integers import require


def position_ids(offsets: Tensor, groups: Tensor | None, total: int) -> Tensor:
    return _positions(offsets, groups, *locate(offsets, total))


def previous(offsets: Tensor, groups: Tensor | None, total: int) -> Tensor:
    sequence, index = locate(offsets, total)
    before = torch.arange(total, device=offsets.device) - 1
    if groups is not None:
        prefix_end = F.pad(groups[:, :2].sum(1), (0, 1))[sequence]
        before = torch.where(index == 0, prefix_end - 1, before)
    return torch.where(_positions(offsets, groups, sequence, index) > 0, before, -1)


def row_maps(offsets: Tensor, total: int, width: int) -> tuple[Tensor, Tensor]:
    """`Packing.padded_maps`, with a row for each sequence."""
    column, lengths = torch.arange(width, device=offsets.device), offsets.diff()[:, None]
    require(lengths <= width, "the padded length must be at least the longest sequence", lengths)
    sequence, index = locate(offsets, total)
    return sequence * width + index, torch.where(column < lengths, offsets[:-1, None] + column, -1)


def leaf_maps(offsets: Tensor, groups: Tensor, leaves: Tensor, total: int, width: int) -> tuple[Tensor, Tensor]:
    """`Packing.padded_maps`, with a row for each leaf of a tree."""
    lengths = (groups[:, 1] + offsets.diff())[leaves]
    require(lengths <= width, "the padded length must be at least the longest prompt plus response", lengths)
    sequence, index = locate(offsets, total)
    positions = _positions(offsets, groups, sequence, index)
    slots = trees.path_slots(positions, offsets[leaves + 1], lengths, width)
    return torch.searchsorted(leaves, sequence) * width + positions, slots


def locate(offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence (one more past the last) and its index there."""
    tokens, offsets = torch.arange(total, device=offsets.device), offsets.long()
    sequence = torch.searchsorted(offsets, tokens, right=True) - 1
    return sequence, tokens - offsets[sequence]


def _positions(offsets: Tensor, groups: Tensor | None, sequence: Tensor, index: Tensor) -> Tensor:
    if groups is not None:
        index = index + F.pad(groups[:, 1], (0, 1))[sequence]
    return torch.where(sequence < offsets.shape[0] - 1, index, 0)
