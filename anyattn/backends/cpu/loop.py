"""Small packed sequences, in one call of the fused operator each. Handling one as a piece would cost as much again."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from anyattn.backends.cpu import flash
from anyattn.backends.cpu.lengths import plain_lengths
from anyattn.core.call import Attended, Call, Gradients

_MOST_WORK = 2**22  # multiplications for the scores of an average sequence
_MOST_ALIKE = 12  # sequences for each length; with more, pieces that gather them take fewer calls


def serves(call: Call) -> bool:
    lengths = plain_lengths(call)
    work = sum(length * length for length in lengths) * call.q.shape[-2] * call.q.shape[-1]
    return work < _MOST_WORK * len(lengths) and len(lengths) <= _MOST_ALIKE * len(set(lengths))


def attend(call: Call) -> Attended:
    causal, scale, lengths = call.right == 0, call.scale, plain_lengths(call)
    sequences = _sequences(call, lengths, call[:3])
    outs, lses = zip(*(flash.forward(q, k, v, 0.0, causal, scale=scale) for q, k, v in sequences))
    return Attended(_joined(call, outs).to(call.q.dtype), torch.cat(lses, 2).flatten(0, 1).T)


def differentiate(call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
    causal, scale, lengths = call.right == 0, call.scale, plain_lengths(call)
    sequences = _sequences(call, lengths, (grad_out, *call[:3], attended.out))
    lses = attended.lse.T.unflatten(0, (call.k.shape[1], -1)).split_with_sizes(lengths, 2)
    parts = zip(*(flash.backward(*own, lse, 0.0, causal, scale=scale) for own, lse in zip(sequences, lses)))
    dq, dk, dv = (_joined(call, own) for own in parts)
    if dk.shape != call.k.shape:
        dk, dv = (x.unflatten(1, (call.k.shape[1], -1)).sum(2) for x in (dk, dv))
    return Gradients(*(x.to(call.q.dtype) for x in (dq, dk, dv)))


def _grouped(call: Call, x: Tensor) -> Tensor:
    """`[T, H or Hk, D]` as `[Hk, group, T, D]`. Key heads serve as the batch, so that none need be repeated."""
    (total, heads, size), kv_heads = call.q.shape, call.k.shape[1]
    return x.view(total, kv_heads, -1, size).permute(1, 2, 0, 3).expand(-1, heads // kv_heads, -1, -1)


def _sequences(call: Call, lengths: list[int], tensors: Iterable[Tensor]) -> Iterable[Sequence[Tensor]]:
    wide = flash.readable(*(x.to(call.lse_dtype) for x in tensors))
    return zip(*(_grouped(call, x).split_with_sizes(lengths, 2) for x in wide))


def _joined(call: Call, parts: tuple[Tensor, ...]) -> Tensor:
    whole = parts[0].new_empty(call.q.shape)
    torch.cat(parts, 2, out=_grouped(call, whole))
    return whole
