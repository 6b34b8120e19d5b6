"""Cuts the work between two ranks' shards into ordinary attention calls."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyattn.core.packing import Packing
from anyattn.distributed.layout import Layout


class Problem(NamedTuple):
    """What decides the pieces of a call. A dense batch is one sequence."""

    layout: Layout
    q_length: int  # of a shard
    k_length: int
    q_offsets: tuple[int, ...]  # of the sequences in the whole batch
    k_offsets: tuple[int, ...]
    left: int | None
    right: int | None
    top_left: bool
    alibi: bool


class RingPiece(NamedTuple):
    """Some of a shard's queries against some of another's keys, with the band that this leaves them."""

    rows: slice  # in the whole batch
    keys: slice
    sequences: slice
    left: int | None
    right: int | None
    top_left: bool
    diagonal: int | None = None  # the first row's, counted from the first key, if `top_left` does not put it there
    packing: Packing | None = None  # for several sequences
    kv_packing: Packing | None = None
    shard_rows: slice = slice(0)  # `rows` and `keys`, in the shards
    shard_keys: slice = slice(0)

    @property
    def batch(self) -> Any:
        """Indexes the first axis of `[B or 1, tokens, ...]`, which a packed piece drops."""
        return slice(None) if self.packing is None else 0


def _size(span: slice) -> int:
    return span.stop - span.start


def _moved(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _realigned(piece: RingPiece, diagonal: int) -> RingPiece | None:
    """The same band around the top-left diagonal. Dropping what it never touches keeps both sides at 0 or more."""
    rows, keys = piece.rows, piece.keys
    # Query `i` of the whole batch sees the keys from `i + low` to `i + high`.
    shift = keys.start + diagonal - rows.start
    low = keys.start - rows.stop if piece.left is None else shift - piece.left
    high = keys.stop - rows.start if piece.right is None else shift + piece.right
    rows = slice(max(rows.start, keys.start - high), min(rows.stop, keys.stop - low))
    keys = slice(max(keys.start, rows.start + low), min(keys.stop, rows.stop + high))
    if _size(rows) <= 0 or _size(keys) <= 0:
        return None
    corner = keys.start - rows.start
    left = corner - low if corner - low < _size(rows) - 1 else None
    right = high - corner if high - corner < _size(keys) - 1 else None
    return RingPiece(rows, keys, piece.sequences, left, right, (left, right) != (None, None), shift - corner)


def _by_sequence(problem: Problem, rows: slice, keys: slice) -> Iterator[RingPiece]:
    positional = problem.alibi or problem.left is not None or problem.right is not None
    for index, ((q_start, q_end), (k_start, k_end)) in enumerate(
        zip(itertools.pairwise(problem.q_offsets), itertools.pairwise(problem.k_offsets))
    ):
        own_rows = slice(max(q_start, rows.start), min(q_end, rows.stop))
        own_keys = slice(max(k_start, keys.start), min(k_end, keys.stop))
        if _size(own_rows) <= 0 or _size(own_keys) <= 0:
            continue
        piece = RingPiece(own_rows, own_keys, slice(index, index + 1), problem.left, problem.right, problem.top_left)
        diagonal = own_rows.start - own_keys.start + (k_start - q_start if problem.top_left else k_end - q_end)
        if not positional or diagonal == (0 if problem.top_left else _size(own_keys) - _size(own_rows)):
            yield piece
        elif realigned := _realigned(piece, diagonal):
            yield realigned


def _packed(problem: Problem, first: RingPiece, last: RingPiece) -> RingPiece:
    """One piece for a run of sequences that all keep the call's own band."""
    rows, keys = slice(first.rows.start, last.rows.stop), slice(first.keys.start, last.keys.stop)
    sequences = slice(first.sequences.start, last.sequences.stop)
    cu_q, cu_k = (
        [0, *(offset - span.start for offset in offsets[sequences][1:]), _size(span)]
        for offsets, span in ((problem.q_offsets, rows), (problem.k_offsets, keys))
    )
    packing = Packing.from_cu_seqlens(cu_q)
    kv_packing = packing if cu_k == cu_q else Packing.from_cu_seqlens(cu_k)
    return first._replace(rows=rows, keys=keys, sequences=sequences, packing=packing, kv_packing=kv_packing)


def _between(problem: Problem, rows: slice, keys: slice) -> Iterator[RingPiece]:
    for aligned, group in itertools.groupby(_by_sequence(problem, rows, keys), lambda piece: piece.diagonal is None):
        run = list(group)
        yield from [_packed(problem, run[0], run[-1])] if aligned and len(run) > 1 else run


@functools.lru_cache(16)
def schedule(problem: Problem, rank: int) -> list[list[RingPiece]]:
    """A rank's pieces at each step of the ring: at step `s` it holds the keys of rank `rank - s`."""
    layout = problem.layout
    return [
        [
            piece._replace(shard_rows=_moved(piece.rows, q_at - q), shard_keys=_moved(piece.keys, k_at - k))
            for q_at, q, rows in layout.chunks(rank, problem.q_length)
            for k_at, k, keys in layout.chunks((rank - step) % layout.ranks, problem.k_length)
            for piece in _between(problem, slice(q, q + rows), slice(k, k + keys))
        ]
        for step in range(layout.ranks)
    ]
