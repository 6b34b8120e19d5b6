"""`flash_attn.layers.rotary`."""

from torch import Tensor

from anyattn.core.integers import as_int
from anyattn.ops.rotary import rotate, turn
from anyattn.shims.flash_attn._conventions import check_stack
from anyattn.shims.flash_attn.ops.triton.rotary import apply_rotary, rotation_of

_TOKENS = slice(None), slice(None)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x: `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`; cos and sin: `[positions, R / 2]`. Only x gets a gradient.

    The first `R` features turn in pairs `(m, m + R / 2)`, or `(2m, 2m + 1)` when interleaved. A token's position is its
    index in its sequence plus `seqlen_offsets`, an integer or `[B]`. `max_seqlen` is not read.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place. qkv: `[B, S, 3, H, D]`, or `[B, S, H + 2 * Hk, D]` with `num_heads_q`."""
    if num_heads_q is None or qkv.dim() != 4:
        check_stack("qkv without num_heads_q", qkv, 5, 3)
        parts: tuple[int | slice, ...] = 0, 1, 2
    else:
        heads = as_int("num_heads_q", num_heads_q)
        kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
        if odd or kv_heads < 0:
            raise ValueError(f"qkv must have num_heads_q + 2 * Hk heads, got {qkv.shape[2]} with num_heads_q={heads}")
        parts = slice(heads), slice(heads, heads + kv_heads), slice(heads + kv_heads, None)
    q, k, v = ((*_TOKENS, part) for part in parts)
    of_q = of_k = rotation_of(qkv[q], cos, sin, seqlen_offsets, interleaved)
    if cos_k is not None or sin_k is not None:
        tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        of_k = rotation_of(qkv[k], *tables, seqlen_offsets, interleaved)
    return rotate(qkv, ((q, of_q), (k, of_k), (v, None)), True)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in place. kv: `[B, S, 2, H, D]`."""
    k, v = (*_TOKENS, 0), (*_TOKENS, 1)
    rotation = rotation_of(check_stack("kv", kv, 5, 2)[k], cos, sin, seqlen_offsets, interleaved)
    return rotate(kv, ((k, rotation), (v, None)), True)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain torch. x: `[B, S, H, D]`; cos and sin: `[S, R / 2]` or `[B, S, R / 2]`."""
    return turn(x, cos[..., None, :], sin[..., None, :], interleaved)
