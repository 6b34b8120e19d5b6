"""One sequence's attention as fused kernels run it: the backward trusts the output and statistics that it is given."""

import math

import torch


def _scores(q, k, scale, visible, softcap):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -math.inf)


def _per_head(v, heads):
    return v.repeat_interleave(heads // v.shape[1], 1)


def forward(q, k, v, scale, visible, kept=1.0, softcap=0.0):
    """Returns the output, and each row's maximum and sum, `[H, Sq]`. A row with no key is NaN."""
    scores = _scores(q.float(), k.float(), scale, visible, softcap)
    peak = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1)
    weights = (scores - peak[..., None]).exp()
    total = weights.sum(-1)
    out = torch.einsum("hqk,khd->qhd", weights * kept, _per_head(v.float(), q.shape[1])) / total.T[..., None]
    return out.to(q.dtype), peak, total


def backward(q, k, v, out, grad_out, lse, scale, visible, kept=1.0, softcap=0.0):
    heads, kv_heads, dtype = q.shape[1], k.shape[1], q.dtype
    q, k, v, out, grad_out = (x.float() for x in (q, k, v, out, grad_out))
    scores = _scores(q, k, scale, visible, softcap)
    weights = (scores - lse[..., None]).exp()
    grad_weights = torch.einsum("qhd,khd->hqk", grad_out, _per_head(v, heads)) * kept
    ds = weights * (grad_weights - (out * grad_out).sum(-1).T[..., None]) * scale
    if softcap:
        ds = ds * (1 - (scores.nan_to_num(0, 0, 0) / softcap) ** 2)
    dk, dv = (
        torch.einsum("hqk,qhd->khd", a, b).unflatten(1, (kv_heads, -1)).sum(2)
        for a, b in ((ds, q), (weights * kept, grad_out))
    )
    return [x.to(dtype) for x in (torch.einsum("hqk,khd->qhd", ds, _per_head(k, heads)), dk, dv)]


def band(q_length, k_length, left, right, top_left=False):
    distance = torch.arange(k_length) - torch.arange(q_length)[:, None] - (0 if top_left else k_length - q_length)
    return (distance >= -(math.inf if left is None else left)) & (distance <= (math.inf if right is None else right))


def kept(seed, sequence, shape, keep_prob):
    if keep_prob == 1:
        return 1.0
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed + sequence)) < keep_prob) / keep_prob


def draw_seed():
    return int(torch.randint(1, 2**40, ()))


def sequences(q, k, q_ends, k_ends):
    """Each sequence's index into q and into k, dense (no ends) or packed."""
    if q_ends is None:
        return [(row, row) for row in range(len(q))]
    return [(slice(*a), slice(*b)) for a, b in zip(zip([0, *q_ends], q_ends), zip([0, *k_ends], k_ends))]
