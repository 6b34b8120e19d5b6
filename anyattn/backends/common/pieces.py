"""Cuts a call into pieces that an operator with only an additive mask and a top-left causal flag can run."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.backends.reference.blocks import Block, blocks, host_starts, neighbors
from anyattn.backends.reference.formula import broadcast_part, given_mask
from anyattn.core.call import FAINT_LSE, Call
from anyattn.core.neighborhood import Neighborhood

Span = tuple[slice, slice]  # batch rows and tokens

ALL = slice(None)
EVERYTHING = (ALL, ALL)

SHORT = 160  # a sequence up to this long gains nothing from being cut
TRIANGLE = 512
_GATHERED = 8192  # elements of q in a sequence that costs less to copy than to call the operator for
_WORTH_CROPPING = 2**17  # scores in one batch row of a piece
_HIDING = torch.finfo(torch.float32).min / 2  # a bias this low leaves its key no weight beside an ordinary one


class Piece(NamedTuple):
    """Queries with all the keys that they may see. Both index the first two axes of `[B or 1, S, H, D]`."""

    queries: tuple[Any, Any]
    keys: tuple[Any, Any]
    causal: bool = False
    mask: Tensor | None = None  # additive; it broadcasts to [b, H, rows, keys]
    seen: Tensor | None = None  # [b or 1, H or 1, keys or 1]: the keys that `Call.mask` shows to any of the queries
    own_keys: bool = False  # no other piece reads these keys


class Operator(NamedTuple):
    """What the cuts depend on."""

    mask_dtype: torch.dtype
    prefers_flag: Callable[[Call, int], bool]  # whether a causal sequence this long runs best whole, under the flag


def pieces(call: Call, operator: Operator) -> Iterable[Piece]:
    """Queries that see no key may be left out."""
    packing, kv_packing, dtype = call.packing, call.kv_packing, operator.mask_dtype
    if piece := uncut(call, operator):
        return [piece]
    call = with_padding_as_mask(call)
    if any(x is not None for x in (call.mask, call.ranges, call.block_mask, call.alibi_slopes, call.neighborhood)):
        return _from_blocks(call, dtype)
    if call.bias is not None:
        whole = _is_read_in_place(call, call.bias, dtype)
        return [Piece(EVERYTHING, EVERYTHING, mask=call.bias, own_keys=True)] if whole else _from_blocks(call, dtype)
    if kv_packing is None:
        return _sequence(call, (ALL, slice(0, call.q.shape[1])), (ALL, slice(0, call.k.shape[1])), operator)
    if packing is not None and kv_packing.starts is None:
        return _packed(call, packing.host_offsets, kv_packing.host_offsets, operator)
    if packing is None and kv_packing.starts is not None and kv_packing.block_table is None:
        return _cached(call, host_starts(kv_packing), kv_packing.host_offsets, operator)
    return _from_blocks(call, dtype)


def uncut(call: Call, operator: Operator) -> Piece | None:
    """A dense call's only piece, if it has one that does not depend on any tensor's values."""
    others = call.kv_packing, call.mask, call.ranges, call.bias, call.block_mask, call.alibi_slopes
    if any(x is not None for x in others):
        return None
    if (near := call.neighborhood) is not None:
        fits = call.q.is_cpu and math.prod(near.grids[0]) == call.q.shape[1] <= SHORT
        return Piece(EVERYTHING, EVERYTHING, mask=_near(near, operator.mask_dtype)) if fits else None
    whole = _whole(call, call.q.shape[1], call.k.shape[1], operator)
    return whole and Piece(EVERYTHING, EVERYTHING, *whole, own_keys=True)


def with_padding_as_mask(call: Call) -> Call:
    """With a mask beside an additive one that hides many whole keys, so that its pieces can be cropped."""
    bias, others = call.bias, (call.left, call.right, call.mask, call.ranges, call.block_mask)
    if bias is None or bias.shape[2] > 1 or any(x is not None for x in others):
        return call
    if not _is_worth_cropping(call, bias, call.q.shape[1], call.k.shape[1]):
        return call
    hidden = bias.to(call.lse_dtype) < _HIDING
    # A row of nothing but such keys attends to them.
    return call._replace(mask=~hidden) if hidden.float().mean() > 0.1 and bias.amax(3).amin() > FAINT_LSE else call


def _is_read_in_place(call: Call, bias: Tensor, dtype: torch.dtype) -> bool:
    """Whether the operator takes this bias as it is, however large."""
    plain = call.left is None and call.right is None and call.q.shape[2] == call.k.shape[2]
    return plain and bias.is_cpu and bias.dtype == dtype and bias.stride(3) == 1 and bias.shape[3] > 1


def _whole(call: Call, q_length: int, k_length: int, operator: Operator) -> tuple[bool, Tensor | None] | None:
    """The causal flag and the mask with which a sequence is one piece, or None if it needs strips."""
    shift = 0 if call.top_left else k_length - q_length
    sees_first = call.left is None or call.left >= q_length - 1 + shift
    if sees_first and (call.right is None or call.right + shift >= k_length - 1):
        return False, None
    causal = sees_first and call.right == -shift
    if causal and operator.prefers_flag(call, q_length):
        return True, None
    if (causal or q_length == k_length) and call.q.is_cpu and max(q_length, k_length) <= SHORT:
        low = -SHORT if call.left is None or sees_first else -call.left
        high = SHORT if call.right is None else shift + call.right
        return False, band(low, high, SHORT, operator.mask_dtype)[..., :q_length, :k_length]
    return None


@functools.lru_cache(32)
def band(low: int, high: int, size: int, dtype: torch.dtype) -> Tensor:
    """The additive mask `[1, 1, size, size]` in which query `i` sees the keys from `i + low` to `i + high`."""
    return torch.ones((1, 1, size, size), dtype=dtype, device="cpu").triu_(low).tril_(high).log_()


@functools.cache
def triangle(dtype: torch.dtype) -> Tensor:
    """The additive causal mask `[TRIANGLE, TRIANGLE]`."""
    return band(-TRIANGLE, 0, TRIANGLE, dtype)[0, 0]


@functools.lru_cache(32)
def _near(neighborhood: Neighborhood, dtype: torch.dtype) -> Tensor:
    """The additive mask `[1, 1, tokens, tokens]` of a sample that fills the token axis."""
    shown = torch.zeros((math.prod(neighborhood.grids[0]),) * 2, dtype=torch.bool, device="cpu")
    for queries, keys, visible in neighbors(neighborhood):
        shown[queries[:, None], keys] = visible
    return shown.to(dtype).log_()[None, None]


def _sequence(call: Call, queries: Span, keys: Span, operator: Operator) -> Iterator[Piece]:
    """One sequence, whole or in strips along its band. The strips' masks are all views of one."""
    q_length, k_length = queries[1].stop - queries[1].start, keys[1].stop - keys[1].start
    if whole := _whole(call, q_length, k_length, operator):
        yield Piece(queries, keys, *whole, own_keys=True)
        return
    shift = 0 if call.top_left else k_length - q_length
    # Sides that reach past the sequence are cut to it.
    left = q_length - 1 + shift if call.left is None else min(call.left, q_length - 1 + shift)
    right = k_length - 1 - shift if call.right is None else min(call.right, k_length - 1 - shift)
    height = min(q_length, _strip_height(call, left + right))
    mask = call.q.new_full((height, left + right + height), -math.inf, dtype=operator.mask_dtype)
    mask.as_strided((height, left + right + 1), (mask.shape[1] + 1, 1)).zero_()
    for first in range(0, q_length, height):
        rows, origin = min(height, q_length - first), first + shift - left
        low, high = max(origin, 0), min(k_length, first + rows + shift + right)
        if low < high:
            yield Piece(
                (queries[0], _within(queries[1], slice(first, first + rows))),
                (keys[0], _within(keys[1], slice(low, high))),
                mask=mask[None, None, :rows, low - origin : high - origin],
            )


