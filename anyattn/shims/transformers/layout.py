"""Turns a forward's mask, position ids, offsets or packing into the arguments that all its layers pass on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.integers import on_host, require
from anyattn.core.packing import Packing
from anyattn.shims.transformers.documents import (
    chunked,
    first_tokens,
    fitting_ids,
    has_gaps,
    restarts,
    same_document,
    within_rows,
)
from anyattn.shims.transformers.host import Host, must_not_sync
from anyattn.shims.transformers.mask import Plan


class Marks(NamedTuple):
    """What a layer's keywords say about documents. The first that is given decides."""

    packing: Packing | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    position_ids: Tensor | None


class Layout(NamedTuple):
    """A dense call, with `mask`; or a packed one, whose tokens `q_rows` and `k_rows` pick (None: all of them)."""

    mask: Tensor | None = None
    packing: Packing | None = None
    kv_packing: Packing | None = None
    q_rows: Packing | None = None
    k_rows: Packing | None = None


def layout_for(plan: Plan, marks: Marks, q: Tensor, kv_length: int, dense: bool) -> Layout:
    """The layout, worked out by the first layer that asks. `dense` rules out a packed call."""
    if must_not_sync(q):
        return _work_out(plan, marks, q, kv_length, dense, None)
    host = plan.host = plan.host or Host()
    host.open = False
    key = (*map(id, marks), dense, q.device)
    if plan.layout is None or plan.layout[0] != key:
        plan.layout = key, _work_out(plan, marks, q, kv_length, dense, host), marks
    return plan.layout[1]


def _work_out(plan: Plan, marks: Marks, q: Tensor, kv_length: int, dense: bool, host: Host | None) -> Layout:
    batch, q_length = q.shape[:2]
    causal, reach, chunk, _ = plan.pattern
    keep = None if plan.keep is None else plan.keep[:, :kv_length]
    square = q_length == kv_length and not plan.past
    ids = fitting_ids(marks.position_ids, batch, q_length) if plan.decoder and square else None
    stated = marks.packing is not None or marks.cu_q is not None
    documents = stated or ids is not None or plan.starts is not None or chunk is not None
    worth_unpadding = keep is not None and not dense and q_length > 1 and (square if causal else reach is None)
    if not documents and not worth_unpadding:
        return _dense(plan, keep, None, q.device)

    starts, cu_q, cu_k, rows, flags = plan.starts, marks.cu_q, marks.cu_k, None, None
    if marks.packing is not None and is_padded(marks.packing, batch, q_length):
        rows = marks.packing.padded_maps(q_length)[1] >= 0
    elif marks.packing is not None and (dense or chunk is not None or keep is not None):
        flags = marks.packing.positions(batch * q_length) == 0
    padding = plan.keep
    checked_here = marks.packing is None or (marks.packing.groups is not None and marks.packing.cu_seqlens.is_cpu)
    if host is not None and (checked_here or rows is not None or flags is not None):
        padding, starts, cu_q, cu_k, ids, rows, flags = host.read(
            q.device, padding, starts, cu_q, cu_k, ids, rows, flags
        )
    padding = None if padding is None else padding[:, :kv_length]
    if stated:
        packing, kv_packing = (marks.packing,) * 2 if marks.packing is not None else _from_offsets(cu_q, cu_k, host)
        if plan.past or (marks.packing is not None and not square):
            raise ValueError(
                "packing and cu_seq_lens describe self attention with no cached tokens, "
                f"got {q_length} queries and {kv_length} keys"
            )
        if rows is not None:
            rows = rows if host is not None else rows.to(q.device)
            starts, padding = None, rows if padding is None else rows & padding
            keep = padding
        elif _suffices(plan, packing, kv_packing, padding, ids, q, kv_length, dense or chunk is not None):
            return Layout(None, packing.to(q.device), kv_packing.to(q.device))
        else:
            starts = (packing.positions(batch * q_length) == 0 if flags is None else flags).view(batch, q_length)
            starts = starts if host is not None else starts.to(q.device)
    elif starts is None and ids is not None:
        starts = restarts(ids, padding, batch)
    if chunk is not None:
        nowhere = torch.zeros((batch, q_length), dtype=torch.bool, device=q.device if host is None else "cpu")
        starts = chunked(nowhere if starts is None else starts, padding, chunk)

    inner = None if starts is None else within_rows(starts, padding)
    if host is not None:
        padding = None if padding is None or padding.all() else padding
        inner = None if inner is None or not inner.any() else inner
    if dense or (padding is None and inner is None) or (plan.pooled and padding is not None):
        return _dense(plan, None if padding is None else keep, inner, q.device)
    if reach is not None and padding is not None:
        # Unpadding would close a gap and so widen the window; and an encoder's padded queries must see their keys.
        if host is None and inner is not None and not stated:
            require(~inner, "a traced sliding window cannot take both attention_mask and position_ids that restart")
            inner = None
        if host is None or not causal or has_gaps(padding):
            return _dense(plan, keep, inner, q.device)
    return _packed(padding, inner, causal, q, host)


