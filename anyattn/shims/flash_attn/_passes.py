"""flash_attn's separate forward and backward, from which diffusers and others build ring attention.

`rng_state` holds the dropout's noise. Each backward fills dq, dk and dv, and returns `(dout * out).sum(-1)` in the
LSE's layout.
"""

import torch
from torch import Tensor

from anyattn.core.call import Call, changed
from anyattn.dispatch import operator_schema
from anyattn.shims.flash_attn._conventions import call_of, from_flash_lse, packings_of, to_flash_lse
from anyattn.shims.flash_attn._probabilities import replayable, signed_weights

_Results = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> _Results:
    """Shapes as `flash_attn_func`. Returns out, lse, S_dmask and rng_state."""
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return forward(call_of(q, k, v, (None, None), *options), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> _Results:
    """Shapes as `flash_attn_varlen_func`. Returns out, lse, S_dmask and rng_state."""
    if leftpad_k is not None or seqused_k is not None:
        raise ValueError("leftpad_k and seqused_k are not supported; flash_attn_with_kvcache reads partly filled rows")
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    return forward(call_of(q, k, v, packings_of(cu_seqlens_q, cu_seqlens_k, block_table), *options), return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """`out` and `softmax_lse` may cover more keys than k and v."""
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    call = call_of(q, k, v, (None, None), *options, deterministic)
    return backward(call, dout, out, softmax_lse, (dq, dk, dv), rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`out` and `softmax_lse` may cover more keys than k and v."""
    options = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    call = call_of(q, k, v, packings_of(cu_seqlens_q, cu_seqlens_k), *options, deterministic)
    return backward(call, dout, out, softmax_lse, (dq, dk, dv), rng_state)


def forward(call: Call, return_softmax: bool) -> _Results:
    call = replayable(changed(call, return_lse=True))
    out, lse = operator_schema.attend(call, None)
    weights = signed_weights(call) if return_softmax else out.new_empty(0)
    return out, to_flash_lse(lse), weights, out.new_empty(0, dtype=torch.int32) if call.noise is None else call.noise


@torch.no_grad()
def backward(
    call: Call, dout: Tensor, out: Tensor, lse: Tensor, targets: tuple[Tensor | None, ...], noise: Tensor | None
) -> Tensor:
    q = call.q
    shape = (*q.shape[:-1], call.v.shape[-1])
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    for name, x, need in (("dout", dout, shape), ("out", out, shape), ("softmax_lse", lse, lse_shape)):
        if x.shape != need or x.device != q.device:
            raise ValueError(f"{name} must be {need} on {q.device}, got {tuple(x.shape)} on {x.device}")
    size = q.shape[:-2].numel() + call.k.shape[:-2].numel() + q.shape[-2]
    if call.dropout > 0 and (noise is None or noise.shape != (size,) or noise.dtype != torch.int32):
        raise ValueError("with dropout, rng_state must be the one that the forward returned for these q and k")
    call = changed(call, noise=noise if call.dropout > 0 else None, training=True)
    gradients = torch.ops.anyattn.attention_backward(
        dout.to(q.dtype),
        None,
        out.to(q.dtype),
        from_flash_lse(lse).to(call.lse_dtype),
        *operator_schema.flatten(call, None),
    )
    for target, gradient in zip(targets, gradients):
        if target is not None:
            target.copy_(gradient)
    return (dout * out).sum(-1, dtype=call.lse_dtype).mT
