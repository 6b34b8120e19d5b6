"""Cuts a call into blocks of queries, each with all the keys that it may see."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing, is_eager
from anyattn.compat.tensors import as_list
from anyattn.core.call import Call
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Packing

_ALL = slice(None)
_BAND_ROWS = 128  # taller blocks would mostly compute what a causal mask or a window hides
_FEWEST_ROWS = 16
_MASK_BLOCK = 64


class Block(NamedTuple):
    """`queries` and `keys` index the first two axes of rank-4 tensors: a packed tensor gets a batch of one."""

    queries: tuple[Any, Any]
    keys: tuple[Any, Any]
    sequences: slice
    distance: Tensor | None = None  # [queries, keys]: a key's position less the query's diagonal, if any option asks
    visible: Tensor | None = None  # [queries, keys]


def blocks(call: Call) -> Iterator[Block]:
    """Queries that see no key may be left out."""
    if call.neighborhood is not None:
        return _neighborhood(call)
    return _dense(call) if call.kv_packing is None else _packed(call)


def _budget(call: Call) -> int:
    """Scores per head in a block: a CPU wants them in cache, an accelerator wants few launches."""
    return max(1, (2**20 if call.q.is_cpu else 2**25) // call.q.shape[-2])


class _Strip(NamedTuple):
    """Some of a sequence's queries and the keys that their band reaches, along the call's token axes."""

    rows: slice
    keys: slice
    shift: int  # query i has its diagonal at key i + shift


def _strips(call: Call, q_start: int, q_length: int, k_start: int, k_length: int) -> Iterator[_Strip]:
    left, right = call.left if call.positions is None else None, call.right
    shift = 0 if call.top_left else k_length - q_length
    reach = k_length if left is None or right is None else min(k_length, left + right + _BAND_ROWS)
    rows = max(_FEWEST_ROWS, _budget(call) // max(reach, 1))
    if left is not None or right is not None or call.ranges is not None:
        rows = min(rows, _BAND_ROWS if call.q.is_cpu else 8 * _BAND_ROWS)
    for first in range(0, q_length, rows):
        end = min(first + rows, q_length)
        low = 0 if left is None else max(0, first + shift - left)
        high = k_length if right is None else min(k_length, end + shift + right)
        if low < high:
            spans = slice(q_start + first, q_start + end), slice(k_start + low, k_start + high)
            yield _Strip(*spans, shift + k_start - q_start)


def tokens_of(index: slice | Tensor, device: torch.device) -> Tensor:
    return (
        index if isinstance(index, Tensor) else torch.arange(index.start, index.stop, device=device, dtype=torch.int32)
    )


def _band(call: Call, strip: _Strip, keys: slice | Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A block's `distance` and `visible`."""
    left, right, device = call.left, call.right, call.q.device
    if left is None and right is None and call.alibi_slopes is None:
        return None, None
    distance = tokens_of(keys, device) - (tokens_of(strip.rows, device) + strip.shift)[:, None]
    visible = None if right is None else distance <= right
    if call.positions is not None and (left is not None or call.alibi_slopes is not None):
        distance = call.positions[keys] - call.positions[strip.rows, None]
    if left is not None:
        visible = distance >= -left if visible is None else visible & (distance >= -left)
    return distance, visible


class _Cropper:
    """Leaves out the keys whose ranges miss a strip. It reads them on the host, which costs a device one sync."""

    def __init__(self, call: Call) -> None:
        self.call, self.ranges, self.positions = call, None, None
        if call.ranges is not None and is_eager() and not (call.q.is_meta or is_capturing(call.q.device)):
            self.ranges = call.ranges.cpu()
            self.positions = None if call.positions is None or call.left is None else call.positions.cpu()

    def keys(self, strip: _Strip, batch: slice) -> slice | Tensor | None:
        if self.ranges is None:
            return strip.keys
        starts, ends = self.ranges[batch if len(self.ranges) > 1 else _ALL, strip.keys].unbind(-1)
        met = (starts.clamp(min=strip.rows.start) < ends.clamp(max=strip.rows.stop)).any(2).any(0)
        if self.positions is not None and self.call.left is not None:
            met &= self.positions[strip.keys] >= self.positions[strip.rows].min() - self.call.left
        keys = met.nonzero()[:, 0] + strip.keys.start
        if len(keys) == 0:
            return None
        low, high = int(keys[0]), int(keys[-1]) + 1
        # Gathering pays only where it drops many, and a bias or a block mask is read by slices.
        gathers = len(keys) < 0.9 * (high - low) and self.call.bias is None and self.call.block_mask is None
        return keys.to(self.call.q.device) if gathers else slice(low, high)


