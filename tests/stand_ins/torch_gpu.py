"""Torch's CUDA and ROCm attention operators for CPU tensors, under their real schemas."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import anyattn as aa
from anyattn.backends import cudnn, efficient, registry, torch_flash
from anyattn.backends.common import torch_gpu as gpu
from anyattn.platforms import cpu
from tests.stand_ins import maths


def _check_rows(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and x.shape[-1] % 8 == 0
        assert all(step % 8 == 0 for size, step in zip(x.shape[:-1], x.stride()) if size > 1)


def _unit():
    return math.log(2) if torch.version.hip else 1


class _Flash:
    @staticmethod
    def parts(q, k, cu_q, cu_k, max_q, max_k, rate, causal, seed, window_size_left=None, window_size_right=None):
        ends = [None if cu is None else cu.tolist()[1:] for cu in (cu_q, cu_k)]
        left, right = (
            None if side is None or side >= max_k else side for side in (window_size_left, window_size_right)
        )
        right = 0 if causal else max_k if right is None and left is not None else right
        for index, (rows, keys) in enumerate(maths.sequences(q, k, *ends)):
            shape = q.shape[-2], len(q[rows]), len(k[keys])
            assert shape[1] <= max_q and shape[2] <= max_k and rate < 1
            visible = maths.band(*shape[1:], left, right, top_left=bool(torch.version.hip))
            yield rows, keys, visible, maths.kept(seed, index, shape, 1 - rate)

    @classmethod
    def forward(cls, q, k, v, cu_q, cu_k, max_q, max_k, rate, causal, debug, scale=1.0, **window):
        _check_rows(q, k, v)
        out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:-1], math.nan)
        seed = maths.draw_seed() if rate else 0
        for rows, keys, visible, kept in cls.parts(q, k, cu_q, cu_k, max_q, max_k, rate, causal, seed, **window):
            part, peak, total = maths.forward(q[rows], k[keys], v[keys], scale, visible, kept)
            blind = (peak == -math.inf).T
            out[rows], lse[rows] = (
                part.masked_fill(blind[..., None], 0),
                (peak + total.log()).T.masked_fill(blind, math.inf),
            )
        return out, lse.mT.contiguous() / _unit(), torch.tensor([seed, 0]), torch.empty(()), torch.empty(0)

    @classmethod
    def backward(cls, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, rate, causal, state, unused, scale, **window):
        _check_rows(q, k, v)
        assert lse.is_contiguous()
        dq, dk, dv = (torch.full_like(x, math.nan) for x in (q, k, v))
        seed = int(state[0]) if rate else 0
        for rows, keys, visible, kept in cls.parts(q, k, cu_q, cu_k, max_q, max_k, rate, causal, seed, **window):
            given = q[rows], k[keys], v[keys], out[rows], grad[rows], lse.mT[rows].T * _unit()
            dq[rows], dk[keys], dv[keys] = maths.backward(*given, scale, visible, kept)
        return dq, dk, dv


def _efficient_scores(q, k, v, bias, mask_type, scale):
    _check_rows(q, k, v)
    assert q.shape[2] == k.shape[2] and mask_type < 2
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * scale
    if bias is not None:
        assert bias.dtype == q.dtype and bias.shape == scores.shape and bias.data_ptr() % 16 == 0
        assert bias.stride(3) == 1 and all(step % 8 == 0 for step in bias.stride()[:3])
        scores = scores + bias
    return scores.masked_fill(~maths.band(q.shape[1], k.shape[1], None, 0 if mask_type else None, True), -math.inf)


def _lse_padding(length):
    return 0 if torch.version.hip else -length % 32


def _efficient_sequences(q, k, cu_q, cu_k, longest):
    """Each one's tokens, of the queries and of the keys. A dense batch is taken whole."""
    if cu_q is None:
        return [((slice(None),) * 2,) * 2]
    assert len(q) == 1 and not torch.version.hip and cu_q.dtype == cu_k.dtype == torch.int32
    assert cu_q.diff().max() <= longest <= q.shape[1]
    return [
        tuple((slice(None), x) for x in spans) for spans in maths.sequences(q, k, cu_q[1:].tolist(), cu_k[1:].tolist())
    ]


def _efficient_kept(seed, scores, rate, cu_q):
    assert not (rate and cu_q is not None), "with offsets, the operator's passes drop different weights"
    assert rate < 1 and (not rate or scores.numel() <= efficient.MOST_DROPOUT_SCORES)
    return maths.kept(seed, 0, scores.shape, 1 - rate)


