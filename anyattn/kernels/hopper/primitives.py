"""What the kernels need beyond Gluon's stable functions: its moving names, and PTX."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.compat.gluon import add_out as add_out
from anyattn.compat.gluon import copy_in as copy_in
from anyattn.compat.gluon import copy_out as copy_out
from anyattn.compat.gluon import sync_warps as sync_warps
from anyattn.compat.gluon import view as view

# Triton takes barriers 0 and 1, and one for each partition beyond the first.
FIRST_FREE_BARRIER = gl.constexpr(6)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def log2(x: gl.tensor) -> gl.tensor:
    """`gl.log2` is a long polynomial."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def if_kept(
    weights: gl.tensor, rows: gl.tensor, columns: gl.tensor, threshold: gl.tensor, other: gl.tensor = 0.0
) -> gl.tensor:
    """Dropout, as `core.dropout` defines it. LLVM would pack the comparisons into bits, at twice the cost."""
    code: gl.constexpr = """{
        .reg .pred kept;
        .reg .s32 product;
        mul.lo.s32 product, $2, $3;
        setp.ge.s32 kept, product, $4;
        selp.f32 $0, $1, $5, kept;
    }"""
    operands = [weights, rows, columns, threshold.to(gl.int32), gl.to_tensor(other)]
    return gl.inline_asm_elementwise(code, "=f,f,r,r,r,f", operands, gl.float32, True, 1)


@gluon.jit
def dropped(x: gl.tensor, noise: gl.tuple) -> gl.tensor:
    """`noise` is empty, or the rows', the columns' and the threshold."""
    return if_kept(x.to(gl.float32), *noise) if len(noise) > 0 else x


@gluon.jit
def prefetch(lines: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [lines.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def settle(sums: gl.tensor) -> None:
    """Has these sums, which are never negative, computed before the next wait for a matmul.

    ptxas moves such a wait up as far as it can, but not past a loop, even one that never repeats.
    """
    code: gl.constexpr = """{
        .reg .pred negative;
        again:
        setp.lt.f32 negative, $2, 0.0;
        setp.lt.or.f32 negative, $3, 0.0, negative;
        @negative nanosleep.u32 1;
        @negative bra.uni again;
    }"""
    gl.inline_asm_elementwise(code, "=f,=f,f,f", [sums], gl.float32, False, 2)


@gluon.jit
def arrive_at(number: gl.tensor, threads: gl.tensor) -> None:
    """At one of the SM's numbered barriers, without waiting. Without the clobber, loads sink past it."""
    gl.inline_asm_elementwise("bar.arrive $1, $2;", "=r,r,r,~{memory}", [number, threads], gl.int32, False, 1)


@gluon.jit
def meet_at(number: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,r,r,~{memory}", [number, threads], gl.int32, False, 1)


@gluon.jit
def observe(counter: gl.tensor) -> gl.tensor:
    """Reads a counter. What its writers copied out before counting is then visible to this warp's copies."""
    code: gl.constexpr = "ld.acquire.gpu.global.b32 $0, [$1]; fence.proxy.async.global;"
    return gl.inline_asm_elementwise(code, "=r,l,~{memory}", [counter], gl.int32, False, 1)


@gluon.jit
def count_when_written(counter: gl.tensor) -> None:
    """Adds one as soon as this warp's copies have reached global memory, where `store_wait` only waits for reads."""
    code: gl.constexpr = """{
        .reg .pred leader;
        cp.async.bulk.wait_group 0;
        fence.proxy.async.global;
        elect.sync _|leader, 0xffffffff;
        @leader red.release.gpu.global.add.s32 [$1], 1;
    }"""
    gl.inline_asm_elementwise(code, "=r,l,~{memory}", [counter], gl.int32, False, 1)


@gluon.jit
def add_vectors(pointers: gl.tensor, x: gl.tensor) -> None:
    """Adds to global memory, and waits for nothing. Each thread holds runs of 4 float32 elements."""
    code: gl.constexpr = "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};"
    gl.inline_asm_elementwise(code, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [pointers.to(gl.int64), x], gl.int32, False, 4)


@gluon.jit
def publish(pointers: gl.tensor, words: gl.tensor) -> None:
    """Words that are not 0, to memory that was, for other programs to `collect`. Each stands alone, so no fence."""
    gl.inline_asm_elementwise(
        "st.relaxed.gpu.global.b32 [$1], $2;", "=r,l,r", [pointers.to(gl.int64), words], gl.int32, False, 1
    )


@gluon.jit
def collect(pointers: gl.tensor) -> gl.tensor:
    code: gl.constexpr = """{
        .reg .pred missing;
        again:
        ld.relaxed.gpu.global.b32 $0, [$1];
        setp.eq.b32 missing, $0, 0;
        vote.sync.any.pred missing, missing, 0xffffffff;
        @missing bra.uni again;
    }"""
    return gl.inline_asm_elementwise(code, "=&r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def discard(lines: gl.tensor) -> None:
    """These 128 bytes will not be read again, so L2 need not write them back."""
    gl.inline_asm_elementwise("discard.global.L2 [$1], 128;", "=r,l", [lines], gl.int32, False, 1)
