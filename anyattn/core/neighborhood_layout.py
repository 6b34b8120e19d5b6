"""Lays a neighbourhood out in mask blocks, which the backends walk.

A key is visible when it is visible on every axis, so everything is worked out per axis and then multiplied out.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import is_capturing

Grid = tuple[int, ...]

_CODE_BITS = 31


class Layout(NamedTuple):
    """A neighbourhood's tokens, reordered into blocks of equal size that are compact on the grid.

    A slot is a place in a block. No block mixes samples or dilation groups. A query sees a key in one of the blocks
    that its own block lists exactly when `(code[key] + lower[query]) & (upper[query] - code[key]) & guard == guard`
    and the key's slot is not empty: each axis has a bit field, whose top bit is in `guard`. All tensors are int32.
    The test alone already fails when either slot is empty.

    A list is a row `(full, partial, blocks...)`: first the `full` blocks in which every slot sees, or is seen by,
    every slot of this block (neither has an empty slot), then the `partial` ones. The rest is 0.
    """

    tokens: Tensor  # [slots]: the token in each slot, or -1
    code: Tensor  # [slots]
    lower: Tensor  # [slots]
    upper: Tensor  # [slots]
    guard: int
    key_lists: Tensor  # [blocks, 2 + longest list]: for a block of queries, its blocks of keys
    query_lists: Tensor  # likewise, for a block of keys, its blocks of queries


class Axis(NamedTuple):
    window: int
    stride: int
    dilation: int
    causal: bool

    def reach(self, index: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """The first and last key of the query at `index` in a dilation group of `size`. Neither ever falls."""
        window, run_start = size.clamp(max=self.window), index // self.stride * self.stride
        if self.causal:
            leader = torch.minimum(run_start + self.stride, size) - 1
            return (leader - window + 1).clamp(min=0), index
        leader = torch.minimum(run_start + self.stride // 2, size - 1)
        first = torch.minimum(leader - window // 2, size - window).clamp(min=0)
        return first, first + window - 1


class _Spans:
    """One axis of one sample, with each dilation group cut into spans of `extent` places: the edges of blocks."""

    def __init__(self, axis: Axis, length: int, extent: int) -> None:
        groups = torch.arange(min(axis.dilation, length))
        sizes = (length - groups + axis.dilation - 1) // axis.dilation
        counts = (sizes + extent - 1) // extent
        group = groups.repeat_interleave(counts)[:, None]
        size, before = sizes[group], (counts.cumsum(0) - counts)[group] * extent
        index = torch.arange(len(group) * extent).view(-1, extent) - before
        self.filled = index < size  # [spans, extent], as are the next four
        self.coordinate = group + index * axis.dilation
        self.index = torch.minimum(index, size)
        self.first, self.last = axis.reach(torch.minimum(index, size - 1), size)
        first, last = self.first + before, self.last + before
        self.low, self.high = first[:, 0] // extent, last[:, -1] // extent + 1  # the spans of keys that it touches
        self.full_low = (first[:, -1] + extent - 1) // extent  # and those of which every place sees every place
        self.full_high = torch.where(self.filled[:, -1], (last[:, 0] + 1) // extent, 0)

    def pairs(self, of_keys: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each `[spans, longest]`: the spans of keys (or of queries) that a span meets, whether it does, and fully."""
        own = torch.arange(len(self.low))
        low, high = self.low, self.high
        if not of_keys:
            low, high = torch.searchsorted(high, own, right=True), torch.searchsorted(low, own, right=True)
        other = low[:, None] + torch.arange(int((high - low).max()))
        met, other = other < high[:, None], other.clamp(max=len(own) - 1)
        query, key = (own[:, None], other) if of_keys else (other, own[:, None])
        return other, met, met & (self.full_low[query] <= key) & (key < self.full_high[query])


@functools.lru_cache(4096)
def _visits(axis: Axis, length: int, extent: int) -> int:
    spans = _Spans(axis, length, extent)
    return int((spans.high - spans.low).sum())


def best_box(grid: Grid, axes: Sequence[Axis], size: int) -> Grid:
    """The shape of `size` slots that visits the fewest blocks; of equals, the one with the longest runs in memory."""
    extents = [1 << power for power in range(size.bit_length())]
    boxes = (box for box in itertools.product(extents, repeat=len(grid)) if math.prod(box) == size)
    return min(boxes, key=lambda box: math.prod(map(_visits, axes, grid, box)))


