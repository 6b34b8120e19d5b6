"""Decoding against a cache that is appended to in place."""

from typing import Any

import torch
from torch import Tensor

from anyattn.backends.padding import check_rank
from anyattn.core.integers import as_int, as_integers, require
from anyattn.core.packing import Packing
from anyattn.ops.attention import attend
from anyattn.shims.flash_attn._conventions import call_of, to_flash_lse
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """q: `[B, Sq, H, D]` -> `[B, Sq, H, D]`, and with `return_softmax_lse` also `[B, H, Sq]`. There is no backward.

    The caches are `[rows, capacity, Hk, D]`, or `[pages, page size, Hk, D]` with `block_table` (`[B, pages per row]`).
    New k and v, `[B, Sn, Hk, D]`, are written from position `cache_seqlens[b]` of row `cache_batch_idx[b]`. Row `b`
    then sees the positions from `cache_leftpad[b]` up to `cache_seqlens[b] + Sn`.

    The rotary tables, `[positions, R / 2]`, turn new key `t` to position `cache_seqlens + t`; likewise query `t` if the
    call is causal or windowed, and otherwise every query to `cache_seqlens`. `num_splits` is a hint, and is not read.
    """
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_rank(name, x, 4, "[B, S, H, D]")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new k and v must come together, and with cache_seqlens to say where they go")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must come together, and with new k and v")
    batch, table = q.shape[0], _table(block_table, cache_batch_idx, q)
    if table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new is not None and k is not None:
            _check_new(name, new, (batch, *k.shape[1:2], *cache.shape[2:]), cache)

    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    filled = _per_row("cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, q)
    starts = None if cache_leftpad is None else _per_row("cache_leftpad", cache_leftpad, q)
    lengths = filled if starts is None else filled - starts
    if k is not None:
        require(filled >= 0, "cache_seqlens must not be negative", filled)
        lengths = lengths + k.shape[1]
    packing = Packing.from_cache(lengths, starts=starts, block_table=table)
    options = 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes
    call = call_of(q, k_cache, v_cache, (None, packing), *options, return_lse=return_softmax_lse)

    if k is not None and v is not None:
        packing.check_fits(k_cache.shape[:2])  # before anything is written
        if rotary_cos is not None and rotary_sin is not None:
            # As heads of one token, all the queries get the same position.
            turned = call.q if call.left is not None or call.right is not None else call.q.flatten(1, 2)[:, None]
            turned, k = (
                apply_rotary(x, rotary_cos, rotary_sin, filled, interleaved=rotary_interleaved) for x in (turned, k)
            )
            q = turned.reshape(q.shape)
        places = _places(filled, k.shape[1], table, k_cache.shape[1])
        k_cache[places], v_cache[places] = k, v
        call = call_of(q, k_cache, v_cache, (None, packing), *options, return_lse=return_softmax_lse)
    out, lse = attend(call)
    return (out, to_flash_lse(lse)) if return_softmax_lse else out


def _table(block_table: Tensor | None, cache_batch_idx: Tensor | None, q: Tensor) -> Tensor | None:
    """A choice of cache rows is a block table with one page a row."""
    if block_table is None:
        return None if cache_batch_idx is None else _per_row("cache_batch_idx", cache_batch_idx, q)[:, None]
    if cache_batch_idx is not None:
        raise ValueError("cache_batch_idx cannot be combined with block_table; select the table's rows instead")
    return as_integers("block_table", block_table, (2,)).to(q.device)


def _per_row(name: str, values: Any, q: Tensor) -> Tensor:
    if not isinstance(values, Tensor) and not hasattr(values, "__len__"):
        return q.new_full(q.shape[:1], as_int(name, values), dtype=torch.int64)
    values = as_integers(name, values, (0, 1))
    if values.dim() and values.shape[0] != q.shape[0]:
        raise ValueError(f"{name} must have q's batch size {q.shape[0]}, got shape {tuple(values.shape)}")
    return values.to(q.device).expand(q.shape[0])


def _check_new(name: str, new: Tensor, shape: tuple[int, ...], cache: Tensor) -> None:
    if new.shape != shape or new.dtype != cache.dtype or new.device != cache.device:
        raise ValueError(
            f"{name} must be [B, Sn, Hk, D] = {shape}, {cache.dtype}, on {cache.device}, "
            f"got {tuple(new.shape)}, {new.dtype}, on {new.device}"
        )


def _places(filled: Tensor, count: int, table: Tensor | None, page_size: int) -> tuple[Tensor, Tensor]:
    """Indices into a cache's first two axes for `count` new tokens a row."""
    positions = filled[:, None] + torch.arange(count, device=filled.device)
    if table is None:
        return torch.arange(filled.shape[0], device=filled.device)[:, None], positions
    return table.gather(1, positions // page_size), positions % page_size
