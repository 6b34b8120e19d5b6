"""Cuts a call into blocks of queries, each with all the keys that it may see."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.compat.scopes import without_transforms
from anyattn.core.call import Call
from anyattn.core.neighborhood import Neighborhood

_ALL = slice(None)
_BAND_ROWS = 128  # taller blocks would mostly compute what a causal mask or a window hides
_FEWEST_ROWS = 16
_MASK_BLOCK = 64


class Block(NamedTuple):
    """`queries` and `keys` index the first two axes of rank-4 tensors: a packed tensor gets a batch of one."""

    queries: tuple[Any, Any]
    keys: tuple[Any, Any]
    sequences: slice
    distance: Tensor | None = None  # [queries, keys]: a key's position less the query's diagonal, if any option asks
    visible: Tensor | None = None  # [queries, keys]


def blocks(call: Call) -> Iterator[Block]:
    """Queries that see no key may be left out."""
    if call.neighborhood is not None:
        return _neighborhood(call)
    return _dense(call) if call.kv_packing is None else _packed(call)


def _budget(call: Call) -> int:
    """Scores per head in a block: a CPU wants them in cache, an accelerator wants few launches."""
    return max(1, (2**20 if call.q.is_cpu else 2**25) // call.q.shape[-2])


def _strips(call: Call, q_length: int, k_length: int, before: int = 0) -> Iterator[tuple[slice, slice, Any, Any]]:
    """Rows, keys, distance and visibility within one sequence, whose first query has position `before`."""
    left, right, device = call.left, call.right, call.q.device
    shift = before if call.top_left else k_length - q_length
    reach = k_length if left is None or right is None else min(k_length, left + right + _BAND_ROWS)
    rows = max(_FEWEST_ROWS, _budget(call) // max(reach, 1))
    if left is not None or right is not None:
        rows = min(rows, _BAND_ROWS if call.q.is_cpu else 8 * _BAND_ROWS)
    for first in range(0, q_length, rows):
        end = min(first + rows, q_length)
        low = 0 if left is None else max(0, first + shift - left)
        high = k_length if right is None else min(k_length, end + shift + right)
        if high <= low:
            continue
        distance = visible = None
        if left is not None or right is not None or call.alibi_slopes is not None:
            diagonal = torch.arange(first + shift, end + shift, device=device, dtype=torch.int32)
            distance = torch.arange(low, high, device=device, dtype=torch.int32) - diagonal[:, None]
            if left is not None:
                visible = distance >= -left
            if right is not None:
                visible = distance <= right if visible is None else visible & (distance <= right)
        yield slice(first, end), slice(low, high), distance, visible


def _batches(call: Call, scores: int) -> Iterator[slice]:
    step = max(1, _budget(call) // scores)
    return (slice(first, first + step) for first in range(0, call.q.shape[0], step))


def _dense(call: Call) -> Iterator[Block]:
    for rows, keys, distance, visible in _strips(call, call.q.shape[1], call.k.shape[1]):
        for batch in _batches(call, (rows.stop - rows.start) * (keys.stop - keys.start)):
            yield Block((batch, rows), (batch, keys), batch, distance, visible)


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _packed(call: Call) -> Iterator[Block]:
    packing, kv_packing = call.packing, call.kv_packing
    assert kv_packing is not None
    k_offsets = kv_packing.host_offsets
    q_offsets = None if packing is None else packing.host_offsets
    groups, starts = (
        None if values is None else kv_packing.cached(name, values.tolist)
        for name, values in (("host_groups", kv_packing.groups), ("host_starts", kv_packing.starts))
    )
    for index in range(kv_packing.count):
        own = slice(index, index + 1)
        q_row = own if q_offsets is None else _ALL
        q_start, q_end = (0, call.q.shape[1]) if q_offsets is None else q_offsets[index : index + 2]
        prompt_start, prompt, _ = (0, 0, 0) if groups is None else groups[index]
        k_start = k_offsets[index] if starts is None else starts[index]
        k_length = prompt + k_offsets[index + 1] - k_offsets[index]
        for rows, span, distance, visible in _strips(call, q_end - q_start, k_length, prompt):
            keys: tuple[Any, Any] = (_ALL if starts is None else own, _moved(span, k_start))
            if prompt or kv_packing.block_table is not None:
                at = torch.arange(span.start, span.stop, device=call.q.device)
                if kv_packing.block_table is None:
                    keys = _ALL, torch.where(at < prompt, at + prompt_start, at + (k_start - prompt))
                else:
                    at, page_size = at[None] + k_start, call.k.shape[1]
                    keys = kv_packing.block_table[index][at // page_size].long(), at % page_size
            yield Block((q_row, _moved(rows, q_start)), keys, own, distance, visible)


def _neighborhood(call: Call) -> Iterator[Block]:
    assert call.neighborhood is not None
    for block in neighbors(call.neighborhood):
        queries, keys, visible = (x.to(call.q.device) for x in block)
        for batch in _batches(call, max(visible.numel(), 1)):
            yield Block((batch, queries), (batch, keys), batch, None, visible)


def neighbors(neighborhood: Neighborhood) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each block's queries, the keys that any of them sees, and bool `[queries, keys]`; all on the CPU."""
    layout = neighborhood.layout(_MASK_BLOCK, torch.device("cpu"))
    slots = torch.arange(len(layout.tokens), device="cpu").view(-1, _MASK_BLOCK)
    with without_transforms():  # the lists are data, whatever transform is running
        key_lists = layout.key_lists.tolist()
    for own, (full, partial, *listed) in zip(slots, key_lists):
        rows, keys = own[layout.tokens[own] >= 0], slots[listed[: full + partial]].flatten()
        code = layout.code[keys]
        fields = (code + layout.lower[rows, None]) & (layout.upper[rows, None] - code)
        visible = fields & layout.guard == layout.guard
        seen = visible.any(0)
        yield layout.tokens[rows].long(), layout.tokens[keys[seen]].long(), visible[:, seen]
