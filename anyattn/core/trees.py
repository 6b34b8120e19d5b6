"""The arithmetic of trees of segments, in which a token sees its ancestors and, causally, its own segment.

Segments lie in depth-first order, so the queries that see a key are one range: from it to the end of its subtree.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.tensors import running_max
from anyattn.core.integers import MAX_TOKENS, Integers, as_integers, as_tensor, on_host
from anyattn.core.offsets import MASK_RULE, check_mask


class Found(NamedTuple):
    """The tree of a padded batch, and the two `Packing.padded_maps`; all on the host."""

    lengths: list[int]
    parents: list[int]
    indices: Tensor
    slots: Tensor


def segment_table(lengths: list[int], parents: list[int]) -> tuple[list[list[int]], list[int]]:
    """The rows of `Packing.groups`, and the leaves."""
    if len(lengths) != len(parents):
        raise ValueError(f"parents has {len(parents)} segments; lengths has {len(lengths)}")
    rows: list[list[int]] = []
    path: list[tuple[int, int, int]] = []  # each open segment, where its path's tokens end, and how many they are
    start = 0
    for index, (length, parent) in enumerate(zip(lengths, parents)):
        while path and path[-1][0] != parent:
            path.pop()
        if not path and parent != -1:
            raise ValueError(
                "parents must be in depth-first order: each is -1, the segment before, or an ancestor of that one, "
                f"got {parent} for segment {index}"
            )
        _, end, depth = path[-1] if path else (-1, start, 0)
        rows.append([end - depth if path else -1, depth, length])
        start += length
        path.append((index, start if length else end, depth + length))
    for index in reversed(range(len(parents))):
        if parents[index] >= 0:
            rows[parents[index]][2] += rows[index][2]
    return rows, sorted(set(range(len(parents))).difference(parents))


def root_offsets(offsets: Tensor, table: Tensor) -> Tensor:
    """Offsets in which each root's sequence is its whole tree, and every other is empty. It needs no sync."""
    return F.pad(running_max(offsets[:-1] + table[:, 2], 0), (1, 0))


def ranges_and_positions(offsets: Tensor, table: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For so many tokens, `Call.ranges`, which start at 0 and leave the rest to causality, and `Call.positions`."""
    tokens = torch.arange(total, dtype=torch.int32, device=offsets.device)
    segment, table = torch.searchsorted(offsets[1:], tokens, right=True), F.pad(table, (0, 0, 0, 1))
    ends, shifts = offsets + table[:, 2], table[:, 1] - offsets
    return F.pad(ends[segment].view(1, total, 1, 1), (1, 0)), tokens + shifts[segment]


def path_slots(positions: Tensor, ends: Tensor, lengths: Tensor, width: int) -> Tensor:
    """`[paths, width]`: the tokens of paths of those lengths that stop before `ends`, and then -1.

    In depth-first order, a path's token at some position is the last one before its end that has that position.
    """
    total, column = positions.shape[0], torch.arange(width, device=positions.device)
    ordered, tokens = (positions * (total + 1) + torch.arange(total, device=positions.device)).sort()
    found = torch.searchsorted(ordered, column * (total + 1) + ends[:, None])
    return torch.where(column < lengths[:, None], F.pad(tokens, (1, 0))[found], -1)


def find_shared_prefixes(input_ids: Integers, attention_mask: Tensor | None, position_ids: Integers | None) -> Found:
    """As `Packing.from_shared_prefixes`. The rows are sorted, so that each shares most with the one before it."""
    keep, tokens = _on_host(input_ids, attention_mask, position_ids)
    (batch, width), counts = keep.shape, keep.sum(1)
    if not keep.any():
        return Found([], [], counts.new_empty(0), counts.new_full(keep.shape, -1))
    column, ranks = torch.arange(width, device="cpu"), keep.cumsum(1) - 1
    # Without its padding, and flagged, so that a row sorts before those that go on from it.
    rows = tokens.new_zeros((batch, width, 1 + tokens.shape[2]))
    rows[column < counts[:, None]] = F.pad(tokens[keep], (1, 0), value=1)
    rows, row_of = rows.unique(dim=0, return_inverse=True)
    lengths = rows[..., 0].sum(1)
    shared = F.pad((rows[1:] == rows[:-1]).all(2).cumprod(1).sum(1), (1, 0))
    is_new = (column >= shared[:, None]) & (column < lengths[:, None])
    token_at = torch.where(is_new, is_new.flatten().cumsum(0).view_as(is_new) - 1, -1).cummax(0).values
    slots = torch.where(keep, token_at[row_of].gather(1, ranks.clamp(min=0)), -1)
    places = keep.flatten().nonzero()[:, 0]
    indices = places.new_empty(int(is_new.sum())).scatter_reduce_(0, slots[keep], places, "amin", include_self=False)
    return Found(*_segments(shared.tolist(), lengths.tolist()), indices, slots)


def _on_host(input_ids: Integers, mask: Tensor | None, position_ids: Integers | None) -> tuple[Tensor, Tensor]:
    """bool `[B, S]`, and all that must be equal for a token to be shared, `[B, S, any]`. They come in one copy."""
    ids = as_integers("input_ids", input_ids, (2, 3)).long()
    shape = ids.shape[:2]
    if shape.numel() > MAX_TOKENS:
        raise ValueError(f"input_ids has {shape.numel()} positions; the limit is {MAX_TOKENS}")
    mask = ids.new_ones(shape) if mask is None else as_tensor("attention_mask", mask).to(ids.device)
    if mask.shape != shape:
        raise ValueError(f"attention_mask must have input_ids' shape {tuple(shape)}, got {tuple(mask.shape)}")
    flags = mask.bool().long()
    if on_host(mask):
        check_mask(mask)
    elif mask.dtype.is_signed:  # the flags carry a fault to the host
        flags = torch.where(mask >= 0, flags, -1)
    parts = [flags[..., None], ids if ids.dim() == 3 else ids[..., None]]
    if position_ids is not None:
        positions = as_integers("position_ids", position_ids, (1, 2, 3)).to(ids.device)
        positions = positions[(None,) * (3 - positions.dim())]
        if positions.shape[1] not in (1, shape[0]) or positions.shape[2] != shape[1]:
            raise ValueError(f"position_ids must end in input_ids' shape {tuple(shape)}, got {tuple(positions.shape)}")
        parts.append(positions.long().movedim(0, 2).expand(*shape, -1))
    together = torch.cat(parts, 2).cpu()
    if (together[..., 0] < 0).any():
        raise ValueError(MASK_RULE)
    return together[..., 0] > 0, together[..., 1:]


def _segments(shared: list[int], lengths: list[int]) -> tuple[list[int], list[int]]:
    """Lengths and parents, for sorted rows that each share so many tokens with the one before."""
    cuts: list[list[int]] = []  # for each row, the depths at which its own tokens end or later rows branch off them
    branches: list[int] = []
    for first, length in zip(reversed(shared), reversed(lengths)):
        own = {length}
        while branches and branches[-1] >= first:
            own.add(branches.pop())
        cuts.append(sorted(own - {first}))
        branches.append(first)
    sizes: list[int] = []
    parents: list[int] = []
    ending_at = {0: -1}  # on the current path, the segment that ends at each depth
    for depth, own_cuts in zip(shared, reversed(cuts)):
        for cut in own_cuts:
            sizes.append(cut - depth)
            parents.append(ending_at[depth])
            ending_at[cut], depth = len(sizes) - 1, cut
    return sizes, parents
