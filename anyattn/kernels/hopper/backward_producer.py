"""The backward's producer warp. It alone knows the schedule: the other warps follow its messages.

A step is one block of one head's queries against a tile of keys. `t` counts a program's tiles that have steps, `n` its
steps, `m` its sends, and `c` its commands, which are the messages for the consumers. A command starts with a state: its
send's action, plus `ENDS` unless it is a step's, plus `EDGE` if the step masks, plus `IDLE` if no query sees the second
warpgroup's keys, plus `KEY` times the keys in the tile.

A step's command goes on (low, high, word): the tile's first key is seen by the block's queries `low` to `high`, and
`word` finds a partial block's bits or ranges, or is negative. If an option needs them, (query, key, head, sequence)
follow: the first tokens are on their axes, and ALiBi's slope takes the head's place. The command that
ends a tile goes on (sequence, token, head).
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.hopper import masks, options, pipeline, reduction, scheduler, tma_copy
from anyattn.kernels.hopper.arguments import ROWS, TILE, BackwardSplit, Config, MaskBlocks, Sizes
from anyattn.kernels.hopper.pipeline import Pipeline, Queue, post, stage
from anyattn.kernels.hopper.primitives import FIRST_FREE_BARRIER
from anyattn.kernels.hopper.tma_copy import Coords, feed_keys
from anyattn.kernels.portable.arguments import Slopes

ENDS, EDGE, IDLE, KEY = gl.constexpr(8), gl.constexpr(16), gl.constexpr(32), gl.constexpr(64)
# At most four steps' commands and two tiles' last ones are in use, so only the latter are handed back.
COMMANDS, ENDINGS, ENDED = gl.constexpr(8), gl.constexpr(2), gl.constexpr(FIRST_FREE_BARRIER.value)


class Shared(NamedTuple):
    k: Pipeline
    v: Pipeline
    q: Pipeline  # a stage is two buffers: queries, then the output's gradient
    statistics: Any  # these travel with q
    grad_scores: Any
    grad_scores_full: Any  # with a step's, a warpgroup also says that it has read those of the step before
    commands: Any
    commands_full: Any
    spare: Any


@gluon.jit
def _command(shared: Shared, c: gl.tensor, fields: gl.tuple) -> None:
    pipeline.write_message(shared.commands, c, fields)
    mbarrier.arrive(stage(shared.commands_full, c))


@gluon.jit
def _feed_queries(
    q: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    shared: Shared,
    n: gl.tensor,
    at: Coords,
    runs: gl.tuple,
) -> None:
    pipeline.reclaim(shared.q, n)
    full = stage(shared.q.full, n)
    mbarrier.expect(full, 2 * q.block_type.nbytes + statistics.block_type.nbytes)
    tma_copy.load(q, at, full, pipeline.paired(shared.q, n, 0))
    tma_copy.load(grad_out, at, full, pipeline.paired(shared.q, n, 1))
    tma_copy.load_statistics(statistics, *runs, full, stage(shared.statistics, n))


@gluon.jit
def _query_list(mask_blocks: MaskBlocks, tile: Work) -> gl.tuple:
    return masks.list_of(mask_blocks, tile, tile.head, tile.k_start, tile.first)


@gluon.jit
def _visit(
    mask_blocks: MaskBlocks, sizes: Sizes, tile: Work, shift: gl.tensor, block: gl.tensor, spec: Config
) -> gl.tuple:
    """A block's first query, this tile's rank among those that add to it, whether it is last, their count, `word`.

    The last result is whether the mask hides the tile's second half from the block.
    """
    M: gl.constexpr = spec.BLOCK
    if mask_blocks is None:
        row, word, hidden = block * M, gl.to_tensor(-1), gl.to_tensor(False)
        first, count = scheduler.key_blocks(row, M, tile.q_len, tile.k_len, shift, sizes, TILE)
        rank = tile.first // TILE - first
        last = rank == count - 1
    else:
        entry, row = masks.step_at(_query_list(mask_blocks, tile)[1], block, M)
        rank, last, count = entry >> masks.RANK & masks.INDEX, entry & masks.IS_LAST != 0, block * 0
        if spec.RANGES:
            word = masks.range_run(mask_blocks, tile, tile.first)
        else:
            word = masks.word_of(mask_blocks, tile, row, tile.first, spec, True)
        word = gl.where(entry & masks.IS_PARTIAL != 0, word, -1)
        hidden = (entry & masks.IS_LOWER != 0) & (row % TILE + M <= ROWS)
    return row, rank, last, count, word, hidden


@gluon.jit
def _sharers(
    mask_blocks: MaskBlocks, sizes: Sizes, split: BackwardSplit, tile: Work, parts: gl.tensor, M: gl.constexpr
) -> gl.tensor:
    """How many of a tile's work ids take part. The others end at once, since adding up dk and dv costs a few steps."""
    sharers = split.spread * parts
    if split.longest > 0:  # the same for all of a sequence's tiles, so that each waits only for lower work ids
        steps = gl.cdiv(gl.minimum(tile.q_len, sizes.left + sizes.right + TILE), M) * sizes.group
        sharers = gl.maximum(gl.minimum(gl.cdiv(steps, split.longest), sharers), 1)
    if mask_blocks is not None and (parts > 1) & (tile.k_len > 0):
        sharers = gl.where(_query_list(mask_blocks, tile)[0] > 0, sharers, 1)
    return sharers