def _dense(plan: Plan, keep: Tensor | None, starts: Tensor | None, device: torch.device) -> Layout:
    mask = None if plan.evaluated is None else plan.evaluated.to(device)
    if keep is not None:
        keys = keep.to(device, non_blocking=True)[:, None, None]
        mask = keys if mask is None else mask & keys
    if starts is not None:
        together = same_document(starts.to(device, non_blocking=True))
        mask = together if mask is None else mask & together
    return Layout(mask)


def _packed(keep: Tensor | None, starts: Tensor | None, causal: bool, q: Tensor, host: Host | None) -> Layout:
    if host is None:
        return _build_packed(keep, starts, causal, q)
    key = causal, q.shape[:2], q.device
    for known_keep, known_starts, layout in host.packings.setdefault(key, []):
        if _same(keep, known_keep) and _same(starts, known_starts):
            return layout
    layout = _build_packed(keep, starts, causal, q)
    host.packings[key].append((keep, starts, layout))
    return layout


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _build_packed(keep: Tensor | None, starts: Tensor | None, causal: bool, q: Tensor) -> Layout:
    """From host flags the packings have exact sizes; from traced ones, the largest possible."""
    batch, q_length = q.shape[:2]
    rows = None if keep is None else Packing.from_mask(keep, None if on_host(keep) else keep.numel()).to(q.device)
    if starts is None:
        if causal:
            return Layout(None, rows, rows, rows, rows)
        # This may be cross attention, even at equal lengths, so the mask says nothing about the queries.
        offsets = torch.arange(batch + 1, device="cpu" if keep is None else keep.device) * q_length
        return Layout(None, Packing.from_cu_seqlens(offsets).to(q.device), rows, None, rows)
    real = torch.ones_like(starts) if keep is None else keep
    first, before = (starts | first_tokens(real)).flatten(), real.flatten().cumsum(0) - 1
    total = before[-1:] + 1
    offsets = before[first] if on_host(first) else torch.where(first, before, total).sort().values
    packing = Packing.from_cu_seqlens(torch.cat([offsets, total])).to(q.device)
    return Layout(None, packing, packing, rows, rows)


def _from_offsets(cu_q: Any, cu_k: Any, host: Host | None) -> tuple[Packing, Packing]:
    """The queries' and the keys' packing; one object if they are known to be equal."""
    known = {} if host is None else host.packings

    def packing(offsets: Tensor) -> Packing:
        key = offsets is cu_q if host is None else tuple(offsets.tolist())
        if key not in known:
            known[key] = Packing.from_cu_seqlens(offsets if host is None else offsets.clone())
        return known[key]

    return packing(cu_q), packing(cu_k)


def is_padded(packing: Packing, batch: int, length: int) -> bool:
    """Whether `packing` has one sequence for each row of a padded `[batch, length]`."""
    return packing.groups is None and packing.count == batch and packing.padded_maps(length)[1].shape[1] == length


def _suffices(
    plan: Plan,
    packing: Packing,
    kv_packing: Packing,
    keep: Tensor | None,
    ids: Tensor | None,
    q: Tensor,
    kv_length: int,
    dense: bool,
) -> bool:
    """Checks the caller's packings. They do not suffice if they have to be merged with a mask first."""
    batch, length = q.shape[:2]
    for one, tokens in ((packing, batch * length), (kv_packing, batch * kv_length)):
        end = one.cu_seqlens[-1]
        may_trail = plan.decoder and batch == 1  # a vision tower that is handed the text's offsets must not pass
        require(end <= tokens if may_trail else end == tokens, "packing or cu_seq_lens must end at the last token", end)
    if packing.groups is None and (dense or (keep is not None and not (on_host(keep) and keep.all()))):
        if length != kv_length:
            raise ValueError("cu_seq_lens cannot be combined with a mask or a bias in cross attention")
        if packing is not kv_packing:
            message = "cu_seq_lens_q and cu_seq_lens_k must be equal beside a mask or a bias"
            require(packing.positions(batch * length) == kv_packing.positions(batch * length), message)
        return False
    if dense:
        raise ValueError(
            "a packing from from_groups cannot be combined with a custom mask, a position bias or chunked attention"
        )
    if packing.groups is not None:
        inside = torch.arange(batch * length, device=packing.device) < packing.cu_seqlens[-1]
        if keep is not None:
            hidden = ~keep.flatten().to(inside.device, non_blocking=not inside.is_cpu)
            require(~(inside & hidden), "attention_mask must not hide a token of a packing from from_groups")
        if ids is not None:
            given = ids.expand(batch, length).flatten().to(inside.device, non_blocking=not inside.is_cpu)
            offset = given - packing.positions(batch * length)
            require(~inside | (offset == offset[0]), "position_ids must follow packing.position_ids on groups", given)
    return True
