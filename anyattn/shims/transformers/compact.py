"""The mask that layers get: an ordinary int32 tensor of linear size, whose shape and values say all that it means.

It is `[1, kind, rows, width]`, since transformers passes a mask of rank 4 on untouched. What a compiler must know is in
the shape: `kind` says what the values are and whether attention is causal, and `width` gives the window. The values,
in order and followed by -1, are nothing, or the `[B, Sk]` flags of the real keys, or any of: each key's first query,
each key's end, and the documents' offsets.
"""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.tensors import version
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.shims.transformers.host import must_not_sync

_OFFSETS, _KEYS, _NOTHING, _ROWS, _HOST_BOUND_KEYS, _RANGES, _RANGES_AND_OFFSETS = range(7)
_FLAGS = _KEYS, _ROWS, _HOST_BOUND_KEYS


class Layout(NamedTuple):
    """What a query sees: a band around the diagonal, within its document or among the real keys; or ranges."""

    causal: bool = False
    reach: int | None = None  # how far from the diagonal a key may be
    keys: Tensor | None = None  # bool [B, 1, 1, Sk]
    packing: Packing | None = None  # over the flattened batch
    ranges: RangeMask | None = None  # one for each key
    rows: Packing | None = None  # of those real keys, where the padded queries may be left out too
    host_bound: bool = False  # there are only those keys to hide, in a step that waits for the host


# By storage, so that a detached mask finds its layout too. Any other copy is decoded again, to the same result.
_layouts: "weakref.WeakKeyDictionary[Any, tuple[int | None, Layout]]" = weakref.WeakKeyDictionary()


def is_compact(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.dim() == 4


def encode(layout: Layout, device: torch.device) -> Tensor:
    causal, reach, keys, packing, ranges, real_rows, host_bound = layout
    form, values = _NOTHING, torch.empty(0, dtype=torch.int32, device="cpu")
    if packing is not None:
        form, values = _OFFSETS, F.pad(packing.lengths.cumsum(0, dtype=torch.int32), (1, 0))
    elif keys is not None:
        form = _HOST_BOUND_KEYS if host_bound else _KEYS if real_rows is None else _ROWS
        values = keys.flatten().int()
    if ranges is not None:
        parts = [ranges.starts.flatten(), ranges.ends.flatten(), values.to(device, non_blocking=True)]
        form, values = _RANGES if packing is None else _RANGES_AND_OFFSETS, torch.cat(parts)
    kind, width = 1 + 2 * form + causal, 1 if reach is None else reach + 2
    rows = _rows(values.shape[0], kind, width)
    mask = F.pad(values, (0, kind * rows * width - values.shape[0]), value=-1).view(1, kind, rows, width)
    mask = mask.to(device, non_blocking=True)
    if not must_not_sync(mask):
        _layouts[mask.untyped_storage()] = version(mask), layout
    return mask


def decode(mask: Tensor, batch: int, kv_length: int) -> Layout:
    readable = not must_not_sync(mask)
    if readable and (known := _layouts.get(mask.untyped_storage())) is not None:
        keys = known[1].keys
        if known[0] != version(mask):
            raise ValueError('the attention mask was edited by code that the first forward did not run; use "eager"')
        if keys is None or keys.shape == (batch, 1, 1, kv_length):
            return known[1]
    kind, width, count = int(mask.shape[1]), int(mask.shape[3]), batch * kv_length
    form, values = (kind - 1) // 2, mask.flatten()
    fits = form not in _FLAGS or mask.shape[2] == _rows(count, kind, width)
    if mask.shape[0] != 1 or form > _RANGES_AND_OFFSETS or not fits:
        raise ValueError(
            f"a layer's attention_mask must be bool or additive, and broadcast to [{batch}, H, Sq, {kv_length}], "
            f"got {mask.dtype} of shape {tuple(mask.shape)}"
        )
    keys = values[:count].view(batch, 1, 1, kv_length) > 0 if form in _FLAGS else None
    rows = Packing.from_mask(keys[:, 0, 0]) if keys is not None and form == _ROWS and readable else None
    packing = ranges = None
    if form >= _RANGES:
        shape = (batch, kv_length, 1) if form == _RANGES else (count, 1)
        ranges, values = (
            RangeMask(values[:count].view(shape), values[count : 2 * count].view(shape)),
            values[2 * count :],
        )
    if form in (_OFFSETS, _RANGES_AND_OFFSETS) and readable:
        offsets = values.cpu()
        packing = Packing.from_lengths(offsets[offsets >= 0].diff())
    elif form in (_OFFSETS, _RANGES_AND_OFFSETS):
        packing = Packing.from_cu_seqlens(torch.where(values < 0, values.amax(), values))
    reach = None if width == 1 else width - 2
    return Layout(kind % 2 == 0, reach, keys, packing, ranges, rows, form == _HOST_BOUND_KEYS)


def _rows(count: int, kind: int, width: int) -> int:
    """At least 2, since compilers specialise on a size of 1."""
    return count // (kind * width) + 2
