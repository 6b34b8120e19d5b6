"""Blocks of tokens: where they are, and how they are loaded, multiplied and stored.

A block is a pair, the head's main part and its rest. A head that needs no second part has a scalar in its place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyattn.kernels.portable.arguments import Features, Rows, Stats

FAR = tl.constexpr(2**30)


class Tokens(NamedTuple):
    """Element `n` is token `start + offset[n]` of batch row `batch`, if `exists[n]`."""

    batch: tl.tensor
    start: tl.tensor
    offset: tl.tensor
    exists: tl.tensor


@triton.jit
def aligned(x: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`x`, a multiple of `ALIGN`, in a form that tells the compiler so."""
    return x // ALIGN * ALIGN


@triton.jit
def locate(
    features: Features,
    sequence: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    offset: tl.tensor,
    KEYS: tl.constexpr,
) -> Tokens:
    """The tokens at positions `first + offset` of a sequence."""
    if features.neighbors is not None:
        token = tl.load(features.neighbors.tokens + first + offset)
        tokens = Tokens(sequence, start, token.to(tl.int64), token >= 0)
    elif KEYS and features.pages is not None:
        at, exists = start + first + offset, offset < length - first
        page = tl.load(features.pages.table + sequence * features.pages.stride + at // features.pages.SIZE, exists, 0)
        tokens = Tokens(page, start * 0, (at % features.pages.SIZE).to(tl.int64), exists)
    else:
        tokens = Tokens(sequence, start + first, offset, offset < length - first)
    return tokens


@triton.jit
def pointers_to(x: Rows, tokens: Tokens, head: tl.tensor) -> tl.tensor:
    """`[tokens, 1]`: where each one's head starts."""
    stride = aligned(tl.cast(x.token_stride, tl.int64 if x.FAR_APART else tl.int32), x.ALIGN)
    base = tokens.batch.to(tl.int64) * aligned(x.batch_stride, x.ALIGN) + tokens.start.to(tl.int64) * stride
    base = x.data + base + tl.cast(head, tl.int64) * aligned(x.head_stride, x.ALIGN)
    return (base + tokens.offset * stride)[:, None]


@triton.jit
def _load_part(
    pointers: tl.tensor,
    exists: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> tl.tensor:
    column = FIRST + tl.arange(0, WIDTH)[None, :]
    if FIRST + WIDTH > SIZE:
        part = tl.load(pointers + column, exists[:, None] & (column < SIZE), 0.0)
    elif BOUNDED:
        part = tl.load(pointers + column, exists[:, None], 0.0)
    else:
        part = tl.load(pointers + column)
    return part


@triton.jit
def load(x: Rows, tokens: Tokens, head: tl.tensor, BOUNDED: tl.constexpr) -> tl.tuple:
    """Zero for tokens that do not exist. Without `BOUNDED` they all must."""
    pointers = pointers_to(x, tokens, head)
    main = _load_part(pointers, tokens.exists, 0, x.MAIN, x.SIZE, BOUNDED)
    rest = tl.zeros([], tl.float32)
    if x.REST > 0:
        rest = _load_part(pointers, tokens.exists, x.MAIN, x.REST, x.SIZE, BOUNDED)
    return main, rest


@triton.jit
def stream(
    x: Rows, descriptor: tl.tensor, tokens: Tokens, head: tl.tensor, end: tl.tensor, BOUNDED: tl.constexpr
) -> tl.tuple:
    """`load` for consecutive tokens of a sequence that stops at token `end`, through TMA if described."""
    if descriptor is None:
        block = load(x, tokens, head, BOUNDED)
    else:
        if len(descriptor.block_shape) == 4:
            main = descriptor.load([tokens.batch, tokens.start, head, 0])
        else:
            main = descriptor.load([FAR, end, FAR - end + tokens.start, head, 0])
        block = main.reshape(tokens.offset.shape[0], x.MAIN), tl.zeros([], tl.float32)
    return block


@triton.jit
def store(x: Rows, block: tl.tuple, factor: tl.tensor, tokens: Tokens, head: tl.tensor, shift: tl.tensor) -> None:
    """Stores `block * factor`, `shift` elements further on."""
    pointers = pointers_to(x, tokens, head) + aligned(shift, x.ALIGN)
    column = tl.arange(0, x.MAIN)[None, :]
    tl.store(pointers + column, block[0] * factor, tokens.exists[:, None] & (column < x.SIZE))
    if x.REST > 0:
        beyond = x.MAIN + tl.arange(0, x.REST)[None, :]
        tl.store(pointers + beyond, block[1] * factor, tokens.exists[:, None] & (beyond < x.SIZE))


@triton.jit
def store_split(
    x: Rows, partials: Rows, split_size: tl.tensor, block: tl.tuple, factor: tl.tensor, tokens: Tokens, head: tl.tensor
) -> None:
    """`store` to `x` or, if the grid's second axis splits the work, to this split's float32 partial result.

    `partials` is the first split's, and each of the others is `split_size` heads further on.
    """
    if partials is None:  # noqa: SIM114 (this test is made when compiling)
        store(x, block, factor, tokens, head, 0)
    elif tl.num_programs(1) == 1:
        store(x, block, factor, tokens, head, 0)
    else:
        store(partials, block, factor, tokens, head, tl.program_id(1) * split_size * x.SIZE)


@triton.jit
def stats_at(x: Stats, tokens: Tokens, head: tl.tensor) -> tl.tensor:
    base = x.data + tokens.batch.to(tl.int64) * x.batch_stride + tl.cast(head, tl.int64) * x.head_stride
    return base + tokens.start + tokens.offset


@triton.jit
def zeros(x: Rows, TOKENS: tl.constexpr) -> tl.tuple:
    rest = tl.zeros([], tl.float32)
    if x.REST > 0:
        rest = tl.zeros([TOKENS, x.REST], tl.float32)
    return tl.zeros([TOKENS, x.MAIN], tl.float32), rest


@triton.jit
def scaled(block: tl.tuple, factor: tl.tensor) -> tl.tuple:
    rest = block[1]
    if len(rest.shape) > 0:
        rest = rest * factor
    return block[0] * factor, rest


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    if len(a[1].shape) > 0:
        total += tl.sum(a[1].to(tl.float32) * b[1].to(tl.float32), 1)
    return total


@triton.jit
def matmul_nt(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """`a @ b.T`."""
    product = tl.dot(a[0], b[0].T, input_precision=PRECISION)
    if len(a[1].shape) > 0:
        product = tl.dot(a[1], b[1].T, product, input_precision=PRECISION)
    return product


@triton.jit
def add_matmul(total: tl.tuple, weights: tl.tensor, block: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`total + weights @ block`."""
    weights, rest = weights.to(block[0].dtype), total[1]
    if len(rest.shape) > 0:
        rest = tl.dot(weights, block[1], rest, input_precision=PRECISION)
    return tl.dot(weights, block[0], total[0], input_precision=PRECISION), rest
