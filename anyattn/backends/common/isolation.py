"""Keeps one packed sequence's NaN or infinity from its neighbours, around kernels that read past a sequence's end.

Such a kernel gives the extra rows a weight of 0, and 0 * NaN is NaN. So it is given zeros instead, and the sequences
that held them get NaN afterwards, where a loss scaler will look for it. None of this syncs.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.core.packing import Packing


def per_token(values: Tensor, packing: Packing, total: int, outside: int) -> Tensor:
    """`[sequences]` -> `[total]`."""
    tokens = torch.arange(total, dtype=torch.int32, device=values.device)
    return F.pad(values, (0, 1), value=outside)[torch.searchsorted(packing.cu_seqlens[1:], tokens, right=True)]


def cleaned(x: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """x: `[T, H, D]` -> a finite copy, and bool `[sequences]`: those in which it differs."""
    finite = x.nan_to_num(0, 0, 0)
    changed_before = F.pad((finite != x).flatten(1).any(1).cumsum(0), (1, 0))
    return finite, changed_before[packing.cu_seqlens].diff() > 0


def spoil(x: Tensor, sequences: Tensor, packing: Packing) -> None:
    x.masked_fill_(per_token(sequences, packing, len(x), False)[:, None, None], math.nan)
