"""Float32 sums of 64 by 64 in global memory, which a warpgroup reads and writes straight from its accumulator.

A slot is 32 lines of 128 elements, in the order of the registers, so that a warp moves a whole line at once.
For pieces of 32 columns, slots are half as long.
"""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.kernels.hopper import primitives, wgmma
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.pipeline import LANES

LINES, LINE = tl.constexpr(32), tl.constexpr(128)


@gluon.constexpr_function
def _line_layout(columns: int) -> Any:
    return gl.BlockedLayout([columns // 8, 4], [1, 32], [4, 1], [1, 0])


@gluon.jit
def in_register_order(piece: gl.tensor) -> gl.tensor:
    return (
        piece.reshape(4, 2, 8, piece.shape[1] // 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(piece.shape[1] // 2, LINE)
    )


@triton.jit
def in_row_order(lines: tl.tensor) -> tl.tensor:
    return lines.reshape(4, lines.shape[0] // 4, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(ROWS, 2 * lines.shape[0])


@gluon.jit
def from_register_order(lines: gl.tensor) -> gl.tensor:
    return gl.convert_layout(in_row_order(lines), wgmma.layout(2 * lines.shape[0]), assert_trivial=True)


@gluon.jit
def _pointers(slots: gl.tensor, slot: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    OWN: gl.constexpr = COLUMNS // 8  # lines to a warp
    line = gl.arange(0, 4 * OWN, gl.SliceLayout(1, _line_layout(COLUMNS)))[:, None]
    element = gl.arange(0, LINE, gl.SliceLayout(0, _line_layout(COLUMNS)))[None, :]
    # With a thread's own offset in one address, its lines' are constants.
    own, constant = line // OWN * (OWN * LINE) + element, line % OWN * LINE
    return slots + slot.to(gl.int64) * (ROWS * COLUMNS) + own + constant


@gluon.jit
def _by_line(piece: gl.tensor) -> gl.tensor:
    return gl.convert_layout(in_register_order(piece), _line_layout(piece.shape[1]), assert_trivial=True)


@gluon.jit
def store(slots: gl.tensor, slot: gl.tensor, piece: gl.tensor) -> None:
    gl.store(_pointers(slots, slot, piece.shape[1]), _by_line(piece), cache_modifier=".cg")


@gluon.jit
def add(slots: gl.tensor, slot: gl.tensor, piece: gl.tensor) -> None:
    primitives.add_vectors(_pointers(slots, slot, piece.shape[1]), _by_line(piece))


@gluon.jit
def load(slots: gl.tensor, slot: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return from_register_order(gl.load(_pointers(slots, slot, COLUMNS), cache_modifier=".cg"))


@gluon.jit
def forget(slots: gl.tensor, slot: gl.tensor, COLUMNS: gl.constexpr) -> None:
    """By a single warp, once the sum has been read."""
    primitives.discard(slots + slot.to(gl.int64) * (ROWS * COLUMNS) + 32 * gl.arange(0, 2 * COLUMNS, LANES))