def _strip_height(call: Call, reach: int) -> int:
    """Taller strips run faster and compute more of what the band hides. Grouped heads make a strip taller for free."""
    if not call.q.is_cpu:
        return 1024
    grouped = call.q.shape[-2] >= 3 * max(call.k.shape[-2], torch.get_num_threads())  # each thread needs a head
    return (192 if reach > 1000 else 96) // (1 + grouped) * (1 + (reach > 4000))


def _packed(call: Call, q_offsets: list[int], k_offsets: list[int], operator: Operator) -> Iterator[Piece]:
    """Packed sequences, never padded. Small ones of equal lengths make one batch."""
    by_lengths: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for q_start, q_end, k_start, k_end in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:]):
        if q_end > q_start and k_end > k_start:
            by_lengths.setdefault((q_end - q_start, k_end - k_start), []).append((q_start, k_start))
    width = call.q.shape[1] * call.q.shape[2]
    for (q_length, k_length), starts in by_lengths.items():
        small = len(starts) > 2 and max(q_length, k_length) * width <= _GATHERED and not call.deterministic
        if small and (whole := _whole(call, q_length, k_length, operator)):
            q_starts, k_starts = torch.tensor(starts, device=call.q.device).split(1, 1)
            rows, keys = (torch.arange(length, device=call.q.device) for length in (q_length, k_length))
            yield Piece((0, q_starts + rows), (0, k_starts + keys), *whole, own_keys=True)
            continue
        for q_start, k_start in starts:
            spans = slice(q_start, q_start + q_length), slice(k_start, k_start + k_length)
            yield from _sequence(call, (ALL, spans[0]), (ALL, spans[1]), operator)


