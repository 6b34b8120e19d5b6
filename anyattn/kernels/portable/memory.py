"""Blocks of tokens: where they are, and how they are loaded, multiplied and stored.

A block is a tuple of parts that lie side by side along the head, each a power of two wide.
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
def untraced(flags: tl.tensor) -> tl.tensor:
    """The same flags, behind a branch that only a later stage of the compiler folds.

    Triton traces the operands of `mma.sync` back to their narrowest load. If that is a mask's bytes, it lays them out
    for 8-bit products, which `ldmatrix` cannot load.
    """
    bits = flags.to(tl.int32)
    if tl.program_id(0) < 0:
        bits += 1
    return bits != 0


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
    block: tl.tuple = ()
    for n in tl.static_range(x.MAINS):
        block += (_load_part(pointers, tokens.exists, n * x.MAIN, x.MAIN, x.SIZE, BOUNDED),)
    if x.REST > 0:
        block += (_load_part(pointers, tokens.exists, x.MAINS * x.MAIN, x.REST, x.SIZE, BOUNDED),)
    return block


@triton.jit
def stream(
    x: Rows, descriptor: tl.tensor, tokens: Tokens, head: tl.tensor, end: tl.tensor, BOUNDED: tl.constexpr
) -> tl.tuple:
    """`load` for consecutive tokens of a sequence that stops at token `end`, through TMA if described."""
    if descriptor is None:
        block = load(x, tokens, head, BOUNDED)
    else:
        block = ()
        for n in tl.static_range(x.MAINS):
            if len(descriptor.block_shape) == 4:
                part = descriptor.load([tokens.batch, tokens.start, head, n * x.MAIN])
            else:
                part = descriptor.load([FAR, end, FAR - end + tokens.start, head, n * x.MAIN])
            block += (part.reshape(tokens.offset.shape[0], x.MAIN),)
    return block


@triton.jit
def store(x: Rows, block: tl.tuple, factor: tl.tensor, tokens: Tokens, head: tl.tensor, shift: tl.tensor) -> None:
    """Stores `block * factor`, `shift` elements further on."""
    pointers = pointers_to(x, tokens, head) + aligned(shift, x.ALIGN)
    for n in tl.static_range(tl.constexpr(len(block))):
        column = n * x.MAIN + tl.arange(0, block[n].shape[1])[None, :]
        tl.store(pointers + column, block[n] * factor, tokens.exists[:, None] & (column < x.SIZE))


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
    block: tl.tuple = ()
    for _ in tl.static_range(x.MAINS):
        block += (tl.zeros([TOKENS, x.MAIN], tl.float32),)
    if x.REST > 0:
        block += (tl.zeros([TOKENS, x.REST], tl.float32),)
    return block


@triton.jit
def scaled(block: tl.tuple, factor: tl.tensor) -> tl.tuple:
    parts: tl.tuple = ()
    for n in tl.static_range(tl.constexpr(len(block))):
        parts += (block[n] * factor,)
    return parts


@triton.jit
def row_dots(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = tl.sum(a[0].to(tl.float32) * b[0].to(tl.float32), 1)
    for n in tl.static_range(1, tl.constexpr(len(a))):
        total += tl.sum(a[n].to(tl.float32) * b[n].to(tl.float32), 1)
    return total


@triton.jit
def _terms(x: tl.tensor, TURN: tl.constexpr) -> tl.tuple:
    """Three bfloat16 values whose sum is a float32 one, largest first."""
    # In integers, since the instruction that converts one value has an eighth of their rate.
    rounded = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    cut = ((x - rounded).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    high, middle, low = rounded.to(tl.bfloat16), cut.to(tl.bfloat16), (x - rounded - cut).to(tl.bfloat16)
    return (high.T, middle.T, low.T) if TURN else (high, middle, low)


@triton.jit
def _dot(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr, TURN: tl.constexpr, MIRRORED: tl.constexpr
) -> tl.tensor:
    """`total + a @ b`, or with `TURN`, `total + a @ b.T`. `total` may be None.

    "bf16x6" keeps all of float32's 24 bits on tensor cores. `MIRRORED` adds its terms in the order that the transposed
    product does. They start from zero, since a tensor core truncates its sums.
    """
    if PRECISION == "bf16x6":
        x, y = _terms(a, False), _terms(b, TURN)
        product = tl.dot(x[1], y[1])
        for n in tl.static_range(2):
            if MIRRORED:
                product = tl.dot(x[0], y[2 - n], tl.dot(x[2 - n], y[0], product))
            else:
                product = tl.dot(x[2 - n], y[0], tl.dot(x[0], y[2 - n], product))
        product = tl.dot(x[0], y[0], product)
        if total is not None:
            product += total
    elif total is None:  # which Triton 3.3 cannot pass on
        product = tl.dot(a, b.T if TURN else b, input_precision=PRECISION)
    else:
        product = tl.dot(a, b.T if TURN else b, total, input_precision=PRECISION)
    return product


@triton.jit
def matmul_nt(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr, KEY_ROWS: tl.constexpr = False) -> tl.tensor:
    """`a @ b.T`. With `KEY_ROWS` it has the bits of `(b @ a.T).T`, so that every pass finds the same logits."""
    product = _dot(a[0], b[0], None, PRECISION, True, KEY_ROWS)
    for n in tl.static_range(1, tl.constexpr(len(a))):
        product = _dot(a[n], b[n], product, PRECISION, True, KEY_ROWS)
    return product


@triton.jit
def matmul_tn(weights: tl.tensor, block: tl.tuple) -> tl.tuple:
    """`weights.T @ block` in half precision. It is computed transposed, as the result may have few rows."""
    parts: tl.tuple = ()
    for n in tl.static_range(tl.constexpr(len(block))):
        parts += (tl.dot(block[n].T, weights).T,)
    return parts


@triton.jit
def add_matmul(total: tl.tuple, weights: tl.tensor, block: tl.tuple, PRECISION: tl.constexpr) -> tl.tuple:
    """`total + weights @ block`."""
    parts: tl.tuple = ()
    for n in tl.static_range(tl.constexpr(len(block))):
        parts += (_dot(weights.to(block[0].dtype), block[n], total[n], PRECISION, False, False),)
    return parts
