"""Padding and Packing, beside the gather and scatter formulation that `flash_attn.bert_padding` uses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import anyattn as aa
from anyattn.cli.bench.interfaces.case import Task, padding_mask, random


def _spread(indices: Tensor, x: Tensor) -> Tensor:
    return indices[:, None].expand(-1, x.shape[1])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor) -> Tensor:
        ctx.indices, ctx.shape = indices, x.shape
        return x.gather(0, _spread(indices, x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.new_zeros(ctx.shape).scatter_(0, _spread(ctx.indices, grad), grad), None


class _Put(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: Tensor, rows: int) -> Tensor:
        ctx.indices = indices
        return x.new_zeros(rows, x.shape[1]).index_put_((indices,), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad[ctx.indices], None, None


def _describe(mask: Tensor) -> tuple[Tensor, Tensor, Any]:
    lengths = mask.sum(-1, dtype=torch.int32)
    return mask.flatten().nonzero()[:, 0], F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), lengths.max().item()


def _unpad(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    indices = _describe(mask)[0]
    return _Gather.apply(x.flatten(0, 1), indices), indices


def _pad(x: Tensor, indices: Tensor, rows: int, length: int) -> Tensor:
    return _Put.apply(x, indices, rows * length).view(rows, length, -1)


def _batch(device: torch.device, shape: tuple[int, int, int], grad: bool = False) -> tuple[Tensor, Tensor]:
    """A width of 1 stands for token ids."""
    mask = padding_mask(device, *shape[:2])
    return torch.randint(50000, shape, device=device) if shape[2] == 1 else random(device, *shape, grad=grad), mask


def unpad_input(device: torch.device, *shape: Any) -> Task:
    x, mask = _batch(device, shape)
    return Task([x], lambda x: aa.unpad_input(x, mask)[0], lambda x: _unpad(x, mask)[0])


def pad_input(device: torch.device, *shape: Any) -> Task:
    x, indices, *_ = aa.unpad_input(*_batch(device, shape))
    return Task([x], lambda x: aa.pad_input(x, indices, *shape[:2]), lambda x: _pad(x, indices, *shape[:2]))


def round_trip(device: torch.device, *shape: Any) -> Task:
    x, mask = _batch(device, shape, grad=True)
    return Task(
        [x],
        lambda x: aa.pad_input(*aa.unpad_input(x, mask)[:2], *shape[:2]),
        lambda x: _pad(*_unpad(x, mask), *shape[:2]),
    )


def unpad_and_pad(device: torch.device, *shape: Any) -> Task:
    """With the Packing, and the peer's indices, already built."""
    x, mask = _batch(device, shape, grad=True)
    packing, indices = aa.Packing.from_mask(mask), _describe(mask)[0]
    return Task(
        [x],
        lambda x: aa.pad(aa.unpad(x, packing), packing),
        lambda x: _pad(_Gather.apply(x.flatten(0, 1), indices), indices, *shape[:2]),
    )


def index_first_axis(device: torch.device, *shape: Any) -> Task:
    x, mask = _batch(device, shape, grad=True)
    indices = aa.unpad_input(mask, mask)[1]
    return Task(
        [x],
        lambda x: aa.index_first_axis(aa.rearrange(x, "b s ... -> (b s) ..."), indices),
        lambda x: _Gather.apply(x.flatten(0, 1), indices),
    )


def from_mask(device: torch.device, rows: int, length: int) -> Task:
    mask = padding_mask(device, rows, length)
    return Task([mask], lambda mask: aa.Packing.from_mask(mask).indices, lambda mask: _describe(mask)[0])


def from_position_ids(device: torch.device, rows: int, length: int) -> Task:
    def offsets(ids: Tensor) -> Tensor:
        return F.pad((ids == 0).nonzero()[:, 0], (0, 1), value=len(ids)).int()

    ids = padding_mask(device, rows, length).nonzero()[:, 1].contiguous()
    return Task([ids], lambda ids: aa.Packing.from_position_ids(ids).cu_seqlens, offsets)


def from_lengths(device: torch.device, rows: int, length: int) -> Task:
    return Task(
        [padding_mask(device, rows, length).sum(1)],
        lambda lengths: aa.Packing.from_lengths(lengths).cu_seqlens,
        lambda lengths: F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
    )
