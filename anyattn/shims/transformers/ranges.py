"""Masks that no band describes, such as image spans, as the one range of queries that sees each key.

Every clause that transformers builds masks from gives a key either no query, or an unbroken range around itself. So do
their unions and intersections.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.tensors import running_max
from anyattn.shims.transformers.host import Host
from anyattn.shims.transformers.pattern import SAME_DOCUMENT, Symbol, as_symbol

Range = tuple[Tensor, Tensor]  # the first query and the one after the last; each broadcasts to [B, S]


class _Unknown(Exception):
    pass


def runs(starts: Tensor) -> Range:
    """starts: bool `[B, S]`, True where a run begins -> the run that each position is in."""
    length = starts.shape[1]
    column = torch.arange(length, device=starts.device)
    following = F.pad(torch.where(starts, column, length)[:, 1:], (0, 1), value=length)
    return running_max(torch.where(starts, column, 0), 1), -running_max(-following.flip(1), 1).flip(1)


def both(a: Range, b: Range) -> Range:
    return torch.maximum(a[0], b[0]), torch.minimum(a[1], b[1])


def band(column: Tensor, ahead: int | None, behind: int | None) -> Range:
    """Queries from `ahead` before their key to `behind` after it; None is unbounded."""
    length = len(column)
    ahead, behind = (length if side is None else min(side, length) for side in (ahead, behind))
    return (column - ahead).clamp(min=0), (column + behind + 1).clamp(max=length)


def of_function(mask_function: Any, batch: int, length: int, device: torch.device, host: Host) -> Range | None:
    """None if a clause is unknown, or has labels that come back after another. Finding that out costs a sync."""
    if (symbol := as_symbol(mask_function)) is None:
        return None
    reader = _Reader(batch, torch.arange(length, device=device), symbol.text.endswith("&" + SAME_DOCUMENT))
    try:
        found = reader.read(symbol)
    except _Unknown:
        return None
    return found if all(host.read(*reader.conditions)) else None


class _Reader:
    def __init__(self, batch: int, column: Tensor, in_documents: bool) -> None:
        self.batch, self.column, self.in_documents = batch, column, in_documents
        self.conditions: list[Tensor] = []

    def read(self, symbol: Symbol) -> Range:
        text, numbers, column = symbol.text, symbol.numbers, self.column
        if text == SAME_DOCUMENT or (text == SAME_DOCUMENT + "&(t[b,q]>=#)" and numbers == (0,)):
            return self._equal_labels(symbol.tensors, only_from_zero=text != SAME_DOCUMENT)
        if symbol.parts is not None and symbol.parts[0] in ("&", "|"):
            a, b = map(self.read, symbol.parts[1:])
            return both(a, b) if symbol.parts[0] == "&" else (torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1]))
        if self.in_documents and text in ("(t[b,k]<=t[b,q])", "(t[b,k]>(t[b,q]-#))"):
            text = text.replace("t[b,q]", "q").replace("t[b,k]", "k")  # position ids are as far apart as places
        if text == "false":
            return column, column
        if text == "true" or (text == "(q>=#)" and numbers == (0,)):
            return band(column, None, None)
        if text == "(k<=q)":
            return band(column, 0, None)
        if text == "(k>(q-#))" and numbers[0] > 0:
            return band(column, None, numbers[0] - 1)
        if text == "(abs(q-k)<=#)" and numbers[0] >= 0:
            return band(column, numbers[0], numbers[0])
        raise _Unknown

    def _equal_labels(self, tensors: tuple[Tensor, ...], only_from_zero: bool) -> Range:
        labels = tensors[0]
        if any(x is not labels for x in tensors) or labels.shape != (self.batch, len(self.column)):
            raise _Unknown
        labels = labels.to(self.column.device).long()
        changes = F.pad(labels.diff() != 0, (1, 0))
        counted = labels >= 0 if only_from_zero else torch.ones_like(changes)
        rises = labels > F.pad(running_max(labels, 1)[:, :-1], (1, 0), value=-1)
        self.conditions.append((rises | ~changes | ~counted).all())
        first, end = runs(changes)
        return torch.where(counted, first, self.column), torch.where(counted, end, self.column)
