"""One padded batch, as the host sees it: which positions to compute, and the documents that they form."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modules import mark_dynamic
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.ops.padding import pad, unpad
from anyattn.shims.transformers.documents import has_gaps

SMALLEST_SAVING = 1 / 32  # with less padding than this, moving the tokens costs more than computing it


class Batch:
    """keep: bool `[B, S]` on the host, True at the positions that are needed.

    Attributes:
        taken: the positions that are computed: those, and perhaps some padding.
        total: their number, `T`.
    """

    def __init__(self, keep: Tensor, device: torch.device, exact: bool = False) -> None:
        self.keep, self.device, self.shape = keep, device, tuple(keep.shape)
        flags = self.taken = keep.numpy()
        self.right_padded, self.has_gaps = not (flags[:, 1:] > flags[:, :-1]).any(), has_gaps(flags)
        real = int(np.count_nonzero(flags))
        self.total = real if real and (exact or self.has_gaps) else _rounded(real, flags.size, device)
        if self.total > real:
            self.taken = flags.copy()
            self.taken.reshape(-1)[np.flatnonzero(~flags)[: self.total - real]] = True
        self.is_whole = self.total == flags.size

    @functools.cached_property
    def rows(self) -> Packing:
        return _placed(Packing.from_mask(torch.from_numpy(self.taken)), self.device)

    def describes(self, mask: Any) -> bool:
        """Whether a `Mask` is for this batch's attention to itself."""
        return mask.square and mask.shape[:2] == self.shape

    def documents(self, starts: Tensor | None) -> Packing:
        """The sequences along the `T` tokens: the rows, cut at `starts`, and any padding taken as further ones."""
        places = np.flatnonzero(self.taken)
        labels = places // self.shape[1] * 2 + self.keep.numpy().reshape(-1)[places]
        if starts is not None:
            labels = labels + starts.numpy().cumsum()[places] * 2 * self.shape[0]
        ends = np.flatnonzero(np.diff(labels, append=-1)) + 1
        return Packing.from_lengths(np.diff(ends, prepend=0).tolist())

    def flat_ranges(self, first: Tensor, end: Tensor) -> RangeMask:
        """Ranges of columns `[B, S]`, as ranges of the `T` tokens."""
        indices, slots = self.rows.padded_maps()
        before = F.pad((slots >= 0).flatten().cumsum(0), (1, 0))
        row_starts = indices // self.shape[1] * self.shape[1]
        return RangeMask(*[before[row_starts + x.flatten()[indices], None] for x in (first, end)])

    def flatten(self, x: Tensor, axis: int) -> Tensor:
        """`[..., B or 1, S, ...]` -> `[..., 1, T, ...]`, where `axis` is B's. With -1, `[S, ...]` -> `[T, ...]`."""
        if axis < 0:
            return mark_dynamic(self.flatten(x[None], 0).squeeze(0), 0)
        if axis > 0:
            x = x.movedim((axis, axis + 1), (0, 1))
        if x.shape[0] != self.shape[0]:
            x = x.expand(self.shape[0], *x.shape[1:])
        flat = x.reshape(1, self.total, *x.shape[2:]) if self.is_whole else unpad(x, self.rows)[None]
        return mark_dynamic(flat.movedim((0, 1), (axis, axis + 1)) if axis else flat, axis + 1)

    def flat_axis(self, x: Tensor) -> int | None:
        """Where `x` has `(1, T)`; -1 if it begins with `T`, as a router's logits do; None if it has neither."""
        shape = x.shape
        for axis in range(len(shape) - 1):
            if shape[axis] == 1 and shape[axis + 1] == self.total:
                return axis
        return -1 if len(shape) > 1 and shape[0] == self.total else None

    def restore(self, flat: Tensor, axis: int) -> Tensor:
        """The padded form, with zeros where nothing was computed. With axis -1, `[T, ...]` -> `[B * S, ...]`."""
        if axis < 0:
            return self.restore(flat[None], 0).flatten(0, 1)
        rows = (flat.movedim((axis, axis + 1), (0, 1)) if axis else flat).squeeze(0)
        padded = rows.unflatten(0, self.shape) if self.is_whole else pad(rows, self.rows)
        return padded.movedim((0, 1), (axis, axis + 1)) if axis else padded


class SharedBatch(Batch):
    """Rows that begin alike hold that beginning once. keys: `[B, S, n]` on the host, all that decides a state."""

    def __init__(self, batch: Batch, keys: Tensor) -> None:
        vars(self).update(vars(batch))
        tree = Packing.from_shared_prefixes(keys, batch.keep)
        self.rows, self.total, self.is_whole = _placed(tree, batch.device), tree.total, False


def _placed(rows: Packing, device: torch.device) -> Packing:
    rows = rows.to(device)
    indices, slots = rows.padded_maps()
    mark_dynamic(indices, 0)
    mark_dynamic(slots, 1)
    return rows


def _rounded(real: int, size: int, device: torch.device) -> int:
    """How many positions to compute. Matrix libraries tune for each new size, so an accelerator gets few sizes."""
    if real == 0 or size - real < size * SMALLEST_SAVING:
        return size
    step = 1 if device.type == "cpu" else 1 << max(real.bit_length() - 6, 0)
    return min(-(-real // step) * step, size)


def token_axis(x: Tensor, batch: int, length: int) -> int | None:
    """The `axis` of `Batch.flatten` for a layer's argument, or None if that has no value for each token."""
    shape = tuple(x.shape)
    if shape.count(length) != 1:
        return None
    axis = shape.index(length) - 1
    if axis < 0 or shape[axis] == batch:
        return axis
    return axis if shape[axis] == 1 and (axis == 0 or x.dim() == 3) else None
