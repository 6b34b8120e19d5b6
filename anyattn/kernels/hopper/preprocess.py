"""The pass before the backward: each query's LSE and `delta = out . grad_out`, laid out for TMA."""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import work
from anyattn.kernels.hopper import additive, masks, scheduler
from anyattn.kernels.hopper.arguments import RUN, TILE, Sizes
from anyattn.kernels.portable import memory, scores
from anyattn.kernels.portable.arguments import BlockLists, Rows, Stats
from anyattn.kernels.portable.scores import INFINITY, LOG2E


@triton.jit
def pointers(statistics: tl.tensor, first_run: tl.tensor, row: tl.tensor) -> tl.tensor:
    """To the LSEs of a sequence's rows. Their deltas are `RUN` further on."""
    return statistics + (first_run + row // RUN).to(tl.int64) * (2 * RUN) + row % RUN


@triton.jit
def preprocess(
    out: Rows,
    grad_out: Rows,
    grad_q: Rows,
    lse: Stats,
    grad_lse: Stats,
    terms: Stats,
    gains: Stats,
    sinks: tl.tensor,
    sink_parts: tl.tensor,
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
        at = pointers(statistics, scheduler.first_run(table, sizes, block.sequence, block.q_start, head), row + offset)
        in_run = offset // RUN * RUN < block.q_len - row
        shifted = row_lse
        if gains is not None:  # less the bias's shift, an LSE has room for the gain
            shifted -= additive.load_shift(terms, additive.row_of(terms, block.sequence, head))
            shifted -= tl.load(memory.stats_at(gains, tokens, head), tokens.exists, 0.0) * (1.0 / LOG2E)
        tl.store(at, shifted, in_run)
        tl.store(at + RUN, delta, in_run)
    else:
        memory.store(grad_q, memory.zeros(grad_q, M), 1.0, tokens, head, 0)
    if sinks is not None:
        tl.store(sink_parts + program, -tl.sum(tl.exp(tl.load(sinks + head).to(tl.float32) - row_lse) * delta))