def _cached(call: Call, starts: list[int], offsets: list[int], operator: Operator) -> Iterator[Piece]:
    """Dense queries over a padded cache. Neighbouring rows that fill the same places make one batch."""
    first, rows = 0, slice(0, call.q.shape[1])
    places = (slice(start, start + end - begin) for start, begin, end in zip(starts, offsets, offsets[1:]))
    for keys, run in itertools.groupby(places):
        batch = slice(first, first := first + len(list(run)))
        if keys.stop > keys.start:
            yield from _sequence(call, (batch, rows), (batch, keys), operator)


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


def _from_blocks(call: Call, dtype: torch.dtype) -> Iterator[Piece]:
    for block in _blocks(call):
        mask = given_mask(call, block)
        if mask is None:
            yield Piece(*_spans(call, block), mask=_additive(call, block, block.visible, dtype))
        elif call.ranges is None and _is_worth_cropping(call, mask, *map(_length, (block.queries, block.keys))):
            yield from _cropped(call, block, mask, dtype)
        else:
            additive = _additive(call, block, mask if block.visible is None else mask & block.visible, dtype)
            yield Piece(*_spans(call, block), mask=additive, seen=_unless_all(_seen(mask)))


def _spans(call: Call, block: Block) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Its queries and keys. A piece of `EVERYTHING` has its results returned, where others' are copied."""
    spans = zip((*block.queries, *block.keys), (*call.q.shape[:2], *call.k.shape[:2]))
    whole = call.kv_packing is None and all(type(x) is slice and x.start == 0 and x.stop >= size for x, size in spans)
    return (EVERYTHING, EVERYTHING) if whole and call.q.is_cpu else (block.queries, block.keys)


def _length(span: Span) -> int:
    return span[1].stop - span[1].start


def _is_worth_cropping(call: Call, mask: Tensor, rows: int, keys: int) -> bool:
    return mask.is_cpu and mask.shape[3] > 1 and call.q.shape[2] * rows * keys >= _WORTH_CROPPING


def _seen(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).amax(2).bool()  # many times faster than `any`


def _unless_all(seen: Tensor) -> Tensor | None:
    return None if seen.is_cpu and seen.all() else seen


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
        # Gathering the keys pays only where it drops many, and a bias's gradient is written by slices.
        gathers = len(shown) < 0.75 * (high - low) and not call.bias_grad
        columns: Any = shown if gathers else slice(low, high)
        visible = (own if block.visible is None else own & block.visible)[..., columns]
        everything = bool(visible.view(torch.uint8).amin())
        additive = _additive(call, block._replace(sequences=batch), None if everything else visible, dtype, columns)
        keys = _within(span, columns) if isinstance(columns, slice) else columns + span.start
        yield Piece((batch, block.queries[1]), (batch, keys), mask=additive, seen=_unless_all(seen[..., columns]))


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
    if total is not None and total.is_cpu and total.amax() < math.inf:  # there a sum is many times faster than `where`
        return total + torch.where(visible, zero, -math.inf)
    return torch.where(visible, zero if total is None else total, -math.inf)
