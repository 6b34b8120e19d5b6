"""Cuts a call into pieces that an operator with only an additive mask and a top-left causal flag can run."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.reference.blocks import Block, blocks
from anyattn.backends.reference.formula import broadcast_part, given_mask
from anyattn.core.call import Call

ALL = slice(None)
EVERYTHING = (ALL, ALL)

_SHORT = 192  # a causal sequence up to this long gains nothing from strips
_LONG = 1536  # and from this length the CPU operator's own causal blocks waste less than strips do
GATHERED = 8192  # elements of q in a sequence that costs less to copy than to call the operator for
_WORTH_CROPPING = 2**17  # scores in one batch row of a piece


class Piece(NamedTuple):
    """Queries with all the keys that they may see. Both index the first two axes of `[B or 1, S, H, D]`."""

    queries: tuple[Any, Any]
    keys: tuple[Any, Any]
    causal: bool = False
    mask: Tensor | None = None  # additive; it broadcasts to [b, H, rows, keys]
    seen: Tensor | None = None  # [b or 1, H or 1, keys or 1]: the keys that `Call.mask` shows to any of the queries
    own_keys: bool = False  # no other piece reads these keys


def pieces(call: Call, dtype: torch.dtype) -> Iterator[Piece]:
    """Queries that see no key may be left out. The masks have this dtype."""
    packing, kv_packing = call.packing, call.kv_packing
    if call.neighborhood is not None or call.alibi_slopes is not None or call.block_mask is not None:
        return _strips(call, dtype)
    if kv_packing is None:
        return _dense(call, dtype)
    if packing is None or kv_packing.groups is not None or kv_packing.starts is not None:
        return _strips(call, dtype)
    return _sequences(call, packing.host_offsets, kv_packing.host_offsets, dtype)


def _whole(call: Call, q_length: int, k_length: int, dtype: torch.dtype) -> tuple[bool, Tensor | None] | None:
    """The causal flag and the mask with which a sequence is one piece, or None if it needs strips."""
    shift = 0 if call.top_left else k_length - q_length
    if call.left is not None and call.left < q_length - 1 + shift:
        return None
    if call.right is None or call.right + shift >= k_length - 1:
        return False, None
    if call.right + shift != 0:
        return None
    grouped = call.q.shape[-2] != call.k.shape[-2]
    if not call.q.is_cpu or (q_length >= _LONG and not grouped and call.softcap is None):
        return True, None
    if max(q_length, k_length) <= _SHORT:
        return False, triangle(dtype, _SHORT)[..., :q_length, :k_length]
    return None


@functools.cache
def triangle(dtype: torch.dtype, size: int) -> Tensor:
    """The additive causal mask `[1, 1, size, size]`, on the CPU."""
    return torch.full((1, 1, size, size), -math.inf, dtype=dtype, device="cpu").triu(1)


def _dense(call: Call, dtype: torch.dtype) -> Iterator[Piece]:
    whole = None if call.mask is not None else _whole(call, call.q.shape[1], call.k.shape[1], dtype)
    if whole is not None and call.bias is None:
        yield Piece(EVERYTHING, EVERYTHING, *whole, own_keys=True)
    elif whole == (False, None) and call.bias is not None and call.bias.dtype == dtype and _is_usable(call, call.bias):
        yield Piece(EVERYTHING, EVERYTHING, mask=call.bias, own_keys=True)
    else:
        yield from _strips(call, dtype)


def _is_usable(call: Call, bias: Tensor) -> bool:
    """Whether the operator reads this bias where it is, however large."""
    return bias.is_cpu and bias.stride(3) == 1 and bias.shape[3] > 1 and call.q.shape[2] == call.k.shape[2]


def _sequences(call: Call, q_offsets: list[int], k_offsets: list[int], dtype: torch.dtype) -> Iterator[Piece]:
    """Packed sequences, never padded. Small ones of equal lengths make one batch."""
    by_lengths: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for q_start, q_end, k_start, k_end in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:]):
        if q_end > q_start and k_end > k_start:
            by_lengths.setdefault((q_end - q_start, k_end - k_start), []).append((q_start, k_start))
    width = call.q.shape[1] * call.q.shape[2]
    for (q_length, k_length), starts in by_lengths.items():
        whole = _whole(call, q_length, k_length, dtype)
        if whole and len(starts) > 2 and max(q_length, k_length) * width <= GATHERED and not call.deterministic:
            q_starts, k_starts = torch.tensor(starts, device=call.q.device).split(1, 1)
            rows, keys = (torch.arange(length, device=call.q.device) for length in (q_length, k_length))
            yield Piece((0, q_starts + rows), (0, k_starts + keys), *whole, own_keys=True)
            continue
        for q_start, k_start in starts:
            rows_at, keys_at = slice(q_start, q_start + q_length), slice(k_start, k_start + k_length)
            if whole:
                yield Piece((ALL, rows_at), (ALL, keys_at), *whole, own_keys=True)
                continue
            alone = call._replace(q=call.q[None, rows_at], k=call.k[None, keys_at], packing=None, kv_packing=None)
            for piece in _strips(alone, dtype):
                queries, seen_keys = _within(rows_at, piece.queries[1]), _within(keys_at, piece.keys[1])
                yield piece._replace(queries=(ALL, queries), keys=(ALL, seen_keys))


def _within(outer: slice, inner: slice) -> slice:
    return slice(outer.start + inner.start, outer.start + inner.stop)


def _blocks(call: Call) -> Iterator[Block]:
    grid = None if call.block_mask is None else call.block_mask.grid
    per_head = call.alibi_slopes is not None or any(
        x is not None and x.shape[1] > 1 for x in (call.mask, call.bias, grid)
    )
    # Blocks are sized for scores of every head. Only masks are stored here, and most are shared between heads.
    heads = -(-call.q.shape[-2] // 8) if per_head else 1
    return blocks(call._replace(q=call.q[..., :heads, :]))


def _strips(call: Call, dtype: torch.dtype) -> Iterator[Piece]:
    for block in _blocks(call):
        mask = given_mask(call, block)
        if mask is None:
            yield Piece(block.queries, block.keys, mask=_additive(call, block, block.visible, dtype))
        elif _is_worth_cropping(call, mask, *(span.stop - span.start for span in (block.queries[1], block.keys[1]))):
            yield from _cropped(call, block, mask, dtype)
        else:
            additive = _additive(call, block, mask if block.visible is None else mask & block.visible, dtype)
            yield Piece(block.queries, block.keys, mask=additive, seen=_seen(mask))


def _is_worth_cropping(call: Call, mask: Tensor, rows: int, keys: int) -> bool:
    return mask.is_cpu and mask.shape[3] > 1 and not call.bias_grad and call.q.shape[2] * rows * keys >= _WORTH_CROPPING


def _seen(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).amax(2).bool()  # many times faster than `any`


def shown_share(call: Call) -> float:
    """About what share of a dense call's scores is left once its pieces are cropped to `call.mask`."""
    mask = call.mask
    if mask is None or call.right is not None or not _is_worth_cropping(call, mask, call.q.shape[1], call.k.shape[1]):
        return 1.0
    shares = [_seen(given_mask(call, block)).any(1).float().mean() for block in _blocks(call)]  # type: ignore[arg-type]
    return float(sum(shares)) / len(shares)


