"""What the attention kernels are given. UPPER_CASE fields are compile-time constants, and None switches a part off."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core import dropout
from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Call
from anyattn.kernels.plan import plan_of

UNBOUNDED = 2**29  # beyond every sequence, and small enough to add to a position in int32
_SCORE_VECTOR = 16  # elements of a mask or a bias


class Config(NamedTuple):
    """What one compiled kernel is specialised to."""

    HEADS: int
    GROUP: int  # query heads per key head
    PACK_GQA: int  # query heads that share a query tile: a token is this many rows; in a key tile, that share a loop
    BLOCK_M: int  # query rows in a block
    BLOCK_N: int  # keys in a block
    MASK_BLOCK: int  # tokens on each side of a mask block, or 0 without lists
    LEFT: bool  # the band is bounded on this side
    RIGHT: bool
    TOP_LEFT: bool
    POSITIVE: bool  # the scale's sign
    EXACT_SCALE: bool  # the logits' factor is a power of two, so a product with it needs no rounding
    TWO_LOOPS: bool  # blocks that need no mask get a loop of their own
    BRANCH: bool  # or else a branch in the one loop
    LEARNED_BIAS: bool  # those blocks still have a bias to add
    PAD: int  # slots after each sequence in the backward's scratch
    HEADS_FIRST: int
    PRECISION: str | None
    FAST_TANH: bool


class Scalars(NamedTuple):
    scale: float
    softcap: float | None
    left: int
    right: int
    q_len: int  # of a dense call
    k_len: int


class Rows(NamedTuple):
    """A `[batch, token, head, SIZE]` tensor whose last axis is contiguous."""

    data: Tensor
    batch_stride: int
    token_stride: int
    head_stride: int
    SIZE: int
    ALIGN: int  # divides every stride
    FAR_APART: bool  # offsets within a block of tokens need 64 bits
    MAIN: int  # the head is covered by MAINS parts of this width, and then one of REST unless that is 0
    REST: int
    MAINS: int


class Stats(NamedTuple):
    """A float32 `[batch, head, token]` tensor whose last axis is contiguous."""

    data: Tensor
    batch_stride: int
    head_stride: int


class Scratch(NamedTuple):
    """What the queries' gradient leaves for the later kernels: see `scratch`."""

    records: Tensor  # int64 [batch, head, slot]
    gains: Tensor | None  # float32, likewise; with a bias
    slots: int
    PACKED: bool


class Scores(NamedTuple):
    """A tensor that broadcasts to `[B, H, Sq, Sk]`, each of whose elements covers `ROWS` queries by `KEYS` keys."""

    data: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    key_stride: int
    ROWS: int  # 0 if it is broadcast along the axis
    KEYS: int
    HEADED: bool
    CONTIGUOUS: bool
    ALIGN: int  # divides every other stride, and rows have room for Sk rounded up to it
    TRANSPOSED: bool = False  # it is [B, H, Sk, Sq], and the fields above describe it as such


class Slopes(NamedTuple):
    data: Tensor
    batch_stride: int
    head_stride: int


class Dropout(NamedTuple):
    """The three parts of `core.dropout`'s noise. As views, their alignment would change with the lengths."""

    queries: Tensor
    key_offset: int
    head_offset: int
    q_batch_stride: int
    k_batch_stride: int
    threshold: int
    scale: float


class Pages(NamedTuple):
    table: Tensor
    stride: int
    SIZE: int


class BlockLists(NamedTuple):
    """int32 `[batch, head, block]` rows of (full, partial, blocks...), as `core.neighborhood_layout` describes."""

    data: Tensor
    batch_stride: int
    head_stride: int
    block_stride: int


class Ranges(NamedTuple):
    """`Call.ranges`. The stride counts ranges."""

    data: Tensor
    batch_stride: int
    COUNT: int


class Positions(NamedTuple):
    """In a tree, distances follow these and not the tokens' places, so the window is no part of the band."""

    data: Tensor
    window: int


class Neighbors(NamedTuple):
    tokens: Tensor
    code: Tensor
    lower: Tensor
    upper: Tensor
    guard: int


class Features(NamedTuple):
    mask: Scores | None = None
    grid: Scores | None = None
    bias: Scores | None = None
    live: Scores | None = None  # per key head, the keys that some query sees
    slopes: Slopes | None = None
    dropout: Dropout | None = None
    pages: Pages | None = None
    ranges: Ranges | None = None
    positions: Positions | None = None
    neighbors: Neighbors | None = None


NO_FEATURES = Features()


