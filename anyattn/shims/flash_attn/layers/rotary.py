"""`flash_attn.layers.rotary`."""

from typing import Any

import torch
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


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for the first `dim` features, and turns queries and keys in place. `scale_base` adds XPos.

    Subclasses elsewhere read `_cos_cached` and `_sin_cached` after `_update_cos_sin_cache`, so those names are fixed.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decay(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """qkv as in `apply_rotary_emb_qkv_`; or q `[B, S, H, D]` and kv `[B, S, 2, Hk, D]`, which returns both.

        With offsets `[B]`, the tables are made for `max_seqlen` positions; without it the last call's are used.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + as_int("seqlen_offset", seqlen_offset)
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("the first call with a tensor for seqlen_offset needs max_seqlen")
        of_q, options = (self._cos_cached, self._sin_cached), (self.interleaved, seqlen_offset)
        of_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, *options, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *(of_q if self.scale is None else of_k), *options)

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return 1 / self.base ** self._fractions(device)

    def _decay(self, device: Any) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cos = self._cos_cached
        fits = cos is not None and seqlen <= self._seq_len_cached and (cos.device, cos.dtype) == (device, dtype)
        if fits and not (self.training and cos.is_inference()):
            return
        self._seq_len_cached = seqlen
        # A model cast to 16 bits has rounded its buffers, and far positions would be turned wrongly.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is not None:
            decay = self._decay(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
