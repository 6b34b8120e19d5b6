"""What the Hopper kernels are given."""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

ROWS = tl.constexpr(64)  # of a warpgroup's matmuls
TILE = tl.constexpr(128)  # rows that a program owns at a time, half to each warpgroup; also the side of a mask block
RUN = tl.constexpr(16)  # queries whose numbers lie together in the backward's statistics


class Config(NamedTuple):
    """What a compiled kernel is specialised to, beyond the boxes of its descriptors."""

    SOFTCAP: bool
    BLOCK: int = 64  # keys that the forward streams past a tile at a time, or queries that the backward does
    PACK_GQA: int = 1  # query heads that share a forward tile: a token is this many rows
    HEAD_WIDTH: int = 64  # columns that are multiplied: see `heads`
    VALUE_WIDTH: int = 64
    RANGES: int = 0  # of each key, if `MaskBlocks.bits` holds ranges
    POSITIONS: bool = False  # and a tree's window
    SPOILED: bool = False  # a mask may hide keys from every query
    BITS: bool = False  # `MaskBlocks.bits` holds a mask's bits
    BIAS_ROWS: int = 0  # if it holds blocks of a bias, their rows: 1, or TILE
    FUSED: bool = False  # the forward's exponent: see `softmax`
    EXACT_SCALE: bool = False  # a power of two, so that a logit needs no rounding of its own
    # Only the short-sequence kernels read these.
    LEFT: bool = False  # the band is bounded on this side
    RIGHT: bool = False
    NARROW: bool = False  # a last block that is at most half full has code of its own
    OWN_BIAS: bool = False  # see `short.biases.is_own`


class Sizes(NamedTuple):
    """On the host these are ints, and in a kernel int32 scalars."""

    sequences: Any
    q_len: Any  # of the token axis
    k_len: Any
    heads: Any
    kv_heads: Any
    group: Any  # query heads per key head
    left: Any
    right: Any
    top_left: Any
    head_slots: Any = 0  # the backward's slots for one head's blocks of queries
    work_count: Any = 0
    units: Any = 0  # work ids per tile
    together: Any = 0  # this over a sequence's length is how many units advance through its tiles side by side


class Strided(NamedTuple):
    """A `[batch, token, head, size]` tensor whose rows are contiguous and aligned to 8 elements."""

    data: Tensor
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    size: Any


class Scales(NamedTuple):
    logits: float  # turns `q . k`, or its tanh under a soft cap, into a logit; 1 once a bias has been added
    tanh: float  # turns `q . k` into the soft cap's argument
    products: float  # the call's own: it turns `q . k` into what a bias is added to
    kept: float  # of the weights that dropout keeps
    gradient: float  # of dq and dk: the last two together


class MaskBlocks(NamedTuple):
    """A mask as one pass reads it, in blocks of `TILE` by `TILE`. It begins as the pass's ascending `BlockLists`.

    The lists stand in for any tensor that the `Config` does not read.
    """

    data: Tensor
    batch_stride: Any
    head_stride: Any
    block_stride: Any
    # A mask's are int32 [stored blocks, TILE, 4]: a partial block by query, or in a backward by key. A bias's are its
    # own values, [stored blocks, BIAS_ROWS, TILE], likewise. Ranges' are
    # int64 [key slots, RANGES, TILE], each a start and a length; POSITIONS adds a row: the last that sees each key.
    bits: Tensor
    bits_batch: Any  # strides in stored blocks; 0 along an axis that they do not depend on
    bits_head: Any
    bits_row: Any
    bits_key: Any
    spoiled: Tensor  # int8 [key slots, key heads, TILE]: keys that no query sees, and whose values would spread
    slot_stride: Any  # between sequences
    positions: Tensor
    last_token: Any


class BackwardSplit(NamedTuple):
    """How the backward divides its work, and where it keeps the sums that several programs add to."""

    spread: Any  # programs among which a key head's query heads are shared
    longest: Any  # steps; a sequence whose tiles take fewer is shared among fewer. 0 shares all alike
    intact: (
        Any  # work ids from this one on are each a part of a tile: one head, if there are that many, or some queries
    )
    parts: Any
    by_head: Any  # walk a tile's queries once for each head
    ordered: Any  # sum in a fixed order
    reuse_after: Any  # heads after which a dense call without a mask uses the slots for queries again
    key_slots: Any  # the first slot for keys
