"""A warpgroup's matmuls, the layout of their accumulators, and masks in that layout."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from anyattn.kernels.hopper.arguments import ROWS


@gluon.constexpr_function
def layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, layout(COLUMNS))


@gluon.jit
def start(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor) -> gl.tensor:
    """`a @ b`, to be waited for."""
    return warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def operand(x: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """A result as the left operand of a matmul with `COLUMNS` columns; no data moves."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """The left and the right columns; no data moves."""
    COLUMNS: gl.constexpr = x.shape[1] // 2
    left, right = x.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
    return gl.convert_layout(left, layout(COLUMNS), True), gl.convert_layout(right, layout(COLUMNS), True)


@gluon.jit
def beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """The inverse of `halves`."""
    COLUMNS: gl.constexpr = 2 * left.shape[1]
    return gl.convert_layout(gl.join(left, right).permute(0, 2, 1).reshape(ROWS, COLUMNS), layout(COLUMNS), True)


@gluon.jit
def widened(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Repeated until it has so many columns; no data moves."""
    return x if x.shape[1] == COLUMNS else widened(beside(x, x), COLUMNS)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A number for each row, from one matmul's layout to another's; no data moves."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def by_column(buffer: gl.shared_memory_descriptor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The first numbers in a buffer, one for each column of a matmul."""
    return buffer.slice(0, COLUMNS).load(gl.SliceLayout(0, layout(COLUMNS)))[None, :]


@gluon.jit
def row_index(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, layout(COLUMNS)))


@gluon.jit
def column_index(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COLUMNS, gl.SliceLayout(0, layout(COLUMNS)))


@gluon.jit
def load_bits(
    bits: gl.tensor,
    word: gl.tensor,
    SKIP: gl.constexpr,
    ROW: gl.constexpr,
    PACK_GQA: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> gl.tensor:
    """A mask block's bits for the rows from `ROW`, `SKIP` words after `word`. If that is negative, all are set."""
    WORDS: gl.constexpr = gl.SliceLayout(2, zeros(COLUMNS).reshape(ROWS, COLUMNS // 32, 32).type.layout)
    line = (ROW + gl.arange(0, ROWS, gl.SliceLayout(1, WORDS))[:, None]) // PACK_GQA
    at = 4 * line + SKIP + gl.arange(0, COLUMNS // 32, gl.SliceLayout(0, WORDS))[None, :]
    return gl.load(bits + word // (COLUMNS // 32) * (COLUMNS // 32) + at, word >= 0, -1)


@gluon.jit
def has_bits(words: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    GROUPED: gl.constexpr = zeros(COLUMNS).reshape(ROWS, COLUMNS // 32, 32).type.layout
    bit = 1 << gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, GROUPED)))
    found = words[:, :, None] & bit[None, :][:, None, :] != 0
    return gl.convert_layout(found.reshape(ROWS, COLUMNS), layout(COLUMNS), assert_trivial=True)


@gluon.jit
def between(low: gl.tensor, high: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The columns from each row's `low` to its `high`; either may be None."""
    column = column_index(COLUMNS)
    # Taking a lane's own offset from the bounds leaves constants to compare them with.
    lane, constant = (column & 6)[None, :], (column & ~6)[None, :]
    inside = gl.full([ROWS, COLUMNS], True, gl.int1, layout(COLUMNS))
    if low is not None:
        inside &= constant >= low[:, None] - lane
    if high is not None:
        inside &= constant <= high[:, None] - lane
    return inside
