"""Picks the blocks of keys that matter most to each block of queries."""

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask, as_block_size
from anyattn.core.describe import describe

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
    describe(q, k, k)
    rows, keys = as_block_size(block_size)
    if not hasattr(budget, "__float__"):
        raise TypeError(f"budget must be a number, got {budget!r}")
    if not 0 < budget <= 1:
        raise ValueError(f"budget must be a share of the blocks, above 0 and at most 1, got {budget}")
    queries = _block_means(q.detach(), rows).unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhgd,bkhd->bhgqk", queries, _block_means(k.detach(), keys)).flatten(1, 2)
    if share_heads:
        scores = scores.sum(1, keepdim=True)
    kept = _own_blocks(q.shape[1], k.shape[1], rows, keys, q.device) | _flags("pinned", pinned, scores)
    allowed = ~_flags("dropped", dropped, scores)
    candidates = (allowed & ~kept).expand_as(scores)
    quota = (candidates.sum(-1, keepdim=True) * max(1, int(float(budget) * _ONE)) + _ONE - 1) // _ONE
    order = scores.argsort(dim=-1, descending=True, stable=True)
    ranked = candidates.gather(-1, order)
    best = torch.zeros_like(ranked).scatter(-1, order, ranked & (ranked.cumsum(-1) <= quota))
    return BlockMask((kept | best) & allowed, (rows, keys))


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


def _flags(name: str, flags: Tensor | None, scores: Tensor) -> Tensor:
    if flags is None:
        return scores.new_zeros((), dtype=torch.bool)
    if not isinstance(flags, Tensor) or flags.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor, got {getattr(flags, 'dtype', type(flags).__name__)}")
    if flags.dim() > 4 or any(got not in (1, need) for got, need in zip(flags.shape[::-1], scores.shape[::-1])):
        raise ValueError(f"{name} must broadcast to the grid {tuple(scores.shape)}, got shape {tuple(flags.shape)}")
    return flags.to(scores.device)
