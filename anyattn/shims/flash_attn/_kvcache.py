"""Decoding against a cache that is appended to in place."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.triton import asserts_by_kernels, kernels
from anyattn.core.errors import KernelError
from anyattn.core.integers import as_int, as_integers, require
from anyattn.core.packing import Packing, Snapshot
from anyattn.dispatch import attention, launchers
from anyattn.dispatch.padding import check_rank
from anyattn.ops.attention import attend
from anyattn.platforms.selection import platform_for
from anyattn.shims.flash_attn._conventions import call_of, to_flash_lse
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary, rotation_of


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
    check_rank("q", q, 4, "[B, S, H, D]")
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = _per_row("cache_seqlens", cache_seqlens, q)  # so that one plan serves every step
    tensors = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *tensors, block_table, options, rotary_interleaved, return_softmax_lse
    if _suits_kernels(q, k_cache, v_cache, k, v):
        with suppress(KernelError):
            return _step(*arguments, True)
    return _step(*arguments, False)


def _suits_kernels(q: Tensor, *others: Any) -> bool:
    if not asserts_by_kernels(q) or q.dtype == torch.float64 or q.numel() == 0:
        return False
    return all([x is None or (type(x) is Tensor and x.numel() > 0) for x in others])


@torch.no_grad()
def _step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    options: tuple[Any, ...],
    interleaved: bool,
    return_lse: bool,
    by_kernels: bool,
) -> Any:
    """It keeps nothing that was derived from the lengths, since their edits need not leave a trace."""
    for name, x in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_rank(name, x, 4, "[B, S, H, D]")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new k and v must come together, and with cache_seqlens to say where they go")
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must come together, and with new k and v")
    batch, table = q.shape[0], _table(block_table, cache_batch_idx, q)
    if table is None and not k_cache.shape[0] == v_cache.shape[0] == batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new is not None and k is not None:
            _check_new(name, new, (batch, *k.shape[1:2], *cache.shape[2:]), cache)

    capacity, count = k_cache.shape[1] * (1 if table is None else table.shape[1]), 0 if k is None else k.shape[1]
    filled = _per_row("cache_seqlens", capacity if cache_seqlens is None else cache_seqlens, q)
    starts = None if cache_leftpad is None else _per_row("cache_leftpad", cache_leftpad, q)
    if by_kernels:  # until every argument has passed the host's checks, its tensors only give its sizes
        packing: Packing = Snapshot(filled.new_empty(batch + 1), None, filled, table)
    else:
        if k is not None:
            require(filled >= 0, "cache_seqlens must not be negative", filled)
        lengths = filled if starts is None else filled - starts
        packing = Packing.from_cache(lengths + count if count else lengths, starts=starts, block_table=table)
    call = call_of(q, k_cache, v_cache, (None, packing), 0.0, *options, return_lse=return_lse)

    turned, last_position = [], capacity
    if k is not None and cos is not None and sin is not None:
        # As heads of one token, all the queries get the same position.
        turned = [call.q if call.left is not None or call.right is not None else call.q.flatten(1, 2)[:, None], k]
        for x in turned:
            rotation_of(x, cos, sin, 0, interleaved)
            last_position = min(last_position, cos.shape[0] - x.shape[1])
    rotates = bool(turned)
    if by_kernels:
        given = turned[0] if rotates else q, k_cache, v_cache, k, v, cos, sin, filled, starts, table
        offsets, firsts, pages, q_turned = launchers.run(
            kernels("append").prepare_step, *given, last_position, bool(interleaved)
        )
        packing = Snapshot(offsets, None, firsts, pages)
        if k is not None:
            torch.autograd.graph.increment_version((k_cache, v_cache))
    elif k is not None and v is not None:
        packing.check_fits(k_cache.shape[:2])  # before anything is written
        if cos is not None and sin is not None:
            q_turned, k = (apply_rotary(x, cos, sin, filled, interleaved=interleaved) for x in turned)
        places = _places(filled, count, table, k_cache.shape[1])
        k_cache[places], v_cache[places] = k, v
    if rotates or call.k.dtype != k_cache.dtype or call.v.dtype != v_cache.dtype:  # autocast copied them unwritten
        q = q_turned.reshape(q.shape) if rotates else q
        call = call_of(q, k_cache, v_cache, (None, packing), 0.0, *options, return_lse=return_lse)
    if by_kernels:
        out, lse, _ = attention.forward(platform_for(q.device), call._replace(kv_packing=packing))
    else:
        out, lse = attend(call)
    return (out, to_flash_lse(lse)) if return_lse else out


def _table(block_table: Tensor | None, cache_batch_idx: Tensor | None, q: Tensor) -> Tensor | None:
    """A choice of cache rows is a block table with one page a row."""
    if block_table is None:
        return None if cache_batch_idx is None else _per_row("cache_batch_idx", cache_batch_idx, q)[:, None]
    if cache_batch_idx is not None:
        raise ValueError("cache_batch_idx cannot be combined with block_table; select the table's rows instead")
    table = as_integers("block_table", block_table, (2,))
    if table.shape[0] != q.shape[0]:
        raise ValueError(f"block_table must have q's batch size {q.shape[0]}, got shape {tuple(table.shape)}")
    return table.to(q.device)


def _per_row(name: str, values: Any, q: Tensor) -> Tensor:
    if not isinstance(values, Tensor) and not hasattr(values, "__len__"):
        return q.new_full(q.shape[:1], as_int(name, values), dtype=torch.int64)
    values = as_integers(name, values, (0, 1))
    if values.dim() and values.shape[0] != q.shape[0]:
        raise ValueError(f"{name} must have q's batch size {q.shape[0]}, got shape {tuple(values.shape)}")
    values = values if values.device == q.device else values.to(q.device)
    return (values if values.dim() else values.expand(q.shape[0])).contiguous()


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
