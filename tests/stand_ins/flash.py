"""The forward and backward entry points of flash-attn 2, 3 and 4, on CPU tensors.

What the real kernels leave unwritten is NaN here.
"""

import contextlib
import math
from types import SimpleNamespace

import torch

from tests.stand_ins import maths
from tests.stand_ins.ascend import by_schema

calls = []


def _sequences(version, q, k, v, a):
    """`a` holds the options under flash-attn 2's names."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16) and q.numel() and k.numel()
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] <= 256 and q.shape[-1] % 8 == 0 and a.softmax_scale > 0
    assert a.dropout_p < 1 and not (a.dropout_p and a.softcap)
    _check_aligned(q, k, v)
    ends, longest = (None, None), k.shape[1]
    if a.cu_seqlens_q is not None:
        assert a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == torch.int32
        assert a.max_seqlen_q >= a.cu_seqlens_q.diff().max() and a.max_seqlen_k >= a.cu_seqlens_k.diff().max()
        assert a.max_seqlen_q > 1 or len(q) == len(a.cu_seqlens_q) - 1
        ends, longest = (a.cu_seqlens_q[1:].tolist(), a.cu_seqlens_k[1:].tolist()), a.max_seqlen_k
    left, right = a.window_size_left, 0 if a.causal else a.window_size_right
    assert (version == 4 and -1 not in (left, right)) or (version < 4 and None not in (left, right))
    left, right = (None if side == -1 else side for side in (left, right))
    if version == 2:  # an open or long right side is measured in keys, which is too short for more queries
        right = None if right is None or right >= longest else right
        right = longest if right is None and left is not None and left < longest else right
    for number, (rows, keys) in enumerate(maths.sequences(q, k, *ends)):
        lengths = len(q[rows]), len(k[keys])
        kept = maths.kept(a.seed, number, (q.shape[-2], *lengths), 1 - a.dropout_p)
        yield rows, keys, (a.softmax_scale, maths.band(*lengths, left, right), kept, a.softcap)


def _overread(version, own, *tensors):
    """From flash-attn 3 on, a packed sequence's last tile takes in the next tokens, with a weight of 0."""
    return (
        sum((0 * x[own.stop : own.stop + 128]).sum() for x in tensors) if version > 2 and tensors[0].dim() == 3 else 0
    )


def _check_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in x.stride()[:-1])


def _options(**given):
    dense = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
    return SimpleNamespace(**dense | {"dropout_p": 0.0, "seed": 0} | given)


def _forward(version, q, k, v, a):
    calls.append(a)
    out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:-1], torch.nan).mT.contiguous()
    for rows, keys, options in _sequences(version, q, k, v, a):
        part, peak, total = maths.forward(q[rows], k[keys], v[keys], *options)
        blind = ~options[1].any(-1)
        out[rows] = part.masked_fill(blind[:, None, None], 0) + _overread(version, keys, v)
        lse.mT[rows] = (peak + total.log()).masked_fill(blind, math.inf if version == 2 else -math.inf).T
    return out, lse


def _backward(version, q, k, v, out, dout, lse, dq, dk, dv, a):
    _check_aligned(out, dout, dq, dk, dv)
    assert lse.is_contiguous() and lse.dtype == torch.float32 and lse.mT.shape == q.shape[:-1]
    assert out.dtype == dout.dtype == q.dtype and (dq.shape, dk.shape, dv.shape) == (q.shape, k.shape, v.shape)
    lse = lse if version == 2 else lse.nan_to_num(math.nan, math.inf, 0)
    for rows, keys, options in _sequences(version, q, k, v, a):
        if len(q[rows]) and len(k[keys]):
            given = out[rows], dout[rows], lse.mT[rows].T
            dq[rows], dk[keys], dv[keys] = maths.backward(q[rows], k[keys], v[keys], *given, *options)
            dq[rows] += _overread(version, keys, k, v)
            dk[keys] += _overread(version, rows, q, dout)


