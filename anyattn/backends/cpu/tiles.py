"""Cuts a piece into tiles of scores that stay in cache, and chooses what multiplies each."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn.backends.common.piecewise import Operands
from anyattn.backends.cpu import onednn
from anyattn.backends.cpu.thresholds import thresholds

TILE_ROWS = 512  # queries, times the heads that share their keys
_TILE_KEYS = 1024
_STEP = 64  # the sides of oneDNN's tiles are multiples of this

Product = Callable[[Tensor, Tensor], Tensor]


class Strip(NamedTuple):
    """Some queries, which see the first `keys` keys. oneDNN multiplies the first `regular` of them."""

    rows: slice
    regular: int
    keys: int

    def tiles(self) -> list[tuple[slice, Product]]:
        found: list[tuple[slice, Product]] = [(span, onednn.product) for span in _spans(0, self.regular, _TILE_KEYS)]
        return found + [(span, torch.bmm) for span in _spans(self.regular, self.keys, _TILE_KEYS)]


def onednn_pays(rows: int, keys: int, size: int, causal: bool) -> bool:
    threads, limits = torch.get_num_threads(), thresholds()
    if min(rows, keys) < 4 * _STEP or threads > limits.onednn_threads:
        return False
    work = min(rows // 2 if causal else rows, TILE_ROWS) * min(keys, _TILE_KEYS) * size
    shares = threads**2 if causal else threads  # causal strips are lower, and leave a thread less
    return work >= limits.onednn_work * shares and onednn.is_faster()


def uses_onednn(operands: Operands) -> bool:
    (_, heads, rows, size), (_, kv_heads, keys, _) = operands.q.shape, operands.k.shape
    return onednn_pays(heads // kv_heads * rows, keys, size, operands.causal) and operands.q.dtype == torch.float32


def strips(operands: Operands) -> list[Strip]:
    (_, heads, length, _), (_, kv_heads, keys, _) = operands.q.shape, operands.k.shape
    group, regular, found, first = heads // kv_heads, uses_onednn(operands), [], 0
    while first < length:
        height = _height(operands, group, first, regular)
        rows = slice(first, first := min(first + height, length))
        end = min(keys, rows.stop) if operands.causal else keys
        even = end - end % _STEP if regular and rows.stop - rows.start == height else 0
        found.append(Strip(rows, even, end))
    return found


def _height(operands: Operands, group: int, first: int, regular: bool) -> int:
    """Taller strips run faster, but compute more of what a causal mask hides."""
    most = TILE_ROWS // group
    if operands.causal:
        most = min(most, max(TILE_ROWS // (2 if regular else 4) // group, first // 4))
    if regular:
        most = min(most, max(operands.q.shape[2] - first, 2 * _STEP // group))
    return max(_STEP, 1 << most.bit_length() >> 1)


def head_spans(operands: Operands, strip: Strip) -> Iterator[tuple[slice, slice]]:
    """Batch rows and key heads to take at once, for tiles the size of this strip's. A shared bias stays in cache."""
    (batch, heads, _, size), (_, kv_heads, keys, _) = operands.q.shape, operands.k.shape
    # Under few queries, the keys take more room than the scores.
    room = max(heads // kv_heads * (strip.rows.stop - strip.rows.start), size) * min(keys, _TILE_KEYS)
    count = 1 if uses_onednn(operands) else max(1, TILE_ROWS * _TILE_KEYS * torch.get_num_threads() // room)
    for own, rows in itertools.product(_spans(0, kv_heads, count), _spans(0, batch, max(1, count // kv_heads))):
        yield rows, own


def _spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
