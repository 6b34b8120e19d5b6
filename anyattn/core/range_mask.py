"""Masks in which each key is seen by one or two ranges of queries, as in FlashMask (arXiv 2410.01359)."""

from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.compat.modes import eager_stream, is_eager
from anyattn.compat.tensors import running_max
from anyattn.core.integers import MAX_TOKENS, as_int, as_integers, on_host, require
from anyattn.core.offsets import moved, narrowed


class RangeMask:
    """A `mask` in linear memory: key `j` is seen by the queries `starts[j, n] <= i < ends[j, n]`.

    starts, ends: int `[B or 1, Sk, 1 or 2]`, or `[T, 1 or 2]` with a packing, whose token axis they then count along.
    Ranges may be empty or overlap. A key must also pass `causal`, `window` and the packing. It owns a copy of the
    values. For starts 0, 0, 2 and ends 3, 1, 3 (a row for each query):

        1 1 0
        1 0 0
        1 0 1
    """

    def __init__(self, starts: Any, ends: Any) -> None:
        starts, ends = as_integers("starts", starts, (2, 3)), as_integers("ends", ends, (2, 3))
        if starts.shape != ends.shape or starts.shape[-1] not in (1, 2):
            raise ValueError(
                "starts and ends must both be [B or 1, Sk, 1 or 2], or [T, 1 or 2] with a packing, "
                f"got shapes {tuple(starts.shape)} and {tuple(ends.shape)}"
            )
        if starts.device != ends.device:
            raise ValueError(f"starts and ends must be on one device, got {starts.device} and {ends.device}")
        bounds = torch.stack([narrowed(starts), narrowed(ends)], -1)
        self._bounds = bounds if bounds.dim() == 4 else bounds[None]
        self._checked: dict[Hashable, Tensor] = {}
        if on_host(bounds):
            _check(bounds, MAX_TOKENS)

    @classmethod
    def from_blocks(cls, ids: Any) -> "RangeMask":
        """ids: int `[B, S]`, or `[T]` with a packing. Causal, but neighbours with one id >= 0 all see each other.

        This is the mask of image spans and of a prefix-LM. Leave `causal` off: it would hide what the spans add.
        """
        ids = as_integers("ids", ids, (1, 2))
        place = torch.arange(ids.shape[-1], dtype=torch.int32, device=ids.device)
        follows = (ids >= 0) & (ids == F.pad(ids, (1, 0), value=-1)[..., :-1])
        starts = running_max(torch.where(follows, 0, place), -1)[..., None]
        return cls(starts, torch.full_like(starts, ids.shape[-1]))

    @classmethod
    def block_diffusion(cls, length: int, block: int) -> "RangeMask":
        """For a noisy copy of `length` tokens and then a clean one, in blocks of `block` (arXiv 2503.09573).

        A noisy token sees its own noisy block and the clean blocks before it. A clean one sees the clean blocks up to
        its own.
        """
        length, block = as_int("length", length), as_int("block", block, 1)
        if 2 * length > MAX_TOKENS:
            raise ValueError(f"length must be at most {MAX_TOKENS // 2}, got {length}")
        block = min(block, length + 1)
        first = torch.arange(length, device="cpu") // block * block
        end, zero = (first + block).clamp(max=length), torch.zeros_like(first)
        starts = torch.cat([torch.stack([first, zero], 1), torch.stack([end, length + first], 1)])
        ends = torch.cat([torch.stack([end, zero], 1), torch.stack([zero + length, zero + 2 * length], 1)])
        return cls(starts[None], ends[None])

    @property
    def starts(self) -> Tensor:
        """A copy, int32 `[B or 1, keys, 1 or 2]`."""
        return self._bounds[..., 0].clone()

    @property
    def ends(self) -> Tensor:
        """A copy, shaped like `starts`."""
        return self._bounds[..., 1].clone()

    def to(self, device: torch.device | str | int) -> "RangeMask":
        """The same mask on `device`. `attention` moves one by itself, once."""
        bounds = moved(self._bounds, torch.device(device))
        return RangeMask(bounds[..., 0], bounds[..., 1])

    def ranges_for(self, q: Tensor) -> Tensor:
        """For our own code, which only reads it: `Call.ranges`, checked against these queries and on their device."""
        if torch.compiler.is_compiling():
            return self._placed(q)
        key = q.device, q.shape[-3], (stream := eager_stream(q.device))
        if (ranges := self._checked.get(key)) is not None:
            return ranges
        if stream is None and self._bounds.device != q.device:
            raise RuntimeError(f"a CUDA graph cannot read a RangeMask on the host: capture mask.to('{q.device}')")
        ranges = self._placed(q)
        if stream is not None and is_eager():
            self._checked = {key: ranges}
        return ranges

    def _placed(self, q: Tensor) -> Tensor:
        _check(self._bounds, q.shape[-3])
        return self._bounds if self._bounds.device == q.device else moved(self._bounds, q.device)

    def __getstate__(self) -> dict[str, Any]:
        return {"_bounds": self._bounds, "_checked": {}}

    def __repr__(self) -> str:
        return f"RangeMask(shape={tuple(self._bounds.shape[:-1])}, device={self._bounds.device})"


def _check(bounds: Tensor, queries: int) -> None:
    starts, ends = bounds.unbind(-1)
    valid = (starts >= 0) & (starts <= ends) & (ends <= queries)
    within = "the queries" if torch.compiler.is_compiling() else f"{queries} queries"
    require(valid, f"a RangeMask's ranges must start at 0 or later, never fall, and end within {within}", bounds)