def _cropped(call: Call, block: Block, mask: Tensor, dtype: torch.dtype) -> Iterator[Piece]:
    """Each batch row of a dense block, with only the keys that its mask shows."""
    first, span = block.sequences.start, block.keys[1]
    for row, own in enumerate(mask.split(1), first):
        batch = block.sequences if len(mask) == 1 else slice(row, row + 1)
        seen = _seen(own)
        shown = seen[0].any(0).nonzero()[:, 0]
        if len(shown) == 0:
            continue
        low, high = int(shown[0]), int(shown[-1]) + 1
        # Gathering the keys pays only where it drops many.
        columns: Any = shown if len(shown) < 0.75 * (high - low) else slice(low, high)
        visible = (own if block.visible is None else own & block.visible)[..., columns]
        everything = bool(visible.view(torch.uint8).amin())
        additive = _additive(call, block._replace(sequences=batch), None if everything else visible, dtype, columns)
        keys = _within(span, columns) if isinstance(columns, slice) else columns + span.start
        seen = seen[..., columns]
        yield Piece((batch, block.queries[1]), (batch, keys), mask=additive, seen=None if seen.all() else seen)


def _additive(
    call: Call, block: Block, visible: Tensor | None, dtype: torch.dtype, columns: Any = ALL
) -> Tensor | None:
    """Bias, ALiBi and `visible` as one mask. `visible` is cut to `columns` already."""
    total = None
    if call.bias is not None:
        total = broadcast_part(call.bias, block)
        total = (total if total.shape[3] == 1 else total[..., columns]).to(dtype)
    if call.alibi_slopes is not None and block.distance is not None:
        slopes = call.alibi_slopes if len(call.alibi_slopes) == 1 else call.alibi_slopes[block.sequences]
        alibi = -slopes.to(dtype)[:, :, None, None] * block.distance[:, columns].abs().to(dtype)
        total = alibi if total is None else total + alibi
    if visible is None:
        return total
    zero = torch.zeros((1, 1, 1, 1), dtype=dtype, device=visible.device)
    return torch.where(visible, zero if total is None else total, -math.inf)