def _efficient_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, rate, mask_type, with_lse, scale):
    longest, seed = max_q or q.shape[1], maths.draw_seed() if rate else 0
    out, lses = q.new_full((*q.shape[:3], v.shape[3]), math.nan), []
    for rows, keys in _efficient_sequences(q, k, cu_q, cu_k, longest):
        scores = _efficient_scores(q[rows], k[keys], v[keys], bias, mask_type, scale)
        scores = scores.masked_fill(scores * math.log2(math.e) == -math.inf, -math.inf)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.softmax(-1).masked_fill(blind, 0) * _efficient_kept(seed, scores, rate, cu_q)
        out[rows] = torch.einsum("bhqk,bkhd->bqhd", weights, v[keys].float()).to(q.dtype)
        unwritten = longest + _lse_padding(longest) - scores.shape[2]
        lses.append(F.pad(scores.logsumexp(-1).masked_fill(blind[..., 0], 0), (0, unwritten), value=math.nan))
    return out, torch.cat(lses) / _unit(), torch.tensor(seed), torch.tensor(seed % 7), longest, k.shape[1]


def _efficient_backward(grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, *rest, scale, num_splits_key=None):
    rate, seed, offset, mask_type, bias_grad = rest
    assert out.is_contiguous() and lse.is_contiguous() and lse.shape[2] == max_q + _lse_padding(max_q)
    assert not (torch.version.hip and num_splits_key) and (not rate or offset == seed % 7)
    dq, dk, dv = (x.new_full(x.shape, math.nan) for x in (q, k, v))
    sequences = _efficient_sequences(q, k, cu_q, cu_k, max_q)
    for (rows, keys), own_lse in zip(sequences, lse.chunk(len(sequences)), strict=True):
        scores = _efficient_scores(q[rows], k[keys], v[keys], bias, mask_type, scale)
        weights = (scores - own_lse[..., : scores.shape[2], None] * _unit()).exp()
        kept = _efficient_kept(int(seed), scores, rate, cu_q)
        do, own_q, own_k, own_v, o = (
            x.float().transpose(1, 2) for x in (grad[rows], q[rows], k[keys], v[keys], out[rows])
        )
        ds = weights * (do @ own_v.mT * kept - (do * o).sum(-1, keepdim=True))
        gradients = ds @ own_k * scale, ds.mT @ own_q * scale, (weights * kept).mT @ do
        dq[rows], dk[keys], dv[keys] = (x.transpose(1, 2).to(q.dtype) for x in gradients)
    return dq, dk, dv, ds.to(q.dtype) if bias_grad else torch.empty(0)


def _cudnn_rows(causal, *tensors):
    _check_rows(*tensors[:3])
    visible = maths.band(tensors[0].shape[2], tensors[1].shape[2], None, 0 if causal else None, True)
    return [(row, visible) for row in zip(*(x.transpose(1, 2) for x in tensors))]


def _cudnn_forward(q, k, v, bias, with_lse, rate=0.0, causal=False, *, scale):
    out, peak, total = map(
        torch.stack, zip(*(maths.forward(*x, scale, seen) for x, seen in _cudnn_rows(causal, q, k, v)))
    )
    lse, nothing = (peak + total.log()).view(*q.shape[:3], *cudnn._lse_tail()), torch.empty(())
    return out.transpose(1, 2), lse, nothing, nothing, q.shape[2], k.shape[2], nothing, nothing, nothing


def _cudnn_backward(grad, q, k, v, out, lse, *rest, scale):
    assert lse.is_contiguous() and lse.shape == (*q.shape[:3], *cudnn._lse_tail())
    assert all((x if q.stride(1) > q.stride(2) else x.transpose(1, 2)).is_contiguous() for x in (out, grad))
    rows = zip(_cudnn_rows(rest[-1], q, k, v, out, grad), lse.view(q.shape[:3]))
    gradients = zip(*(maths.backward(*x, own, scale, seen) for (x, seen), own in rows))
    return tuple(torch.stack(parts).transpose(1, 2) for parts in gradients)


@contextlib.contextmanager
def lending(name):
    """Lends a GPU's backend to the CPU platform, and yields a MonkeyPatch that ends with the loan."""
    with pytest.MonkeyPatch.context() as patch, aa.use_backends(""):  # which drops the cached routes, twice
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        patch.setattr(torch.backends.cuda, "is_built", lambda: True)
        patch.setitem(vars(cpu.platform), "backends", (registry.backends()[name], registry.backends()["reference"]))
        yield patch


@contextlib.contextmanager
def serving(name, hip=None):
    """ROCm's operators give their LSE in base 2, as some builds do."""
    with lending(name) as patch, torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _Flash.forward, "CPU")
        library.impl("_flash_attention_backward", _Flash.backward, "CPU")
        library.impl("_efficient_attention_forward", _efficient_forward, "CPU")
        library.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", _cudnn_forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward, "CPU")
        patch.setattr(torch.version, "hip", hip)
        patch.setattr(gpu, "accepts", lambda kernel, device, dtype, sizes, *_: name == "efficient" or max(sizes) <= 256)
        gpu.lse_unit.cache_clear()
        torch_flash._packs_its_lse.cache_clear()
        yield patch
