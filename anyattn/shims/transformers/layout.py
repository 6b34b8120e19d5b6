"""Turns a forward's mask, position ids, offsets or packing into the arguments that all its layers pass on."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyattn.backends.triton import backend as triton
from anyattn.core.integers import on_host, require
from anyattn.core.packing import Packing
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.documents import (
    chunked,
    first_tokens,
    fitting_ids,
    has_gaps,
    restarts,
    same_document,
    within_rows,
)
from anyattn.shims.transformers.host import Host, must_not_sync, read
from anyattn.shims.transformers.mask import Plan
from anyattn.shims.transformers.stated import Marks

# Up to these lengths, masking the padding costs less than moving the tokens. Our kernels skip masked keys.
SHORT_ROW, SHORT_KERNEL_ROW = 64, 1024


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
    """With a host, the flags are read there; without one they stay on the device, and nothing branches on them."""
    batch, q_length = q.shape[:2]
    causal, reach, chunk, _ = plan.pattern
    square = q_length == kv_length and not plan.past
    ids = fitting_ids(marks.position_ids, batch, q_length) if plan.decoder and square else None
    marks = Marks(marks.packing, marks.cu_q, marks.cu_k, ids)
    is_stated = marks.packing is not None or marks.cu_q is not None
    # Queries after cached tokens, and an encoder's padded ones in a window, need their keys where they are.
    unpad = not dense and not plan.pooled and q_length > 1 and (square if causal else reach is None)
    unpad = unpad and (host is None or kv_length > (SHORT_KERNEL_ROW if triton.serves(q.device) else SHORT_ROW))
    unmarked = not is_stated and ids is None and plan.starts is None and chunk is None
    if unmarked and (plan.keep is None or not unpad):
        return _dense(plan, plan.keep, None, kv_length, q.device)

    if is_stated:
        packings, keep, starts = stated.resolve(plan, marks, q, kv_length, dense or chunk is not None, host)
        if packings is not None:
            return Layout(None, *packings)
    else:
        keep, starts, ids = read(host, q.device, plan.keep, plan.starts, ids)
        keep = None if keep is None else keep[:, :kv_length]
        starts = restarts(ids, keep, batch) if starts is None and ids is not None else starts
    if chunk is not None:
        nowhere = torch.zeros((batch, q_length), dtype=torch.bool, device=q.device if host is None else "cpu")
        starts = chunked(nowhere if starts is None else starts, keep, chunk)
    if starts is not None:
        only_at_the_left = host is not None and not starts[:, 1:].any()  # as in every right-padded batch
        starts = None if only_at_the_left else within_rows(starts, keep)
    if host is not None:
        keep = None if keep is None or keep.all() else keep
        starts = None if starts is None or not starts.any() else starts

    if keep is not None and reach is not None and (host is None or not causal or has_gaps(keep)):
        dense = True  # unpadding would close a gap, and so widen the window
        if host is None and starts is not None and not is_stated:
            require(~starts, "a traced sliding window cannot take both attention_mask and position_ids that restart")
            starts = None
    if dense or (starts is None and (keep is None or not unpad)):
        return _dense(plan, keep, starts, kv_length, q.device)
    return _packed(keep, starts, causal, q, host)


def _dense(plan: Plan, keep: Tensor | None, starts: Tensor | None, kv_length: int, device: torch.device) -> Layout:
    mask = None if plan.evaluated is None else plan.evaluated.to(device)
    if keep is not None:
        keys = keep.to(device, non_blocking=True)[:, None, None, :kv_length]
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
