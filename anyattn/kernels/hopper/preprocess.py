"""The pass before the backward: each query's LSE, `delta = out . grad_out` and dropout noise, laid out for TMA."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Attended, Call
from anyattn.kernels.common.tiles import tile_list, work
from anyattn.kernels.hopper import heuristics, masks, options, scheduler
from anyattn.kernels.hopper.arguments import RUN, TILE, Sizes
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import memory, scores
from anyattn.kernels.portable.arguments import BlockLists, Dropout, Rows, Stats, rows, stats
from anyattn.kernels.portable.scores import INFINITY

LSE, DELTA, NOISE = (tl.constexpr(plane) for plane in range(3))


def launch(
    call: Call,
    sizes: Sizes,
    attended: Attended,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grad_q: Tensor,
    terms: options.Terms,
    block: int,
    counters: int = 1,
    key_lists: BlockLists | None = None,
) -> tuple[Tensor, Tensor, Any]:
    """The queries' statistics, that many zeros, and the sinks' gradient."""
    tiles, runs = tile_list(call, "q", block), heuristics.slots(call, sizes, sizes.q_len, RUN.value) * sizes.heads
    statistics = call.q.new_empty((max(1, runs), 2 if terms.noise is None else 4, RUN.value), dtype=torch.float32)
    zeros = call.q.new_empty(counters, dtype=torch.int32)
    sinks = None if call.sinks is None else call.sinks.contiguous()
    sink_parts: Any = None if sinks is None else statistics.new_empty((tiles.size, sizes.heads))
    plan_of(call.q).launch(
        preprocess,
        (tiles.size * sizes.heads,),
        out=rows(attended.out),
        grad_out=rows(grad_out),
        grad_q=rows(grad_q),
        lse=stats(attended.lse),
        grad_lse=None if grad_lse is None else stats(grad_lse),
        noise=terms.noise,
        sinks=sinks,
        sink_parts=sink_parts,
        gains=None if sinks is None else terms.gains,
        statistics=statistics,
        counters=zeros,
        table=tiles.table,
        key_lists=key_lists,
        sizes=sizes,
        counter_count=counters,
        M=block,
        num_warps=8,
    )
    return statistics, zeros, None if sinks is None else plan_of(sinks).summed(sink_parts, 0, like=sinks)


@triton.jit
def pointers(statistics: tl.tensor, first_run: tl.tensor, row: tl.tensor, noise: Dropout) -> tl.tensor:
    """To the LSEs of a sequence's rows. Each other plane is `RUN` further on, and their number is a power of two."""
    return statistics + (first_run + row // RUN).to(tl.int64) * ((2 if noise is None else 4) * RUN) + row % RUN


@triton.jit
def preprocess(
    out: Rows,
    grad_out: Rows,
    grad_q: Rows,
    lse: Stats,
    grad_lse: Stats,
    noise: Dropout,
    sinks: tl.tensor,
    sink_parts: tl.tensor,
    gains: Stats,
    statistics: tl.tensor,
    counters: tl.tensor,
    table: tl.tensor,
    key_lists: BlockLists,
    sizes: Sizes,
    counter_count: tl.tensor,
    M: tl.constexpr,
) -> None:
    """Also clears the counters, and the gradient of blocks that see no key. `sink_parts` has a number per program."""
    sizes, program, offset = scheduler.as_int32(sizes), tl.program_id(0), tl.arange(0, M)
    for first in range(program * M, counter_count, tl.num_programs(0) * M):
        tl.store(counters + first + offset, 0, first + offset < counter_count)
    block = work(table, sizes.q_len, sizes.k_len, tl.cdiv(sizes.q_len, M), program // sizes.heads, 1, M, False, 2**30)
    head, row = program % sizes.heads, block.first
    if key_lists is None:
        shift = scheduler.diagonal(block.q_len, block.k_len, sizes)
        senders = scheduler.key_blocks(row, M, block.q_len, block.k_len, shift, sizes, TILE)[1]
    else:
        senders = masks.list_of(key_lists, block, head, block.q_start, row)[0]
    tokens = memory.Tokens(block.sequence, block.q_start + row, offset, offset < block.q_len - row)
    saved_lse = tl.load(memory.stats_at(lse, tokens, head), tokens.exists, -INFINITY)
    row_lse = scores.weightless_if_empty(saved_lse)
    delta = tl.zeros([M], tl.float32)
    if grad_lse is not None:
        delta -= tl.load(memory.stats_at(grad_lse, tokens, head), tokens.exists, 0.0)
    if senders > 0:
        delta += memory.row_dots(memory.load(out, tokens, head, True), memory.load(grad_out, tokens, head, True))
        run = scheduler.first_run(table, sizes, block.sequence, block.q_start, head)
        at, in_run = pointers(statistics, run, row + offset, noise), offset // RUN * RUN < block.q_len - row
        tl.store(at + LSE * RUN, row_lse, in_run)
        tl.store(at + DELTA * RUN, delta if noise is None else delta / noise.scale, in_run)
        if noise is not None:
            drawn = options.query_noise(noise, block.sequence, tokens.start + offset, head)
            tl.store(at + NOISE * RUN, drawn.to(tl.float32, bitcast=True), in_run)
    else:
        memory.store(grad_q, memory.zeros(grad_q, M), 1.0, tokens, head, 0)
    if sinks is not None:
        if gains is not None:
            delta *= tl.exp2(tl.load(memory.stats_at(gains, tokens, head), scores.is_soft_masked(saved_lse), 0.0))
        tl.store(sink_parts + program, -tl.sum(tl.exp(tl.load(sinks + head).to(tl.float32) - row_lse) * delta))