def flash2(ignores_softcap=False):
    """What `flash_attn.flash_attn_interface` holds. ROCm's default build accepts softcap and ignores it."""

    def options(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, **rest):
        assert alibi_slopes is None
        window = {"window_size_left": window_size_left, "window_size_right": window_size_right}
        softcap = 0.0 if ignores_softcap else softcap
        return _options(
            dropout_p=dropout_p, softmax_scale=softmax_scale, causal=causal, softcap=softcap, **window, **rest
        )

    def forward(offsets):
        def run(q, k, v, *, return_softmax, **given):
            assert given.keys() == _FLASH2_KEYWORDS | offsets and not return_softmax
            seed = maths.draw_seed() if given["dropout_p"] else 0
            return *_forward(2, q, k, v, options(**given, seed=seed)), q.new_empty(0), torch.tensor([seed, 0])

        return run

    def backward(offsets):
        def run(dout, q, k, v, out, softmax_lse, dq, dk, dv, *, deterministic, rng_state=None, **given):
            assert given.keys() == _FLASH2_KEYWORDS | offsets
            seed = maths.draw_seed() if rng_state is None and given["dropout_p"] else 0
            seed = seed if rng_state is None else int(rng_state[0])
            _backward(2, q, k, v, out, dout, softmax_lse, dq, dk, dv, options(**given, seed=seed))

        return run

    offsets = {"cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"}
    return {
        "_flash_attn_forward": forward(set()),
        "_flash_attn_varlen_forward": forward(offsets),
        "_flash_attn_backward": backward(set()),
        "_flash_attn_varlen_backward": backward(offsets),
        "_wrapped_flash_attn_varlen_backward": backward(offsets),
    }


_FLASH2_KEYWORDS = {
    *("dropout_p", "softmax_scale", "causal", "window_size_left", "window_size_right", "softcap", "alibi_slopes")
}
_OFFSETS = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None"
_SCORES = (
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1, "
    "float softcap=0.0"
)


@contextlib.contextmanager
def flash3_operators():
    """Only the arguments that we use, and keyword-only, as the real schemas have others between them."""

    def forward(a):
        return *_forward(3, a.q, a.k, a.v, _options(**vars(a), causal=a.is_causal)), a.q.new_empty(0), a.q.new_empty(0)

    def backward(a):
        assert not a.deterministic or a.q.shape[-1] <= 192
        options = _options(**vars(a), causal=a.is_causal)
        _backward(3, a.q, a.k, a.v, a.out, a.dout, a.softmax_lse, a.dq, a.dk, a.dv, options)

    library = torch.library.Library("flash_attn_3", "FRAGMENT")
    library.define(
        f"fwd(Tensor q, Tensor k, Tensor v, *, {_OFFSETS}, {_SCORES}, int num_splits=0)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    library.define(
        "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, *, Tensor(a!)? dq=None, "
        f"Tensor(b!)? dk=None, Tensor(c!)? dv=None, {_OFFSETS}, {_SCORES}, bool deterministic=False) -> ()"
    )
    for name, model in (("fwd", forward), ("bwd", backward)):
        library.impl(name, by_schema(getattr(torch.ops.flash_attn_3, name), model, []), "CPU")
    try:
        yield
    finally:
        library._destroy()


def flash4():
    """What `flash_attn.cute.interface` holds."""

    def forward(q, k, v, *, softmax_scale, causal, softcap, window_size_left, window_size_right, return_lse=False,
                cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None):  # fmt: skip
        out, lse = _forward(4, q, k, v, _options(**locals()))
        return out, lse if return_lse else None, None, None, None

    def backward(q, k, v, out, dout, lse, *, softmax_scale, causal, softcap, window_size_left, window_size_right, dq,
                 dk, dv, deterministic, cu_seqlens_q=None, cu_seqlens_k=None,
                 max_seqlen_q=None, max_seqlen_k=None):  # fmt: skip
        _backward(4, q, k, v, out, dout, lse, dq, dk, dv, _options(**locals()))
        return dq, dk, dv

    return {"_flash_attn_fwd": forward, "_flash_attn_bwd": backward}