@functools.cache
def head_parts(size: int, narrowest: int, widest: int = 512) -> tuple[int, int]:
    """Two powers of two that cover a head with little waste: 80 is 64 + 16. The first repeats if it is `widest`."""
    whole = max(narrowest, 1 << (size - 1).bit_length())
    main = max(narrowest, min(whole // 2, widest))
    rest = max(narrowest, 1 << ((size - 1) % main).bit_length())
    return (main, rest) if rest < main and whole > min(64, widest) else (min(whole, max(widest, narrowest)), 0)


def rows(x: Tensor, narrowest: int = 16, widest: int = 512) -> Rows:
    """x: `[B, S, H, D]` or `[T, H, D]`. It is copied only if its last axis is not contiguous."""
    strides, size = x.stride(), x.shape[-1]
    if strides[-1] != 1 and size > 1:
        return rows(x.contiguous(), narrowest, widest)
    batch = strides[0] if len(strides) == 4 and x.shape[0] > 1 else 0
    token, head = strides[-3:-1]
    align = 1 if (batch | token | head | size) % 8 else 8
    main, rest = head_parts(size, narrowest, widest)
    return Rows(x, batch, token, head, size, align, token >= 2**23, main, rest, -((rest - size) // main))


def operand(x: Tensor, narrowest: int = 16, widest: int = 512) -> Rows:
    """`rows` of a tensor that is multiplied. It is copied, and its head filled up with zeros, unless it is aligned.

    Unaligned rows would load one element at a time, outside the pipeline.
    """
    if (size := x.shape[-1]) % 8 == 0:
        return rows(with_aligned_rows(x), narrowest, widest)
    copy = x.new_zeros((*x.shape[:-1], size + -size % 8))
    copy.narrow(-1, 0, size).copy_(x)
    return rows(copy, narrowest, widest)


def band(call: Call) -> tuple[int, int]:
    """The keys that a query sees on each side of its diagonal."""
    left, right = call.left if call.positions is None else None, call.right
    return UNBOUNDED if left is None else min(left, UNBOUNDED), UNBOUNDED if right is None else min(right, UNBOUNDED)


def stats(x: Tensor) -> Stats:
    """x: `[B, S, H]` or `[T, H]`. It is copied unless its tokens are contiguous."""
    strides = x.stride()
    if strides[-2] != 1 and x.shape[-2] > 1:
        return stats(x.mT.contiguous().mT)
    return Stats(x, strides[0] if len(strides) == 3 else 0, strides[-1])


def scores(x: Tensor) -> Scores:
    """Any strides will do, and so its loads are not vectorised."""
    batch, head, row, key = (0 if size == 1 else stride for size, stride in zip(x.shape, x.stride()))
    return Scores(x, batch, head, row, key, int(row != 0), int(key != 0), head != 0, key == 1, 1)


def block_scores(x: Tensor, rows: int, keys: int) -> Scores:
    """An element for each block. Whether an axis has only one changes with the lengths, so no constant says."""
    return scores(x)._replace(ROWS=rows, KEYS=keys, CONTIGUOUS=False)


def padded_scores(like: Tensor, zeroed: bool = False) -> Scores:
    """A new tensor of that shape and dtype, whose rows are padded to whole vectors."""
    keys = like.shape[3]
    padded = (like.new_zeros if zeroed else like.new_empty)((*like.shape[:3], keys + -keys % _SCORE_VECTOR))
    return scores(padded.narrow(3, 0, keys))._replace(ALIGN=_SCORE_VECTOR)


def has_whole_rows(x: Tensor) -> bool:
    """Whether they are contiguous and do not overlap. A copy of others could be far larger than their memory."""
    found = scores(x)
    return found.CONTIGUOUS and not 0 < found.row_stride < x.shape[3]


def aligned_scores(x: Tensor) -> Scores:
    """A mask or a bias, copied if its rows are not whole vectors, so that every length runs the same kernels."""
    found, keys = scores(x), x.shape[3]
    if not has_whole_rows(x):
        return found
    if (found.batch_stride | found.head_stride | found.row_stride | keys | x.data_ptr()) % _SCORE_VECTOR == 0:
        return found._replace(ALIGN=_SCORE_VECTOR)
    stored = x
    for axis in range(3):
        stored = stored if x.stride(axis) else stored.narrow(axis, 0, 1)
    copy = padded_scores(stored)
    copy.data.copy_(stored)
    return copy


def slopes_of(call: Call) -> Slopes | None:
    slopes = call.alibi_slopes
    return None if slopes is None else Slopes(slopes, slopes.stride(0) if slopes.shape[0] > 1 else 0, slopes.stride(1))


def dropping(call: Call, noise: Tensor) -> Dropout:
    queries, keys = call.q.shape[:-2], call.k.shape[:-2]
    return Dropout(
        queries=noise,
        key_offset=queries.numel(),
        head_offset=queries.numel() + keys.numel(),
        q_batch_stride=queries[1] if len(queries) == 2 else 0,
        k_batch_stride=keys[1] if len(keys) == 2 else 0,
        threshold=dropout.threshold(call.dropout),
        scale=dropout.kept_scale(call.dropout),
    )


def features(call: Call) -> Features:
    """All but the parts that come with block lists."""
    given: dict[str, Any] = {}
    if call.mask is not None:
        given["mask"] = aligned_scores(call.mask)
    if call.block_mask is not None:
        given["grid"] = block_scores(call.block_mask.grid, *call.block_mask.block_size)
    if call.bias is not None:
        given["bias"] = aligned_scores(call.bias)
    if (slopes := slopes_of(call)) is not None:
        given["slopes"] = slopes
    if call.noise is not None:
        # Odd, and with room behind it, so that the kernels read whole blocks of it.
        odd = call.noise.new_empty(call.noise.shape[0] + 256)[:-256]
        plan_of(odd).apply(lambda odd, noise: torch.bitwise_or(noise, 1, out=odd), odd, call.noise)
        given["dropout"] = dropping(call, odd)
    if (ranges := call.ranges) is not None:
        given["ranges"] = Ranges(ranges, ranges.shape[1:3].numel() if ranges.shape[0] > 1 else 0, ranges.shape[2])
    if call.positions is not None and (call.left is not None or slopes is not None):
        given["positions"] = Positions(call.positions, UNBOUNDED if call.left is None else min(call.left, UNBOUNDED))
    if call.kv_packing is not None and (table := call.kv_packing.block_table) is not None:
        given["pages"] = Pages(table, table.stride(0), call.k.shape[1])
    return Features(**given) if given else NO_FEATURES
