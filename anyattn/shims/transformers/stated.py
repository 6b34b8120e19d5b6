"""Documents that the caller states, as a `Packing` or as offsets, checked against the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.integers import on_host, require
from anyattn.core.packing import Packing
from anyattn.shims.transformers.host import Host, read
from anyattn.shims.transformers.mask import Plan


class Marks(NamedTuple):
    """What a layer's keywords say about documents. The first that is given decides."""

    packing: Packing | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    position_ids: Tensor | None


def is_padded(packing: Packing, batch: int, length: int) -> bool:
    """Whether `packing` has one sequence for each row of a padded `[batch, length]`."""
    return packing.groups is None and packing.count == batch and packing.padded_maps(length)[1].shape[1] == length


def resolve(
    plan: Plan, marks: Marks, q: Tensor, kv_length: int, as_flags: bool, host: Host | None
) -> tuple[tuple[Packing, Packing] | None, Tensor | None, Tensor | None]:
    """The queries' and keys' packings, where they say everything; otherwise None, and `keep` and `starts` flags."""
    (batch, length), packing = q.shape[:2], marks.packing
    if plan.past or (packing is not None and length != kv_length):
        raise ValueError(
            "packing and cu_seq_lens describe self attention with no cached tokens, "
            f"got {length} queries and {kv_length} keys"
        )
    if packing is not None and is_padded(packing, batch, length):
        keep, rows = read(host, q.device, plan.keep, packing.padded_maps(length)[1] >= 0)
        return None, rows if keep is None else rows & keep[:, :length], None
    if packing is not None and packing.groups is not None:
        if as_flags:
            raise ValueError(
                "a packing from from_groups cannot be combined with a custom mask, a position bias or chunked attention"
            )
        _check_end(packing, plan, batch, length)
        _check_groups(packing, plan.keep, marks.position_ids, q, host)
        return _on(q.device, packing, packing), None, None

    if packing is None:
        keep, cu_q, cu_k = read(host, q.device, plan.keep, marks.cu_q, marks.cu_k)
        (packing, kv_packing), starts = _from_offsets(cu_q, cu_k, host), None
    else:
        starts = packing.positions(batch * length) == 0 if as_flags or plan.keep is not None else None
        kv_packing, (keep, starts) = packing, read(host, q.device, plan.keep, starts)
    _check_end(packing, plan, batch, length)
    _check_end(kv_packing, plan, batch, kv_length)
    keep = None if keep is None else keep[:, :kv_length]
    if not as_flags and (keep is None or (on_host(keep) and keep.all())):
        return _on(q.device, packing, kv_packing), None, None
    if length != kv_length:
        raise ValueError("cu_seq_lens cannot be combined with a mask or a bias in cross attention")
    if packing is not kv_packing:
        same = packing.positions(batch * length) == kv_packing.positions(batch * length)
        require(same, "cu_seq_lens_q and cu_seq_lens_k must be equal beside a mask or a bias")
    if starts is None:
        (starts,) = read(host, q.device, packing.positions(batch * length) == 0)
    return None, keep, starts.view(batch, length)


def _on(device: torch.device, packing: Packing, kv_packing: Packing) -> tuple[Packing, Packing]:
    """One packing stays one object, though a traced `to` makes a new copy each time."""
    moved = packing.to(device)
    return moved, moved if kv_packing is packing else kv_packing.to(device)


def _from_offsets(cu_q: Any, cu_k: Any, host: Host | None) -> tuple[Packing, Packing]:
    """The queries' and the keys' packing; one object if they are known to be equal."""
    known = {} if host is None else host.packings

    def packing(offsets: Tensor) -> Packing:
        key = offsets is cu_q if host is None else tuple(offsets.tolist())
        if key not in known:
            known[key] = Packing.from_cu_seqlens(offsets if host is None else offsets.clone())
        return known[key]

    return packing(cu_q), packing(cu_k)


def _check_end(packing: Packing, plan: Plan, batch: int, length: int) -> None:
    end, tokens = packing.cu_seqlens[-1], batch * length
    may_trail = plan.decoder and batch == 1  # a vision tower that is handed the text's offsets must not pass
    require(end <= tokens if may_trail else end == tokens, "packing or cu_seq_lens must end at the last token", end)


def _check_groups(packing: Packing, keep: Tensor | None, ids: Tensor | None, q: Tensor, host: Host | None) -> None:
    batch, length = q.shape[:2]
    if host is None or not packing.cu_seqlens.is_cpu:  # the device checks, with no sync
        host, packing = None, packing.to(q.device)
    keep, ids = read(host, q.device, keep, ids)
    inside = torch.arange(batch * length, device=packing.device) < packing.cu_seqlens[-1]
    if keep is not None:
        kept = keep[:, :length].flatten()
        require(~inside | kept, "attention_mask must not hide a token of a packing from from_groups")
    if ids is not None:
        offset = ids.expand(batch, length).flatten() - packing.positions(batch * length)
        require(~inside | (offset == offset[0]), "position_ids must follow packing.position_ids on groups", ids)
