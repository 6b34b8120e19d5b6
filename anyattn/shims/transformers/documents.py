"""Documents within the rows of a batch, as flags `[B, S]`: `starts` begins one, and `keep` is False at padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fitting_ids(position_ids: Any, batch: int, length: int) -> Tensor | None:
    """The ids, if they are one integer a token. Those with several axes do not mark documents."""
    if not isinstance(position_ids, Tensor) or position_ids.dim() != 2 or position_ids.is_floating_point():
        return None
    rows, width = position_ids.shape
    return position_ids if width == length and (rows == 1 or rows == batch) else None


def restarts(position_ids: Tensor, keep: Tensor | None, batch: int) -> Tensor:
    """Wherever the step is not +1. Beside padding only at 0, since ids are arbitrary there and may jump over it."""
    ids = position_ids.expand(batch, -1)
    return ids.diff(dim=1, prepend=ids[:, :1]) != 1 if keep is None else (ids == 0) & keep


def first_tokens(keep: Tensor) -> Tensor:
    return keep & (keep.cumsum(1) == 1)


def within_rows(starts: Tensor, keep: Tensor | None) -> Tensor:
    """The real tokens that begin a document, other than a row's first."""
    if keep is None:
        return F.pad(starts[:, 1:], (1, 0))
    labels = starts.cumsum(1)
    latest = torch.where(keep, labels, -1).cummax(1).values
    return keep & ~first_tokens(keep) & (labels != F.pad(latest[:, :-1], (1, 0)))


def chunked(starts: Tensor, keep: Tensor | None, size: int) -> Tensor:
    """`starts`, with another every `size` tokens into each document."""
    column = torch.arange(starts.shape[1], device=starts.device)
    latest = torch.where(starts if keep is None else starts | first_tokens(keep), column, 0).cummax(1).values
    return (column - latest) % size == 0


def has_gaps(keep: Tensor) -> bool:
    return bool(((keep & ~F.pad(keep[:, :-1], (1, 0))).sum(1) > 1).any())


def same_document(starts: Tensor) -> Tensor:
    """`[B, 1, S, S]`."""
    labels = starts.cumsum(1)
    return labels[:, None, :, None] == labels[:, None, None, :]