def field_widths(grids: Sequence[Grid], dilation: Sequence[int]) -> list[int]:
    """Each axis's bits: an index from 0 to its longest group's size (an empty slot's), and the guard."""
    longest = [-(-max(lengths) // step) for lengths, step in zip(zip(*grids), dilation)]
    widths = [length.bit_length() + 1 for length in longest]
    if sum(widths) > _CODE_BITS:
        raise ValueError(
            f"a neighbourhood of {' x '.join(map(str, longest))} tokens (the longest of each axis, over its dilation) "
            f"needs {sum(widths)} bits for a position; the limit is {_CODE_BITS}, as for 511 x 511 x 1023"
        )
    return widths


def _outer(tables: Iterable[Tensor], combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Per-axis tables `[spans, columns]` as one `[blocks, product of columns]`, both row-major."""
    return functools.reduce(lambda a, b: combine(a[:, None, :, None], b[:, None]).flatten(2).flatten(0, 1), tables)


def _row_major(indices: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    return _outer((index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices)), torch.add)


def _lists(spans: Sequence[_Spans], of_keys: bool) -> Tensor:
    others, met, full = zip(*(one.pairs(of_keys) for one in spans))
    blocks = _row_major((other.int() for other in others), [len(other) for other in others])
    is_met, is_full = _outer(met, torch.logical_and), _outer(full, torch.logical_and)
    order = (is_met.byte() + is_full).argsort(dim=1, descending=True, stable=True)
    counts = torch.stack([is_full.sum(1), (is_met & ~is_full).sum(1)], 1)
    return torch.cat([counts.int(), blocks.gather(1, order)], 1)


@functools.lru_cache(64)
def _sample(grid: Grid, axes: tuple[Axis, ...], size: int, widths: tuple[int, ...]) -> Layout:
    spans = list(map(_Spans, axes, grid, best_box(grid, axes, size)))
    filled = _outer((one.filled for one in spans), torch.logical_and)
    fields = [1 << width for width in widths]
    guard = sum(1 << (end - 1) for end in itertools.accumulate(reversed(widths)))
    slots = (
        torch.where(filled, _row_major((one.coordinate for one in spans), grid), -1),
        _row_major((one.index for one in spans), fields),
        torch.where(filled, guard - _row_major((one.first for one in spans), fields), 0),
        guard + _row_major((one.last for one in spans), fields),
    )
    tokens, code, lower, upper = (values.flatten().int() for values in slots)
    return Layout(tokens, code, lower, upper, guard, _lists(spans, True), _lists(spans, False))


def _joined_lists(lists: Sequence[Tensor]) -> Tensor:
    width, rows, start = max(one.shape[1] for one in lists), [], 0
    for one in lists:
        counts, blocks = one[:, :2], one[:, 2:]
        used = torch.arange(blocks.shape[1]) < counts.sum(1, keepdim=True)
        rows.append(F.pad(torch.cat([counts, (blocks + start) * used], 1), (0, width - one.shape[1])))
        start += len(one)
    return torch.cat(rows)


def _build(grids: tuple[Grid, ...], axes: tuple[Axis, ...], size: int, device: torch.device) -> Layout:
    grids = tuple(grid for grid in grids if math.prod(grid))
    if not grids:
        slots, lists = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((0,), (0, 2)))
        return Layout(slots, slots, slots, slots, 0, lists, lists)
    widths = tuple(field_widths(grids, [axis.dilation for axis in axes]))
    samples = [_sample(grid, axes, size, widths) for grid in grids]
    starts = itertools.accumulate(map(math.prod, grids), initial=0)
    tokens = [torch.where(one.tokens < 0, -1, one.tokens + start) for one, start in zip(samples, starts)]
    return Layout(
        torch.cat(tokens).to(device),
        torch.cat([one.code for one in samples]).to(device),
        torch.cat([one.lower for one in samples]).to(device),
        torch.cat([one.upper for one in samples]).to(device),
        samples[0].guard,
        _joined_lists([one.key_lists for one in samples]).to(device),
        _joined_lists([one.query_lists for one in samples]).to(device),
    )


@functools.lru_cache(32)
def _recent(grids: tuple[Grid, ...], axes: tuple[Axis, ...], size: int, device: torch.device) -> Layout:
    if is_capturing(device):
        raise RuntimeError("run neighborhood_attention once with these shapes before capturing it in a CUDA graph")
    # The tables outlive the call, so they must not belong to its inference mode, transform, default device or graph
    # memory pool. All of those are per thread.
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(_build, grids, axes, size, device).result()


_captured: dict[int, Layout] = {}  # a graph replays their addresses, so they are never freed


def cached_layout(grids: tuple[Grid, ...], axes: tuple[Axis, ...], size: int, device: torch.device) -> Layout:
    blocks = _recent(grids, axes, size, device)
    if is_capturing(device):
        _captured[id(blocks)] = blocks
    return blocks
