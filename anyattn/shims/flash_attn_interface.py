"""FlashAttention-3's `flash_attn_interface`, on every platform.

Shapes are those of the `flash_attn` shim, but a query that sees no key has an LSE of `-inf`. The hints `num_splits`,
`pack_gqa`, `sm_margin`, `scheduler_metadata` and the longest lengths are not read. Whatever else we lack is refused.
"""

from typing import Any

from torch import Tensor

from anyattn.core.integers import as_int
from anyattn.ops.attention import attention
from anyattn.shims.flash_attn import _kvcache
from anyattn.shims.flash_attn._conventions import check_stack, from_flash_lse, keywords_of, sequences_of

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q: `[B, Sq, H, D]`; k, v: `[B, Sk, Hk, D]` -> `[B, Sq, H, D]`, and on request lse `[B, H, Sq]`."""
    _refuse(attention_chunk, q_descale, k_descale, v_descale, qv=qv)
    options = softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    return _results(q, k, v, keywords_of((None, None), 0.0, *options))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv: `[B, S, 3, H, D]`, or `[B, S, H + 2 * Hk, D]` with `num_heads_q`."""
    if num_heads_q is None or qkv.dim() != 4:
        q, k, v = check_stack("qkv without num_heads_q", qkv, 5, 3).unbind(2)
    else:
        heads = as_int("num_heads_q", num_heads_q)
        q, k, v = qkv.tensor_split([heads, (heads + qkv.shape[2]) // 2], 2)
    options = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *options, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """q: `[T, H, D]`; k, v: `[Tk, Hk, D]` -> `[T, H, D]`, and lse `[H, T]`. `seqused_k` (`[B]`) cuts the keys short."""
    _refuse(attention_chunk, q_descale, k_descale, v_descale, qv=qv, seqused_q=seqused_q)
    k, v, packings = sequences_of(k, v, cu_seqlens_q, cu_seqlens_k, seqused_k)
    options = softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    return _results(q, k, v, keywords_of(packings, 0.0, *options))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`flash_attn.flash_attn_with_kvcache`, whose `block_table` is `page_table` here."""
    ragged = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k_new": cu_seqlens_k_new, "rotary_seqlens": rotary_seqlens}
    _refuse(attention_chunk, q_descale, k_descale, v_descale, qv=qv, **ragged)
    cache = k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    options = softmax_scale, causal, window_size, softcap, rotary_interleaved
    results = _kvcache.flash_attn_with_kvcache(q, *cache, *options, return_softmax_lse=return_softmax_lse)
    return (results[0], from_flash_lse(results[1]).mT) if return_softmax_lse else results


def _refuse(attention_chunk: int, *descales: Tensor | None, **others: Tensor | None) -> None:
    given = dict(zip(("q_descale", "k_descale", "v_descale"), descales), attention_chunk=attention_chunk or None)
    if names := [name for name, value in (given | others).items() if value is not None]:
        raise ValueError(f"anyattn's flash_attn_interface does not take {', '.join(names)}")


def _results(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> Any:
    results = attention(q, k, v, **keywords)
    return (results[0], results[1].mT.contiguous()) if keywords["return_lse"] else results
