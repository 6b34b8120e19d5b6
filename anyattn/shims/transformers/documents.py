"""Documents within the rows of a batch, as flags `[B, S]`: `starts` begins one, and `keep` is False at padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import is_transformed
from anyattn.compat.tensors import running_max
from anyattn.core.integers import on_host
from anyattn.core.packing import Packing


def fitting_ids(position_ids: Any, batch: int, length: int) -> Tensor | None:
    """The ids, if they are `[B, S]`, or `[axes, B, S]` as for the time, height and width of Qwen-VL."""
    if not isinstance(position_ids, Tensor) or position_ids.dim() not in (2, 3) or position_ids.is_floating_point():
        return None
    rows, width = position_ids.shape[-2:]
    return position_ids if width == length and (rows == 1 or rows == batch) else None


def restarts(ids: Tensor, keep: Tensor | None, batch: int, decoder: bool) -> Tensor:
    """Where position ids begin a document."""
    if ids.dim() == 3 or keep is not None:  # ids repeat and fall within an image, and are arbitrary at the padding
        zero = (ids == 0 if ids.dim() == 2 else (ids == 0).all(0)).expand(batch, -1)
        return zero if keep is None else zero & keep
    ids = ids.expand(batch, -1)
    steps = ids.diff(dim=1, prepend=ids[:, :1])
    return steps != 1 if decoder else steps <= 0


def first_tokens(keep: Tensor) -> Tensor:
    return keep & (keep.cumsum(1) == 1)


def has_gaps(keep: Any) -> bool:
    """keep: bool `[B, S]`, in torch or NumPy. Whether padding lies between two real tokens of a row."""
    return bool(((keep[:, 1:] > keep[:, :-1]).sum(1) + keep[:, 0] > 1).any())


def within_rows(starts: Tensor, keep: Tensor | None) -> Tensor:
    """The real tokens that begin a document, other than a row's first."""
    if keep is None:
        return F.pad(starts[:, 1:], (1, 0))
    labels = starts.cumsum(1)
    latest = running_max(torch.where(keep, labels, -1), 1)
    return keep & ~first_tokens(keep) & (labels != F.pad(latest[:, :-1], (1, 0)))


def chunked(starts: Tensor, keep: Tensor | None, size: int) -> Tensor:
    """`starts`, with another every `size` tokens into each document, even where that falls on padding."""
    column = torch.arange(starts.shape[1], device=starts.device)
    latest = running_max(torch.where(starts if keep is None else starts | first_tokens(keep), column, 0), 1)
    return (column - latest) % size == 0


def same_document(starts: Tensor) -> Tensor:
    """`[B, 1, S, S]`."""
    labels = starts.cumsum(1)
    return labels[:, None, :, None] == labels[:, None, None, :]


def as_packing(starts: Tensor, keep: Tensor | None) -> Packing | None:
    """The documents over the flattened batch, each run of padding as one more; None if padding may cut a document.

    From host flags the packing has its exact size; from traced ones, room for one sequence a token.
    """
    if is_transformed():
        return None
    first = F.pad(starts[:, 1:], (1, 0), value=True)
    if keep is not None:
        if not on_host(keep):
            return None
        changes = F.pad(keep[:, 1:] != keep[:, :-1], (1, 0))
        if (changes & keep & ~first_tokens(keep) & ~within_rows(starts, keep)).any():
            return None
        first = first | changes
    first, total = first.flatten(), first.numel()
    if on_host(first):
        return Packing.from_lengths(F.pad(first.nonzero()[:, 0], (0, 1), value=total).diff())
    places = torch.arange(total + 1, device=first.device)
    return Packing.from_cu_seqlens(torch.where(F.pad(first, (0, 1)), places, places[-1:]).sort().values)
