"""Attention written straight from its definition, one sequence at a time. It shares no code with the package."""

import itertools
import math

import torch


def one_sequence(q, k, v, *, causal=False, window=None, scale=None, mask=None, bias=None, slopes=None, softcap=None,
                 sinks=None, keep=None):  # fmt: skip
    """q: [Sq, H, D]; mask, bias and keep: [H, Sq, Sk]. Returns [Sq, H, Dv] and [Sq, H]."""
    (q_length, heads, size), k_length = q.shape, len(k)
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    diagonal = torch.arange(q_length, device=q.device) + (0 if causal == "top_left" else k_length - q_length)
    distance = torch.arange(k_length, device=q.device) - diagonal[:, None]
    if slopes is not None:
        scores = scores - slopes[:, None, None] * distance.abs()
    left, right = window or (None, None)
    visible = scores != -math.inf
    if causal:
        visible = visible & (distance <= 0)
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    if mask is not None:
        visible = visible & mask
    scores = scores.masked_fill(~visible, -math.inf)
    # One more column holds the sink, or else gives a row with no key something to normalise by.
    sinks = (scores.new_full((heads,), -math.inf) if sinks is None else sinks)[:, None, None]
    blind = ~visible.any(-1, keepdim=True) & (sinks == -math.inf)
    scores = torch.cat([scores, torch.where(blind, 0.0, sinks).to(scores.dtype)], -1)
    weights, lse = scores.softmax(-1)[..., :-1], scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    if keep is not None:
        weights = weights * keep
    return torch.einsum("hqk,khd->qhd", weights.to(v.dtype), v), lse.T


def attention(q, k, v, *, lengths=None, kv_lengths=None, mask=None, bias=None, alibi_slopes=None, keep=None, **options):
    """Dense, or packed by `lengths`. Returns the output and the LSE, computed in the inputs' precision."""

    def slopes(index):
        return alibi_slopes if alibi_slopes is None or alibi_slopes.dim() == 1 else alibi_slopes[index]

    if lengths is None:
        shape = (len(q), q.shape[2], q.shape[1], k.shape[1])
        full = {"mask": mask, "bias": bias, "keep": keep}
        full = {name: x.expand(shape) for name, x in full.items() if x is not None}
        rows = [
            one_sequence(q[b], k[b], v[b], slopes=slopes(b), **{name: x[b] for name, x in full.items()}, **options)
            for b in range(len(q))
        ]
        return tuple(torch.stack(parts) for parts in zip(*rows))
    q_at, k_at = ([0, *itertools.accumulate(n)] for n in (lengths, kv_lengths or lengths))
    rows = [
        one_sequence(q[a:b], k[c:d], v[c:d], slopes=slopes(index), **options)
        for index, (a, b, c, d) in enumerate(zip(q_at, q_at[1:], k_at, k_at[1:]))
    ]
    rows.append(one_sequence(q[q_at[-1] :], k[:0], v[:0], **options))
    return tuple(torch.cat(parts) for parts in zip(*rows))
