"""A call as the arguments of a torch operator, for compiled graphs, dispatch modes and tensors without data.

`ops.operators` implements the operators. Plain eager calls skip them, which saves their host cost.
"""

from typing import Any

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.dropout import draw_noise
from anyattn.core.neighborhood import Neighborhood
from anyattn.core.packing import Snapshot
from anyattn.dispatch import flops

_TENSORS = "bias sinks mask ranges grid alibi_slopes noise cu_q cu_k groups starts block_table"
ARGUMENTS = (
    f"Tensor q, Tensor k, Tensor v, {', '.join(f'Tensor? {name}' for name in _TENSORS.split())}, "
    "float scale, SymInt? left, SymInt? right, bool top_left, int[]? block_size, SymInt[]? neighborhood, "
    "float? softcap, float dropout, bool deterministic, bool training, bool bias_grad, bool return_lse, str? backend"
)
TENSOR_COUNT = 3 + len(_TENSORS.split())


def attend(call: Call, backend: str | None) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_compiling():
        flops.register(unflatten)
    return torch.ops.anyattn.attention(*flatten(call, backend))


def flatten(call: Call, backend: str | None) -> tuple[Any, ...]:
    packing, keys, blocks = call.packing, call.kv_packing, call.block_mask
    # Host offsets are passed where they are: the operator checks them there, then moves them.
    return (
        call.q,
        call.k,
        call.v,
        call.bias,
        call.sinks,
        call.mask,
        call.ranges,
        None if blocks is None else blocks.grid,
        call.alibi_slopes,
        draw_noise(call.q, call.k) if call.dropout > 0 and call.noise is None else call.noise,
        None if packing is None else packing.parts[0],
        None if keys is None or keys is packing else keys.parts[0],
        *((None, None, None) if keys is None else keys.parts[1:]),
        call.scale,
        call.left,
        call.right,
        call.top_left,
        None if blocks is None else list(blocks.block_size),
        None if call.neighborhood is None else call.neighborhood.flatten(),
        call.softcap,
        call.dropout,
        call.deterministic,
        call.training,
        call.bias_grad,
        call.return_lse,
        backend,
    )


def unflatten(*arguments: Any) -> tuple[Call, str | None]:
    """A graph may reuse a buffer of offsets without a trace, so the packings are new and know nothing."""
    q, k, v, bias, sinks, mask, ranges, grid, alibi_slopes, noise, *of_packings = arguments[:TENSOR_COUNT]
    cu_q, cu_k, groups, starts, table = of_packings
    scale, left, right, top_left, block_size, neighborhood, softcap, dropout, *flags, name = arguments[TENSOR_COUNT:]
    packing = None if cu_q is None else Snapshot(cu_q, groups)
    deterministic, training, bias_grad, return_lse = flags
    call = Call(
        q=q,
        k=k,
        v=v,
        scale=scale,
        packing=packing,
        kv_packing=packing if cu_k is None else Snapshot(cu_k, None, starts, table),
        left=left,
        right=right,
        top_left=top_left,
        mask=mask,
        ranges=None if ranges is None else ranges.contiguous(),
        bias=bias,
        block_mask=None if grid is None else BlockMask(grid, block_size),
        neighborhood=None if neighborhood is None else Neighborhood.unflatten(neighborhood),
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        noise=noise,
        deterministic=deterministic,
        training=training,
        bias_grad=bias_grad,
        return_lse=return_lse,
        stateless=True,
    )
    return call, name
