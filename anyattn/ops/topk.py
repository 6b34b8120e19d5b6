"""Picks the blocks of keys that matter most to each block of queries."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.triton import kernels, runs_kernels
from anyattn.core.block_mask import BlockMask, as_block_size
from anyattn.core.describe import broadcastable, describe
from anyattn.core.errors import KernelError
from anyattn.core.memory import with_memory
from anyattn.dispatch import launchers

_ONE = 2**30  # budgets are rounded down to this many parts, so that 0.1 of 30 blocks is 3 and not 4


def topk_block_mask(
    q: Tensor,
    k: Tensor,
    budget: float = 0.3,
    *,
    block_size: int | tuple[int, int] = (128, 64),
    share_heads: bool = False,
    pinned: Tensor | None = None,
    dropped: Tensor | None = None,
) -> BlockMask:
    """A `block_mask` for `attention`, from the dot products of each block's mean query and mean key. It is lossy.

    q: `[B, Sq, H, D]`, k: `[B, Sk, Hk, D]` -> a grid `[B, H, query blocks, key blocks]`. It reads no device value.

    Each block of queries keeps its pinned blocks, those that hold its own tokens (the last query is the last key), and
    the best `ceil(budget * n)` of the other `n`. Of equal scores the earlier block wins.

    Args:
        budget: a share above 0 and at most 1.
        block_size: `(rows, keys)` a block, or one number for both.
        share_heads: one choice for all heads, from their summed scores; the grid then has one head.
        pinned, dropped: bool, broadcast to the grid: blocks always kept, such as a text prompt's, and blocks never
            kept. `dropped` wins.
    """
    pinned, dropped, sizes, share_heads, parts = _checked(q, k, budget, block_size, share_heads, pinned, dropped)
    q, k = with_memory("q", q).detach(), with_memory("k", k).detach()
    if _suits_kernels(q, k):
        with suppress(KernelError):
            launcher = kernels("topk", "portable").grid
            (grid,) = launchers.run(launcher, q, k, pinned, dropped, *sizes, share_heads, parts, _ONE)
            return BlockMask(grid, sizes)
    return BlockMask(_grid_by_torch(q, k, pinned, dropped, sizes, share_heads, parts), sizes)


def _suits_kernels(q: Tensor, k: Tensor) -> bool:
    return runs_kernels(q) and q.dtype != torch.float64 and q.numel() > 0 and k.numel() > 0


def _checked(
    q: Tensor, k: Tensor, budget: Any, block_size: Any, share_heads: bool, pinned: Any, dropped: Any
) -> tuple[Tensor | None, Tensor | None, tuple[int, int], bool, int]:
    """The flags with rank 4, the block size, `share_heads`, and the budget in parts of `_ONE`."""
    describe(q, k, k)
    rows, keys = as_block_size(block_size)
    if not hasattr(budget, "__float__"):
        raise TypeError(f"budget must be a number, got {budget!r}")
    if not 0 < budget <= 1:
        raise ValueError(f"budget must be a share of the blocks, above 0 and at most 1, got {budget}")
    shape = q.shape[0], 1 if share_heads else q.shape[2], -(-q.shape[1] // rows), -(-k.shape[1] // keys)
    pinned, dropped = _flags("pinned", pinned, shape, q.device), _flags("dropped", dropped, shape, q.device)
    return pinned, dropped, (rows, keys), bool(share_heads), max(1, int(float(budget) * _ONE))


def _grid_by_torch(
    q: Tensor,
    k: Tensor,
    pinned: Tensor | None,
    dropped: Tensor | None,
    block_size: tuple[int, int],
    share_heads: bool,
    parts: int,
) -> Tensor:
    rows, keys = block_size
    queries = _block_means(q, rows).unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    with nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, _block_means(k, keys)).flatten(1, 2)
    if share_heads:
        scores = scores.sum(1, keepdim=True)
    kept = _own_blocks(q.shape[1], k.shape[1], rows, keys, q.device)
    kept = kept if pinned is None else kept | pinned
    allowed = kept.new_ones(()) if dropped is None else ~dropped
    candidates = (allowed & ~kept).expand_as(scores)
    quota = (candidates.sum(-1, keepdim=True) * parts + _ONE - 1) // _ONE
    order = scores.argsort(dim=-1, descending=True, stable=True)
    ranked = candidates.gather(-1, order)
    best = torch.zeros_like(ranked).scatter(-1, order, ranked & (ranked.cumsum(-1) <= quota))
    return (kept | best) & allowed


def _block_means(x: Tensor, size: int) -> Tensor:
    """`[B, S, H, D]` -> `[B, blocks, H, D]`, in float32 at least. The last block may be short."""
    dtype, whole = torch.promote_types(x.dtype, torch.float32), x.shape[1] // size
    means = x[:, : whole * size].unflatten(1, (whole, size)).mean(2, dtype=dtype)
    if whole * size == x.shape[1]:
        return means
    return torch.cat([means, x[:, whole * size :].mean(1, keepdim=True, dtype=dtype)], 1)


def _own_blocks(q_length: int, k_length: int, rows: int, keys: int, device: torch.device) -> Tensor:
    q_starts = torch.arange(0, q_length, rows, device=device)[:, None] + (k_length - q_length)
    k_starts = torch.arange(0, k_length, keys, device=device)
    return (k_starts < q_starts + rows) & (q_starts < k_starts + keys)


def _flags(name: str, flags: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    if flags is None:
        return None
    if not isinstance(flags, Tensor) or flags.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor, got {getattr(flags, 'dtype', type(flags).__name__)}")
    return broadcastable(name, flags, shape, "the grid").to(device)