@gluon.jit
def produce(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    statistics: tma.tensor_descriptor,
    table: gl.tensor,
    counter: gl.tensor,
    mask_blocks: MaskBlocks,
    slopes: Slopes,
    sizes: Sizes,
    split: BackwardSplit,
    shared: Shared,
    sends: Queue,
    spec: Config,
) -> None:
    """The last queries go first, so that neighbouring tiles meet in L2."""
    M: gl.constexpr = spec.BLOCK
    PIECES: gl.constexpr = 2 * shared.k.buffers.shape[2] // ROWS  # in a warpgroup's rows of the two gradients
    t, n, m, c = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    # Even the first work id is drawn: a program that has not started must hold none that others wait for.
    request, working = pipeline.request_work_id(counter, True), gl.to_tensor(True)
    while working:
        work_id, part, parts = pipeline.collect_work_id(request), gl.to_tensor(0), gl.to_tensor(1)
        if work_id >= split.intact:
            parts = split.parts
            work_id, part = split.intact + (work_id - split.intact) // parts, (work_id - split.intact) % parts
        tile, index = scheduler.tile_of(table, sizes, work_id, 1, False)
        working = tile.k_len > 0
        sharers = _sharers(mask_blocks, sizes, split, tile, parts, M)
        if (tile.head % split.spread + part >= sharers) & working:
            request = pipeline.request_work_id(counter, True)
        elif working:
            kv_head, present = tile.head // split.spread, gl.minimum(tile.k_len - tile.first, TILE) * KEY
            # This tile's gradients are shared by its parts, or by the programs that its heads are spread over.
            own_slot = gl.where(split.spread > 1, index * sizes.kv_heads + kv_head, work_id - split.intact)
            own_rank = part + tile.head - kv_head * split.spread
            own = reduction.role(split.key_slots + own_slot * PIECES, own_rank, own_rank == sharers - 1, split.ordered)
            first_head, end_head = part_of(sizes.group, own_rank - part, gl.where(parts > 1, 1, sharers))
            heads, first_head = end_head - first_head, kv_head * sizes.group + first_head
            if parts == heads:
                heads, first_head, part, parts = gl.to_tensor(1), first_head + part, part * 0, gl.to_tensor(1)
            first_step, shift = n, scheduler.diagonal(tile.q_len, tile.k_len, sizes)
            first, total = scheduler.query_blocks(tile.first, tile.q_len, tile.k_len, shift, sizes, M)
            if mask_blocks is not None:
                first = 0
                total = _query_list(mask_blocks, tile)[0] * (TILE // M)
            before, end = part_of(total, part, parts)
            last_block, count, block, member = first + total - 1 - before, end - before, n * 0, n * 0
            for _ in range(count * heads):
                row, rank, last, senders, word, hidden = _visit(
                    mask_blocks, sizes, tile, shift, last_block - block, spec
                )
                if mask_blocks is None or row < tile.q_len:
                    head, gap = first_head + member, tile.first - shift - row
                    slot = scheduler.sum_slot(table, sizes, tile.sequence, tile.q_start, tile.k_start, row, head, M)
                    at = tma_copy.coords(q, tile.sequence, tile.q_start, tile.q_len, row, head)
                    role = reduction.role(slot, rank, last, split.ordered)
                    if spec.RANGES:
                        role = reduction.without_waiting(role, split.ordered)
                    if table is None and mask_blocks is None:
                        line = tile.sequence * sizes.heads + head
                        reused = line % split.reuse_after * gl.cdiv(sizes.q_len, M) + row // M
                        role = reduction.with_reuse(role, reused, line // split.reuse_after, senders)
                    low, high = gap - sizes.right, gap + sizes.left
                    edge = (low + TILE - 1 > 0) | (high < M - 1) | (present < TILE * KEY) | (word >= 0)
                    idle = hidden | (low + ROWS >= M) | (present <= ROWS * KEY)
                    state = role[0] + gl.where(edge, EDGE, 0) + gl.where(idle, IDLE, 0) + present
                    fields: gl.tuple = (state, low, high, word)
                    if shared.commands.shape[1] > 4:
                        term = head
                        if slopes is not None:
                            term = options.load_slopes(slopes, tile.sequence, head).to(gl.int32, bitcast=True)
                        fields += (tile.q_start + row, tile.k_start + tile.first, term, tile.sequence)
                    _command(shared, c, fields)
                    post(sends, m, role + at)
                    run = scheduler.first_run(table, sizes, tile.sequence, tile.q_start, head)
                    _feed_queries(q, grad_out, statistics, shared, n, at, (run, tile.q_len, row))
                    if n == first_step:
                        keys = tma_copy.coords(k, tile.sequence, tile.k_start, tile.k_len, tile.first, kv_head)
                        spoiled = (
                            None
                            if mask_blocks is None
                            else masks.spoiled_line(mask_blocks, sizes, tile, tile.first, kv_head)
                        )
                        feed_keys(v, keys, shared.v, t, mask_blocks, spoiled, shared.spare)
                        feed_keys(k, keys, shared.k, t, mask_blocks, spoiled, shared.spare)
                        t += 1
                    n, m, c = n + 1, m + 1, c + 1
                if split.by_head != 0:
                    block, member = pipeline.advance(block, member, count)
                else:
                    member, block = pipeline.advance(member, block, heads)
            request = pipeline.request_work_id(counter, True)
            pipeline.take_back(ENDED, ENDINGS, c - n)
            _command(shared, c, (own[0] + ENDS + present, tile.sequence, tile.k_start + tile.first, kv_head))
            c += 1
            for piece in range(gl.where(own[0] == reduction.ALONE, 0, PIECES)):
                post(sends, m, (own[0], own[1] + piece, own[2], own[3], 0, 0, -1))
                m += 1
    _command(shared, c, (reduction.STOP + ENDS,))
    post(sends, m, (reduction.STOP,))
