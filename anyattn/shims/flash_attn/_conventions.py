"""Translates between flash_attn's conventions and anyattn's."""

import math
from typing import Any

from torch import Tensor

from anyattn.compat.modes import is_eager
from anyattn.core.call import Call
from anyattn.core.describe import Window, describe
from anyattn.core.edits import RequireSame, require_same
from anyattn.core.integers import MAX_TOKENS, as_int, as_integers
from anyattn.core.memo import TensorMemo
from anyattn.core.packing import Packing
from anyattn.dispatch.placement import comparer

_packings: TensorMemo[tuple[Packing, RequireSame | None]] = TensorMemo()


def packing_of(cu_seqlens: Tensor) -> Packing:
    """The same Packing for as long as layers pass the same tensor, so that they share its tile list."""
    if not isinstance(cu_seqlens, Tensor):
        return Packing.from_cu_seqlens(cu_seqlens)
    if (known := _packings.get(cu_seqlens)) is None:
        packing = Packing.from_cu_seqlens(cu_seqlens)
        if is_eager():
            _packings.put(cu_seqlens, (packing, None if cu_seqlens.is_cpu else comparer(cu_seqlens)))
        return packing
    packing, compare = known
    if compare is not None:  # a collective or a custom kernel can rewrite them without torch noticing
        (compare if is_eager() else require_same)(packing.parts[0], cu_seqlens)
    return packing


def packings_of(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor | None = None
) -> tuple[Packing, Packing]:
    packing = packing_of(cu_seqlens_q)
    keys = packing if cu_seqlens_k is cu_seqlens_q else packing_of(cu_seqlens_k)
    return packing, keys if block_table is None else Packing.from_cache(keys.lengths, block_table=block_table)


def sequences_of(
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> tuple[Tensor, Tensor, tuple[Packing | None, Packing | None]]:
    """k, v and the packings of a call in which only the first `seqused_k` of each sequence's keys may count."""
    queries = None if cu_seqlens_q is None or seqused_k is None else packing_of(cu_seqlens_q)
    if seqused_k is not None and (block_table is not None or k.dim() == 4):
        return k, v, (queries, Packing.from_cache(seqused_k, block_table=block_table))
    if cu_seqlens_q is None:
        return k, v, (None, None)
    if cu_seqlens_k is None:
        raise ValueError("packed queries need the keys' offsets, or a block_table with seqused_k")
    if seqused_k is None:
        return k, v, packings_of(cu_seqlens_q, cu_seqlens_k, block_table)
    starts = as_integers("the keys' offsets", cu_seqlens_k)[:-1]
    one_page = starts.new_zeros(starts.shape[0], 1)  # which every sequence reads from its own offset
    return k[None], v[None], (queries, Packing.from_cache(seqused_k, starts=starts, block_table=one_page))


def window_of(window_size: Any) -> Window | None:
    if window_size is None:
        return None
    if not hasattr(window_size, "__len__") or len(window_size) != 2:
        raise TypeError(f"window_size must be (left, right), with -1 for unbounded, got {window_size!r}")
    left, right = window_size
    left, right = _side(left), _side(right)
    return None if left is None and right is None else (left, right)


def _side(side: Any) -> int | None:
    if side is None or (type(side) is int and side == -1):
        return None
    keys = as_int("each side of window_size", side, -MAX_TOKENS)
    return None if keys < 0 else keys


def call_of(q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Call:
    """The options are those of `keywords_of`."""
    return describe(q, k, v, **keywords_of(*options, **named))


def keywords_of(
    packings: tuple[Packing | None, Packing | None],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> dict[str, Any]:
    return {
        "packing": packings[0],
        "kv_packing": packings[1],
        "causal": causal,
        "window": window_of(window_size),
        "scale": softmax_scale,
        "alibi_slopes": alibi_slopes,
        "softcap": softcap or None,
        "dropout": dropout_p,
        "deterministic": deterministic,
        "return_lse": return_lse,
    }


def to_flash_lse(lse: Tensor) -> Tensor:
    """`[..., S, H]` -> `[..., H, S]`, with `+inf` for a query that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous()


def from_flash_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == math.inf, -math.inf).mT


def check_stack(name: str, x: Tensor, rank: int, count: int) -> Tensor:
    """x must be `count` tensors stacked before the head axis."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != rank or x.shape[-3] != count:
        raise ValueError(f"{name} must be [{'B, S' if rank == 5 else 'T'}, {count}, H, D], got shape {tuple(x.shape)}")
    return x
