"""Attention on DTensors that are sharded on batch or heads, as tensor parallelism has them: each rank takes its own."""

import sys
from typing import Any

import torch
from torch import Tensor

from anyattn.core.block_mask import BlockMask
from anyattn.core.call import changed
from anyattn.core.describe import describe
from anyattn.core.dropout import draw_noise, split_noise
from anyattn.core.form import EXTRAS
from anyattn.core.range_mask import RangeMask
from anyattn.dispatch.attention import OPTIONS, attend_call
from anyattn.kernels.buffer import contiguous_strides
from anyattn.platforms.selection import platform_for

# Each argument's batch and head axes, counted from the end.
_AXES = {
    **dict.fromkeys(("q", "k", "v"), (-4, -2)),
    **dict.fromkeys(("mask", "bias", "block_mask"), (-4, -3)),
    "alibi_slopes": (-2, -1),
    "sinks": (-2, -1),
}


def has_dtensor(values: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded by whoever has its tensors
    return module is not None and any([isinstance(x, module.DTensor) for x in values])


def attend(
    q: Any,
    k: Tensor,
    v: Tensor,
    packing: Any,
    kv_packing: Any,
    extras: tuple[Any, ...],
    options: tuple[Any, ...],
    backend: str | None,
) -> tuple[Any, Any]:
    """`Platform.attention` on this rank's shards. The results are sharded as q is."""
    given = {"q": q, "k": k, "v": v, **dict(zip(EXTRAS, extras))}
    blocks, is_packed = given.get("block_mask"), packing is not None or kv_packing is not None
    platform, named = platform_for(q.device), dict(zip(OPTIONS, options))

    def attention(q: Tensor, k: Tensor, v: Tensor, **extras: Any) -> tuple[Tensor, Tensor]:
        return platform.attention(q, k, v, packing, kv_packing, (*extras.values(),), options, backend)

    if not has_dtensor([q]):
        return attention(**{name: _beside_local(name, x, q) for name, x in given.items()})
    axes = [_sharded_axis(q, at, is_packed) for at in range(q.device_mesh.ndim)]
    _check_heads(q, given["k"], axes)
    local: Any = {name: _shard(name, x, q, axes) if isinstance(x, Tensor) else x for name, x in given.items()}
    if isinstance(blocks, BlockMask):
        local["block_mask"] = BlockMask(_shard("block_mask", blocks.grid, q, axes), blocks.block_size)
    elif blocks is not None:
        raise TypeError("with a DTensor as q, block_mask must be an anyattn.BlockMask")
    if isinstance(mask := given.get("mask"), RangeMask) and 0 in axes:
        # As `[B, 1, Sk, n]`, they are cut as a mask is.
        starts, ends = (_shard("mask", x[:, None].to(q.device), q, axes)[:, 0] for x in (mask.starts, mask.ends))
        local["mask"] = RangeMask(starts, ends)
    if named["dropout"] != 0 and any([axis is not None for axis in axes]):
        call = describe(**local, packing=packing, kv_packing=kv_packing, **named)
        out, lse = attend_call(platform, changed(call, noise=_own_noise(q, k, axes), stateless=True), backend)
    else:
        out, lse = attention(**local)
    return _assembled(out, q, (*q.shape[:-1], out.shape[-1])), _assembled(lse, q, q.shape[:-1])


def _sharded_axis(q: Any, mesh_axis: int, is_packed: bool) -> int | None:
    """0 for the batch, 1 for heads, and None where q is replicated."""
    placement = q.placements[mesh_axis]
    if placement.is_replicate():
        return None
    axis = placement.dim % q.dim() - q.dim() if type(placement).__name__ == "Shard" else None
    if axis == -2 or (axis == -4 and not is_packed):
        return int(axis == -2)
    raise ValueError(
        f"q is a DTensor with placements {q.placements}; it must be replicated, or sharded on heads or on a dense "
        f"call's batch. To shard tokens, use anyattn.distributed"
    )


def _check_heads(q: Any, k: Tensor, axes: list[int | None]) -> None:
    ranks = 1
    for mesh_axis, axis in enumerate(axes):
        ranks *= q.device_mesh.size(mesh_axis) if axis == 1 else 1
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if heads % ranks or (kv_heads != 1 and kv_heads % ranks):
        raise ValueError(
            f"a DTensor sharded on heads needs its {ranks} ranks to divide q's {heads} heads, and k's {kv_heads} "
            f"unless that is 1: repeat the key heads first"
        )


def _shard(name: str, x: Any, q: Any, axes: list[int | None]) -> Tensor:
    """The part of x that goes with this rank's part of q. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = q.device_mesh
    if not isinstance(x, DTensor):
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim, run_check=False)
    elif x.device_mesh != mesh:
        raise ValueError(f"{name} is a DTensor on {x.device_mesh}, but q is on {mesh}")
    placements, gradients = [], []
    for axis in axes:
        own = -1 if axis is None else x.dim() + _AXES[name][axis]
        is_cut = axis is not None and own >= 0 and (x.shape[own] > 1 or q.shape[_AXES["q"][axis]] == 1)
        placements.append(Shard(own) if is_cut else Replicate())
        # What several ranks read gets a part of its gradient from each.
        gradients.append(placements[-1] if is_cut or axis is None else Partial())
    return x.redistribute(mesh, placements).to_local(grad_placements=gradients)


def _own_noise(q: Any, k: Tensor, axes: list[int | None]) -> Tensor:
    """This rank's part of the whole call's noise. Ranks with one seed would otherwise drop the same weights."""
    queries, keys, heads = split_noise(draw_noise(q, k), q, k)
    tokens = [_shard("k", x[..., None, None], q, axes) for x in (queries, keys)]  # as keys of one head
    return torch.cat([x.flatten() for x in (*tokens, _shard("sinks", heads, q, axes))])


def _beside_local(name: str, x: Any, q: Tensor) -> Any:
    """A layer that works on local tensors can still hold a sharded parameter, such as its sinks."""
    if not has_dtensor([x]):
        return x
    if name in ("k", "v"):
        raise TypeError(f"{name} is a DTensor, so q must be one too")
    axis = _AXES[name][1]
    if x.dim() < -axis or x.shape[axis] in (1, q.shape[-2]):
        return x.full_tensor()
    if not all(one.is_replicate() or one.is_shard(x.dim() + axis) for one in x.placements):
        raise ValueError(f"{name} is a DTensor with placements {x.placements}; beside a plain q, shard it on heads")
    return x.to_local()


def _assembled(x: Tensor, q: Any, shape: tuple[int, ...]) -> Any:
    from torch.distributed.tensor import DTensor, Shard

    placements = [Shard(one.dim % q.dim()) if one.is_shard() else one for one in q.placements]
    return DTensor.from_local(
        x.contiguous(),
        q.device_mesh,
        placements,
        run_check=False,
        shape=type(q.shape)(shape),
        stride=contiguous_strides(shape),
    )
