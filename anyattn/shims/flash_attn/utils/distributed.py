"""`flash_attn.utils.distributed`: collectives on the first axis. A `_raw` one also returns its handle."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.compat.collectives import all_gather_single, reduce_scatter_single

_Raw = Callable[[Tensor, Any], tuple[Tensor, Any]]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """`[N, ...]` on each rank -> `[ranks * N, ...]`, without a gradient."""
    output = input_.new_empty(dist.get_world_size(process_group) * input_.shape[0], *input_.shape[1:])
    return output, all_gather_single(output, input_.contiguous(), group=process_group, async_op=async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """`[ranks * N, ...]` on each rank -> this rank's `[N, ...]` of their sum, without a gradient."""
    ranks = dist.get_world_size(process_group)
    if input_.shape[0] % ranks:
        raise ValueError(f"the first axis must be a multiple of the {ranks} ranks, got shape {tuple(input_.shape)}")
    output = input_.new_empty(input_.shape[0] // ranks, *input_.shape[1:])
    return output, reduce_scatter_single(output, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The ranks' sum, in place if the input is contiguous, without a gradient."""
    input_ = input_.contiguous()
    return input_, dist.all_reduce(input_, group=process_group, async_op=async_op)


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    """`all_gather_raw`'s result. A rank's gradient is the sum of all ranks' gradients for its rows."""
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    """`reduce_scatter_raw`'s result. The gradients are gathered."""
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """The ranks' sum, in a new tensor. The gradient passes unchanged, since every rank holds the same one."""
    return _Collective.apply(
        input_, process_group, lambda x, group: all_reduce_raw(x.clone(), group), lambda grad, _: (grad, None)
    )


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, collective: _Raw, transposed: _Raw) -> Tensor:
        ctx.group, ctx.transposed = group, transposed
        return collective(x, group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return ctx.transposed(grad, ctx.group)[0], None, None, None
