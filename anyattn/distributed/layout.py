"""How a token axis is split between ranks."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.core.settings import normalize
from anyattn.distributed.ranks import Ranks, agreement, uncompiled


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or normalize(value) not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")
    return normalize(value)


class Layout(NamedTuple):
    """Equal chunks of a token axis. Rank `r` holds chunk `r`, and in a zigzag also the `r`th from the end."""

    ranks: int
    per_rank: int

    @classmethod
    def named(cls, name: str, ranks: int) -> "Layout":
        return cls(ranks, 2 if one_of("layout", name, ("contiguous", "zigzag")) == "zigzag" else 1)

    def check_shard(self, name: str, length: int) -> None:
        if length % self.per_rank:
            raise ValueError(f"a zigzag shard holds two equal chunks, but {name} has {length} tokens")

    def chunks(self, rank: int, length: int) -> list[tuple[int, int, int]]:
        """For a shard of `length` tokens, each chunk's start in the shard, its start in the whole, and its size."""
        size, places = length // self.per_rank, (rank, 2 * self.ranks - 1 - rank)[: self.per_rank]
        return [(index * size, place * size, size) for index, place in enumerate(places)]

    def take(self, whole: Tensor, dim: int, rank: int) -> Tensor:
        chunks = self.chunks(rank, whole.shape[dim] // self.ranks)
        return torch.cat([whole.narrow(dim, start, size) for _, start, size in chunks], dim)

    def join(self, shards: Sequence[Tensor], dim: int) -> Tensor:
        """The whole axis from every rank's shard."""
        chunks = [
            (start, own.narrow(dim, at, size))
            for rank, own in enumerate(shards)
            for at, start, size in self.chunks(rank, own.shape[dim])
        ]
        return torch.cat([chunk for _, chunk in sorted(chunks, key=lambda pair: pair[0])], dim)

    def split(self, whole: Tensor, dim: int) -> Tensor:
        """Every rank's shard, along a new first axis. It is the inverse of `join`, outside autograd."""
        length = whole.shape[dim] // self.ranks
        shards = whole.new_empty((self.ranks, *whole.narrow(dim, 0, length).shape))
        for rank in range(self.ranks):
            for at, start, size in self.chunks(rank, length):
                shards[rank].narrow(dim, at, size).copy_(whole.narrow(dim, start, size))
        return shards


def _token_axis(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if not hasattr(dim, "__index__") or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be an axis of x, whose shape is {tuple(x.shape)}, got {dim!r}")
    return operator.index(dim) % x.dim()


def shard(x: Tensor, dim: int, *, group: Any, layout: str = "contiguous", fill: float | None = None) -> Tensor:
    """This rank's tokens of a tensor that every rank holds whole: `[B, S, ...]` -> `[B, S / ranks, ...]` for `dim=1`.

    It does not communicate. Eight tokens on two ranks are 0123 and 4567, or in a zigzag 0167 and 2345.

    Args:
        dim: the token axis; 0 for a packed batch.
        group, layout: as for `attention`.
        fill: pads the end with this value until the axis divides; without it, one that does not is an error. In a
            packed batch such tokens lie outside every sequence. In a dense one, only `causal` or `mask` hides them.
    """
    ranks, dim = Ranks.of(group), _token_axis(x, dim)
    split = Layout.named(layout, ranks.size)
    chunks = split.ranks * split.per_rank
    if missing := -x.shape[dim] % chunks:
        if fill is None:
            raise ValueError(f"x's {x.shape[dim]} tokens on axis {dim} must divide into {chunks} chunks; or pass fill=")
        x = torch.cat([x, x.new_full((*x.shape[:dim], missing, *x.shape[dim + 1 :]), fill)], dim)
    return split.take(x, dim, ranks.rank)


@uncompiled
def gather(x: Tensor, dim: int, *, group: Any, layout: str = "contiguous", check: bool = True) -> Tensor:
    """The inverse of `shard`, on every rank: `[B, S / ranks, ...]` -> `[B, S, ...]` for `dim=1`.

    A shard's gradient is the sum of every rank's gradient for its tokens. `check` is as for `attention`.
    """
    ranks = Ranks.of(group)
    with agreement(ranks, check) as facts:
        dim, split = _token_axis(x, dim), Layout.named(layout, ranks.size)
        split.check_shard("x", x.shape[dim])
        facts.update(function="gather", shape=tuple(x.shape), dtype=x.dtype, dim=dim, layout=normalize(layout))
        facts.update(requires_grad=x.requires_grad and torch.is_grad_enabled())
    return _Gather.apply(x, dim, ranks, split)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, ranks: Ranks, layout: Layout) -> Tensor:
        ctx.place = dim, ranks, layout
        shards = list(x.new_empty((ranks.size, *x.shape)))
        dist.all_gather(shards, x.contiguous(), ranks.group)
        return layout.join(shards, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dim, ranks, layout = ctx.place
        sent = layout.split(grad, dim)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=ranks.group)
        return received.sum(0), None, None, None
