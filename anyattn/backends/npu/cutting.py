"""Cuts a call into launches within the fused operator's limits, and leaves out the queries that its band blinds."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.call import Call

MAX_SEQUENCES = 1024
MAX_TOKENS = 2**20
MAX_MASK_ELEMENTS = 2**28  # the operator broadcasts no mask over queries, so a key mask is spread a strip at a time

_GIVEN_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = 0, 2, 3, 4
_ALLOW_BLIND_ROWS = 2


class Launch(NamedTuple):
    """One run of the operator. The indices select tokens, dense or packed."""

    queries: Any
    keys: Any
    options: dict[str, Any]
    blind: Tensor | None = None  # bool [B or 1, rows, H or 1]: queries from which a mask hides every key
    places: Tensor | None = None  # packed, [tokens, H]: each query's row in the flattened softmax statistics


class _Span(NamedTuple):
    q_start: int
    q_end: int
    k_start: int
    k_end: int


def launches(call: Call) -> Iterator[Launch]:
    packing, kv_packing = call.packing, call.kv_packing
    if packing is not None and kv_packing is not None:
        key = "npu", call.left, call.right, call.top_left, call.deterministic, call.q.shape[1]

        def build() -> list[Launch]:
            return list(_packed(call, packing.host_offsets, kv_packing.host_offsets))

        yield from packing.cached(key, build) if packing is kv_packing else build()
    elif call.mask is not None:
        yield from _masked(call, call.mask)
    else:
        span = _seeing(call, _Span(0, call.q.shape[1], 0, call.k.shape[1]))
        options = {"input_layout": "BSND", **_band(call, span.q_end, span.k_end)}
        yield Launch((slice(None), slice(span.q_start, None)), slice(None), options)


def _seeing(call: Call, span: _Span) -> _Span:
    """Without the first queries, whose band ends before the first key. The last query keeps the diagonal."""
    if call.right is None or call.top_left:
        return span
    return span._replace(q_start=max(span.q_start, span.q_end - (span.k_end - span.k_start) - call.right))


@functools.cache
def _compressed_mask(device: torch.device) -> Tensor:
    """The causal and band modes need this whatever the lengths. Without it they silently attend to every key."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def _band(call: Call, q_length: int, k_length: int) -> dict[str, Any]:
    if call.left is None and call.right is None:
        return {}
    mask = _compressed_mask(call.q.device)
    if call.left is None and call.right == 0:
        return {"atten_mask": mask, "sparse_mode": _TOP_LEFT if call.top_left else _BOTTOM_RIGHT}
    left = k_length if call.left is None else min(call.left, k_length)
    right = q_length if call.right is None else min(call.right, q_length)
    return {"atten_mask": mask, "sparse_mode": _BAND, "pre_tockens": left, "next_tockens": right}


def _masked(call: Call, mask: Tensor) -> Iterator[Launch]:
    (batch, q_length), k_length = call.q.shape[:2], call.k.shape[1]
    mask = mask.expand(batch if mask.shape[1] > 1 else -1, -1, q_length, k_length)
    step = max(1, MAX_MASK_ELEMENTS // (mask.shape[0] * mask.shape[1] * k_length))
    keys = torch.arange(k_length, device=mask.device)
    for start in range(0, q_length, step):
        rows = slice(start, min(start + step, q_length))
        hidden = ~mask[:, :, rows]
        diagonal = torch.arange(rows.start, rows.stop, device=mask.device)[:, None]
        diagonal += 0 if call.top_left else k_length - q_length
        if call.left is not None:
            hidden |= keys < diagonal - call.left
        if call.right is not None:
            hidden |= keys > diagonal + call.right
        options = {"atten_mask": hidden.contiguous(), "sparse_mode": _GIVEN_MASK, "inner_precise": _ALLOW_BLIND_ROWS}
        yield Launch((slice(None), rows), slice(None), {"input_layout": "BSND", **options}, hidden.all(3).mT)


def _packed(call: Call, q_offsets: list[int], k_offsets: list[int]) -> Iterator[Launch]:
    run: list[_Span] = []
    for bounds in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:]):
        span = _seeing(call, _Span(*bounds))
        if span.q_start >= span.q_end or span.k_start == span.k_end:
            continue
        if run and (call.deterministic or not _can_join(run, span)):  # a sequence's bits may depend on its neighbours
            yield _joined(call, run)
            run = []
        run.append(span)
    if run:
        yield _joined(call, run)


def _can_join(run: list[_Span], span: _Span) -> bool:
    first, last = run[0], run[-1]
    adjacent = (last.q_end, last.k_end) == (span.q_start, span.k_start)
    tokens = max(span.q_end - first.q_start, span.k_end - first.k_start)
    return adjacent and len(run) < MAX_SEQUENCES and tokens <= MAX_TOKENS


def _joined(call: Call, run: list[_Span]) -> Launch:
    q_lengths, k_lengths = [s.q_end - s.q_start for s in run], [s.k_end - s.k_start for s in run]
    options = {
        "input_layout": "TND",
        "actual_seq_qlen": list(itertools.accumulate(q_lengths)),
        "actual_seq_kvlen": list(itertools.accumulate(k_lengths)),
        **_band(call, max(q_lengths), max(k_lengths)),
    }
    queries, keys = slice(run[0].q_start, run[-1].q_end), slice(run[0].k_start, run[-1].k_end)
    return Launch(queries, keys, options, places=_places(q_lengths, call.q.shape[1]).to(call.q.device))


def _places(lengths: list[int], heads: int) -> Tensor:
    """Despite their shape, packed statistics hold one `[H, length]` block for each sequence, in order."""
    counts = torch.tensor(lengths, device="cpu")
    length, start = (x.repeat_interleave(counts)[:, None] for x in (counts, counts.cumsum(0) - counts))
    token, head = torch.arange(sum(lengths), device="cpu")[:, None], torch.arange(heads, device="cpu")
    return start * heads + head * length + token - start