def _batches(call: Call, scores: int) -> Iterator[slice]:
    step = max(1, _budget(call) // scores)
    return (slice(first, first + step) for first in range(0, call.q.shape[0], step))


def _dense(call: Call) -> Iterator[Block]:
    cropper = _Cropper(call)
    for strip in _strips(call, 0, call.q.shape[1], 0, call.k.shape[1]):
        rows, span, _ = strip
        shared = _band(call, strip, span) if cropper.ranges is None else None
        for batch in _batches(call, (rows.stop - rows.start) * (span.stop - span.start)):
            if (keys := cropper.keys(strip, batch)) is not None:
                yield Block((batch, rows), (batch, keys), batch, *(shared or _band(call, strip, keys)))


def host_starts(cache: Packing) -> list[int]:
    return cache.cached("host_starts", lambda: as_list(cache.parts[2]))  # type: ignore[arg-type]


def _packed(call: Call) -> Iterator[Block]:
    packing, kv_packing, cropper = call.packing, call.kv_packing, _Cropper(call)
    assert kv_packing is not None
    k_offsets, table = kv_packing.host_offsets, kv_packing.block_table
    q_offsets = None if packing is None else packing.host_offsets
    starts = None if kv_packing.starts is None else host_starts(kv_packing)
    for index in range(kv_packing.count):
        own = slice(index, index + 1)
        q_row = own if q_offsets is None else _ALL
        q_start, q_end = (0, call.q.shape[1]) if q_offsets is None else q_offsets[index : index + 2]
        k_start = k_offsets[index] if starts is None else starts[index]
        for strip in _strips(call, q_start, q_end - q_start, k_start, k_offsets[index + 1] - k_offsets[index]):
            if (span := cropper.keys(strip, _ALL)) is None:
                continue
            keys: tuple[Any, Any] = _ALL if starts is None else own, span
            if table is not None:
                at, page_size = tokens_of(span, call.q.device)[None].long(), call.k.shape[1]
                keys = table[index][at // page_size].long(), at % page_size
            yield Block((q_row, strip.rows), keys, own, *_band(call, strip, span))


def _neighborhood(call: Call) -> Iterator[Block]:
    assert call.neighborhood is not None
    for block in neighbors(call.neighborhood):
        queries, keys, visible = (x.to(call.q.device) for x in block)
        for batch in _batches(call, max(visible.numel(), 1)):
            yield Block((batch, queries), (batch, keys), batch, None, visible)


def neighbors(neighborhood: Neighborhood) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each block's queries, the keys that any of them sees, and bool `[queries, keys]`; all on the CPU."""
    layout = neighborhood.layout(_MASK_BLOCK, torch.device("cpu"))
    slots = torch.arange(len(layout.tokens), device="cpu").view(-1, _MASK_BLOCK)
    for own, (full, partial, *listed) in zip(slots, as_list(layout.key_lists)):
        rows, keys = own[layout.tokens[own] >= 0], slots[listed[: full + partial]].flatten()
        code = layout.code[keys]
        fields = (code + layout.lower[rows, None]) & (layout.upper[rows, None] - code)
        visible = fields & layout.guard == layout.guard
        seen = visible.any(0)
        yield layout.tokens[rows].long(), layout.tokens[keys[seen]].long(), visible[:, seen]
