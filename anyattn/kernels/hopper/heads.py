"""Matmuls that cost what a head is wide, in buffers that are padded to a power of two.

A `WIDTH` is one power of two, or the sum of two: 96 is 64 + 32. Each part takes a wgmma of its own, and an accumulator
is a tuple of parts.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from anyattn.kernels.hopper import wgmma


@gluon.constexpr_function
def main_part(width: int) -> Any:
    return 1 << width.bit_length() - 1


@gluon.constexpr_function
def parts(width: int) -> Any:
    """Also how many of the matmuls that are waited for it counts as."""
    return width.bit_count()


@gluon.jit
def columns(x: gl.shared_memory_descriptor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return x if x.shape[1] == COUNT else x.slice(FIRST, COUNT, 1)


@gluon.jit
def start_scores(a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, WIDTH: gl.constexpr) -> gl.tensor:
    """`a @ b.T`, to be waited for."""
    MAIN: gl.constexpr = main_part(WIDTH)
    scores = wgmma.start(columns(a, 0, MAIN), columns(b, 0, MAIN).permute((1, 0)))
    if WIDTH > MAIN:
        rest = columns(b, MAIN, WIDTH - MAIN).permute((1, 0))
        scores = warpgroup_mma(columns(a, MAIN, WIDTH - MAIN), rest, scores, is_async=True)
    return scores


@gluon.jit
def zeros(WIDTH: gl.constexpr) -> gl.tuple:
    MAIN: gl.constexpr = main_part(WIDTH)
    return (wgmma.zeros(MAIN), wgmma.zeros(WIDTH - MAIN)) if WIDTH > MAIN else (wgmma.zeros(MAIN),)


@gluon.jit
def accumulate(a: gl.tensor, b: gl.shared_memory_descriptor, acc: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """`acc + a @ b`, to be waited for. `a` is a `wgmma.operand` of the main part."""
    MAIN: gl.constexpr = main_part(WIDTH)
    running: gl.tuple = (warpgroup_mma(a, columns(b, 0, MAIN), acc[0], is_async=True),)
    if WIDTH > MAIN:
        a_rest = wgmma.operand(a, a.dtype, WIDTH - MAIN)
        running += (warpgroup_mma(a_rest, columns(b, MAIN, WIDTH - MAIN), acc[1], is_async=True),)
    return running


@gluon.jit
def finish(running: gl.tuple, operands: gl.tuple) -> gl.tuple:
    """Waits for every matmul. Until then, the operands keep their registers."""
    return warpgroup_mma_wait(0, deps=running + operands)[: len(running)]


@gluon.jit
def times(acc: gl.tuple, factor: gl.tensor) -> gl.tuple:
    """A factor for each row."""
    main = acc[0] * wgmma.by_row(factor, acc[0])
    return (main, acc[1] * wgmma.by_row(factor, acc[1])) if len(acc) > 1 else (main,)


@gluon.jit
def joined(acc: gl.tuple, COLUMNS: gl.constexpr) -> gl.tensor:
    """One tensor, as wide as its buffer. The columns past the head's repeat others, and are never stored."""
    whole = wgmma.beside(acc[0], wgmma.widened(acc[1], acc[0].shape[1])) if len(acc) > 1 else acc[0]
    return wgmma.widened(whole, COLUMNS)
