"""Float32 sums of 64 by 64 in global memory, which a warpgroup reads and writes straight from its accumulator.

A slot is 32 lines of 128 elements, in the order of the registers, so that a warp moves a whole line at once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anyattn.kernels.hopper import primitives, wgmma
from anyattn.kernels.hopper.arguments import ROWS
from anyattn.kernels.hopper.pipeline import LANES
from anyattn.kernels.hopper.tma_copy import floats_of

LINES, LINE = tl.constexpr(32), tl.constexpr(128)
_BY_LINE = gl.constexpr(gl.BlockedLayout([8, 4], [1, 32], [4, 1], [1, 0]))
_BY_WARP = gl.constexpr(gl.BlockedLayout([1, 4, 4], [1, 1, 32], [4, 1, 1], [2, 1, 0]))
_UNSWIZZLED = gl.constexpr(gl.NVMMASharedLayout(0, 32, rank=3))


def halves_of(slots: Tensor) -> Any:
    """A descriptor for `request`."""
    return floats_of(slots.view((4 * len(slots), 8, LINE.value)), [4, 4, LINE.value])


@gluon.jit
def in_register_order(piece: gl.tensor) -> gl.tensor:
    return piece.reshape(4, 2, 8, 8, 4, 2).permute(0, 3, 2, 4, 1, 5).reshape(LINES, LINE)


@triton.jit
def in_row_order(lines: tl.tensor) -> tl.tensor:
    COLUMNS: tl.constexpr = 2 * lines.shape[0]
    return lines.reshape(4, COLUMNS // 8, 8, 4, 2, 2).permute(0, 4, 2, 1, 3, 5).reshape(ROWS, COLUMNS)


@gluon.jit
def from_register_order(lines: gl.tensor) -> gl.tensor:
    return gl.convert_layout(in_row_order(lines), wgmma.layout(2 * lines.shape[0]), assert_trivial=True)


@gluon.jit
def _pointers(slots: gl.tensor, slot: gl.tensor) -> gl.tensor:
    line = gl.arange(0, LINES, gl.SliceLayout(1, _BY_LINE))[:, None]
    # With a thread's own offset in one address, its lines' are constants.
    own, constant = line // 8 * (8 * LINE) + gl.arange(0, LINE, gl.SliceLayout(0, _BY_LINE))[None, :], line % 8 * LINE
    return slots + slot.to(gl.int64) * (LINES * LINE) + own + constant


@gluon.jit
def _by_line(piece: gl.tensor) -> gl.tensor:
    return gl.convert_layout(in_register_order(piece), _BY_LINE, assert_trivial=True)


@gluon.jit
def store(slots: gl.tensor, slot: gl.tensor, piece: gl.tensor) -> None:
    gl.store(_pointers(slots, slot), _by_line(piece), cache_modifier=".cg")


@gluon.jit
def add(slots: gl.tensor, slot: gl.tensor, piece: gl.tensor) -> None:
    primitives.add_vectors(_pointers(slots, slot), _by_line(piece))


@gluon.jit
def load(slots: gl.tensor, slot: gl.tensor) -> gl.tensor:
    return from_register_order(gl.load(_pointers(slots, slot), cache_modifier=".cg"))


@gluon.jit
def request(
    halves: tma.tensor_descriptor, slot: gl.tensor, barrier: gl.shared_memory_descriptor, buffers: gl.tuple
) -> None:
    """Starts to copy a slot's left and right columns to two buffers of 8 KB. Arrives once on the barrier."""
    mbarrier.expect(barrier, 2 * halves.block_type.nbytes)
    for half in gl.static_range(2):
        buffer = primitives.view(buffers[half], gl.float32, halves.block_shape, halves.layout)
        primitives.copy_in(halves, [4 * slot, 4 * half, 0], barrier, buffer)


@gluon.jit
def _half(buffer: gl.shared_memory_descriptor) -> gl.tensor:
    lines = primitives.view(buffer, gl.float32, [4, 4, LINE], _UNSWIZZLED).load(_BY_WARP)
    return from_register_order(lines.reshape(LINES // 2, LINE))


@gluon.jit
def take(buffers: gl.tuple) -> gl.tensor:
    """What `request` has copied."""
    return wgmma.beside(_half(buffers[0]), _half(buffers[1]))


@gluon.jit
def forget(slots: gl.tensor, slot: gl.tensor) -> None:
    """By a single warp, once the sum has been read."""
    primitives.discard(slots + slot.to(gl.int64) * (LINES * LINE) + 32 * gl.arange(0, 128, LANES))
