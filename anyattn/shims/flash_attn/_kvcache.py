"""Decoding against a cache that is appended to in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.triton import asserts_by_kernels, kernels
from anyattn.compat.modes import is_any_autocast_enabled, is_deterministic
from anyattn.core.call import Call
from anyattn.core.describe import Window, autocast, autocast_dtype
from anyattn.core.errors import KernelError
from anyattn.core.integers import as_int, as_integers, require
from anyattn.core.packing import Packing, Snapshot
from anyattn.core.signature import UnsignedError, signature
from anyattn.dispatch import attention, cache, launchers
from anyattn.dispatch.padding import check_rank
from anyattn.ops.attention import attend
from anyattn.platforms.selection import platform_for
from anyattn.shims.flash_attn._conventions import call_of, to_flash_lse, window_of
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
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_rank(name, x, 4, "[B, S, H, D]")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("new k and v must come together, and with cache_seqlens to say where they go")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin must come together, and with new k and v")
    batch, table = q.shape[0], _table(block_table, cache_batch_idx, q)
    if table is None and not k_cache.shape[0] == v_cache.shape[0] == batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    filled = _per_row("cache_seqlens", _capacity(k_cache, table) if cache_seqlens is None else cache_seqlens, q)
    starts = None if cache_leftpad is None else _per_row("cache_leftpad", cache_leftpad, q)
    step = _Step(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, filled, starts, table)
    window = window_of(window_size)
    options = _Options(
        softmax_scale, causal, window, softcap, alibi_slopes, bool(rotary_interleaved), return_softmax_lse
    )
    with torch.no_grad():
        out, lse = (_suits_kernels(step) and _by_kernels(step, options)) or _by_torch(step, options)
    return (out, to_flash_lse(lse)) if return_softmax_lse else out


class _Step(NamedTuple):
    """Nothing that was derived from its lengths is kept, since their edits need not leave a trace."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    cos: Any
    sin: Any
    filled: Tensor
    starts: Tensor | None
    table: Tensor | None


class _Options(NamedTuple):
    scale: float | None
    causal: bool
    window: Window | None
    softcap: float
    alibi_slopes: Tensor | None
    interleaved: bool
    return_lse: bool

    def call(self, q: Tensor, step: _Step, packing: Packing) -> Call:
        return call_of(
            q, step.k_cache, step.v_cache, (None, packing), 0.0, *tuple(self)[:5], return_lse=self.return_lse
        )

    def to_turn(self, q: Tensor) -> Tensor:
        """As heads of one token, all the queries get the same position."""
        return q if self.causal or self.window is not None else q.flatten(1, 2)[:, None]


def _check(step: _Step, options: _Options, packing: Packing) -> tuple[Call, int]:
    """All that the host can check before anything is written. The int is the last position that a row may reach."""
    q, k_cache, v_cache, k, v, cos, sin, *_ = step  # torch 2.7 cannot trace a slice of a named tuple
    for name, new, held in (("k", k, k_cache), ("v", v, v_cache)) if k is not None else ():
        _check_new(name, new, (q.shape[0], *k.shape[1:2], *held.shape[2:]), held)
    call, last_position = options.call(q, step, packing), _capacity(k_cache, step.table)
    for x in (options.to_turn(q), k) if cos is not None else ():
        rotation_of(x, cos, sin, 0, options.interleaved)
        last_position = min(last_position, cos.shape[0] - x.shape[1])
    return call, last_position


def _by_torch(step: _Step, options: _Options) -> tuple[Tensor, Tensor]:
    q, k_cache, v_cache, k, v, cos, sin, filled, starts, table = step
    lengths = filled if starts is None else filled - starts
    if k is not None:
        require(filled >= 0, "cache_seqlens must not be negative", filled)
        check_rank("k", k, 2, "[B, Sn, Hk, D]")
        lengths = lengths + k.shape[1]
    packing = Packing.from_cache(lengths, starts=starts, block_table=table)
    call, _ = _check(step, options, packing)
    if k is not None:
        packing.check_fits(k_cache.shape[:2])
        if cos is not None:
            turned, k = (
                apply_rotary(x, cos, sin, filled, interleaved=options.interleaved) for x in (options.to_turn(q), k)
            )
            q = turned.reshape(q.shape)
        places = _places(filled, k.shape[1], table, k_cache.shape[1])
        k_cache[places], v_cache[places] = k, v
    is_as_checked = q is step.q and call.k is k_cache and call.v is v_cache  # a cast would lack the new tokens
    return attend(call if is_as_checked else options.call(q, step, packing))


def _suits_kernels(step: _Step) -> bool:
    if not asserts_by_kernels(step.q) or step.q.dtype == torch.float64:
        return False
    return all([x is None or (type(x) is Tensor and x.numel() > 0) for x in step[:5]])


def _by_kernels(step: _Step, options: _Options) -> tuple[Tensor, Tensor] | None:
    """Two plans: that of the writes, and that of the attention. None if our kernels do not serve after all."""
    q, slopes = step.q, options.alibi_slopes
    try:
        layouts = signature((*step, slopes, options.scale, options.causal, options.softcap))
        modes = is_any_autocast_enabled() and autocast_dtype(q.device), is_deterministic()
        key = layouts, options.window, options[-2:], modes
        writes, last, routed = cache.entries.get(key) or (None, 0, None)
        given = step if step.cos is None else (options.to_turn(q), *step[1:])
        if writes is None:  # the offsets do not exist yet, and only their number is checked
            _, last = _check(step, options, Snapshot(step.filled.new_empty(len(q) + 1), None, step.filled, step.table))
            writes = launchers.planned(kernels("append").prepare_step, (*given, last, options.interleaved))
    except (UnsignedError, KernelError):
        return None
    offsets, firsts, pages, turned = writes((*given, last, options.interleaved))
    if step.k is not None:
        torch.autograd.graph.increment_version(step[1:3])
    packing, tensors = (
        Snapshot(offsets, None, firsts, pages),
        [q if turned is None else turned.view(q.shape), *step[1:3]],
    )
    if routed is None:
        routed = attention.plan(platform_for(q.device), options.call(tensors[0], step, packing), None)
        cache.keep(key, (writes, last, routed))
    tensors = [*map(autocast, tensors)] if modes[0] else tensors
    return routed.run((None, packing), tensors if slopes is None else [*tensors, slopes])


def _capacity(k_cache: Tensor, table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if table is None else table.shape[1])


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
