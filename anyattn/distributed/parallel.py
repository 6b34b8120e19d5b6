"""`attention` on shards: checks the call on every rank, then hands it to a strategy."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyattn.core.call import Call
from anyattn.core.describe import autocast, describe
from anyattn.core.dropout import draw_noise
from anyattn.core.memory import with_memory
from anyattn.core.packing import Packing
from anyattn.core.settings import normalize
from anyattn.distributed.layout import Layout, one_of
from anyattn.distributed.ranks import Ranks, agreement, digest, uncompiled
from anyattn.distributed.ring import Ring
from anyattn.distributed.ulysses import Ulysses

_STRATEGIES: dict[str, type[Ring | Ulysses]] = {"ring": Ring, "ulysses": Ulysses}


@uncompiled
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any,
    strategy: str,
    layout: str = "contiguous",
    check: bool = True,
    backend: str | None = None,
    **options: Any,
) -> Any:
    """`anyattn.attention` over tokens that are split between ranks. Every rank calls it, and runs its backward.

    q: `[B, Sq / ranks, H, D]`, k: `[B, Sk / ranks, Hk, D]`, v: `[B, Sk / ranks, Hk, Dv]` -> `[B, Sq / ranks, H, Dv]`,
    or `[T / ranks, ...]` with a packing: each rank's tokens as `shard` gives them.

    Args:
        group: a process group, one dimension of a device mesh, or None for every process.
        strategy: "ring" passes keys and values around the ranks. "ulysses" gives each rank all tokens of some heads,
            so the ranks must divide `H`.
        layout: "contiguous", or "zigzag", which gives each rank of a ring the same causal work.
        check: compare the ranks' arguments first, so that a bad or different one is an error on all and not a hang.
            It costs one tiny all-gather, and with it a host sync unless the group also has a CPU backend.
        backend, options: as for `anyattn.attention`. They describe the whole, unsplit batch, and are the same on every
            rank. The gradients of `sinks` and `bias` are this rank's share, as any replicated parameter's are.
    """
    ranks = Ranks.of(group)
    with agreement(ranks, check) as facts:
        strategy, split = one_of("strategy", strategy, tuple(_STRATEGIES)), Layout.named(layout, ranks.size)
        for name, x in (("q", q), ("k", k), ("v", v)):
            _check_shard(name, x, split)
        q, k, v = (autocast(with_memory(name, x)) for name, x in zip("qkv", (q, k, v)))
        whole = _describe_whole(q, k, v, ranks.size, options)
        run = _STRATEGIES[strategy](whole, ranks, split, backend)
        if check:
            facts.update(function="attention", strategy=strategy, layout=normalize(layout))
            facts.update({f"{name}'s shape": tuple(x.shape) for name, x in zip("qkv", (q, k, v))}, **_facts(whole))
    if whole.noise is not None:
        dist.broadcast(whole.noise, ranks.peer(-ranks.rank), ranks.group)
    results = run(q, k, v) if q.dim() == 4 else [x.squeeze(0) for x in run(q[None], k[None], v[None])]
    return tuple(results) if whole.return_lse else results[0]


def _check_shard(name: str, x: Tensor, layout: Layout) -> None:
    if not isinstance(x, Tensor) or hasattr(x, "placements"):
        raise TypeError(
            f"{name} must be a tensor of this rank's tokens (a DTensor's to_local()), got {type(x).__name__}"
        )
    if x.dim() not in (3, 4):
        raise ValueError(f"{name} must be [B, S, H, D], or [T, H, D] with a packing, got shape {tuple(x.shape)}")
    layout.check_shard(name, x.shape[-3])


def _describe_whole(q: Tensor, k: Tensor, v: Tensor, ranks: int, options: dict[str, Any]) -> Call:
    """The call that one process would make, on stand-ins that have the whole shapes and no memory."""
    stand_ins = (
        x.new_empty(()).expand(*x.shape[:-3], x.shape[-3] * ranks, *x.shape[-2:]).requires_grad_(x.requires_grad)
        for x in (q, k, v)
    )
    whole = describe(*stand_ins, **options)
    for packing, x in ((whole.packing, whole.q), (whole.kv_packing, whole.k)):
        if packing is not None and packing.starts is not None:
            raise ValueError("a kv_packing from from_cache cannot be split between ranks")
        if packing is not None and packing.host_offsets[-1] > len(x):
            raise ValueError(f"the packing has {packing.host_offsets[-1]} tokens, but the {ranks} ranks hold {len(x)}")
    return whole._replace(noise=draw_noise(whole.q, whole.k)) if whole.dropout > 0 else whole


def _facts(whole: Call) -> dict[str, Any]:
    """All else that must agree, but for the values inside tensors."""
    facts: dict[str, Any] = {"dtype": whole.q.dtype, "device": whole.q.device.type}
    facts["causal and window (left, right, top_left)"] = whole.left, whole.right, whole.top_left
    for name in ("scale", "softcap", "dropout", "return_lse"):
        facts[name] = getattr(whole, name)
    for name in ("packing", "kv_packing"):
        facts[name] = _summary(getattr(whole, name))
    facts["block_mask"] = repr(whole.block_mask)
    tensors = {
        name: getattr(whole, name) for name in ("q", "k", "v", "mask", "ranges", "bias", "alibi_slopes", "sinks")
    }
    facts["tensors given"] = [name for name, x in tensors.items() if x is not None]
    facts["requires_grad"] = [
        name for name, x in tensors.items() if x is not None and x.requires_grad and torch.is_grad_enabled()
    ]
    return facts


def _summary(packing: Packing | None) -> str | None:
    def build() -> str:
        assert packing is not None
        offsets, groups = packing.host_offsets, None if packing.groups is None else packing.groups.tolist()
        return f"{packing.count} sequences of {offsets[-1]} tokens in all (digest {digest((offsets, groups)):x})"

    return None if packing is None else packing.cached("summary", build)
