"""The forward's two single warps: one draws tiles and plans them, and the other loads their blocks.

A row is one token of one query head. `t` counts a program's tiles, and `n` its blocks of keys. The loader describes
each tile in a note (blocks, outer, token, head), with no blocks once the work has run out, and `~slot` as `outer` for a
part of a tile. It describes each block in a note (right, left, last, word, clear): the tile's first token sees the
block's keys `left` to `right`, nobody sees any past `last`, `word` finds the mask's bits or is negative, and the next
`clear` blocks need no mask.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anyattn.kernels.hopper import copies, masks, pipeline, schedule
from anyattn.kernels.hopper.arguments import ROWS, TILE, Cells, Sizes, Spec
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.last_wave import Cut
from anyattn.kernels.hopper.pipeline import Queue, Ring, paired, reclaim, signal, stage, wait, wait_empty
from anyattn.kernels.tiles import Work

_NOTICE = gl.constexpr(3)  # blocks before a tile's end at which the next is drawn: late for balance, but in time


class Shared(NamedTuple):
    q: Ring  # a stage is two buffers, one for each warpgroup
    k: Ring
    v: Ring
    tile_notes: Any  # these travel with q
    block_notes: Any  # and these with k
    spare: Any


@gluon.jit
def _entries(cells: Cells, sizes: Sizes, tile: Work, spec: Spec) -> gl.tensor:
    return masks.query_list(cells, sizes, masks.plane(cells, tile.sequence, tile.head), tile.first // spec.FOLD // TILE)


@gluon.jit
def plan(table: gl.tensor, counter: gl.tensor, cells: Cells, cut: Cut, sizes: Sizes, plans: Queue, spec: Spec) -> None:
    """A plan is a tile, its key head, the first and the number of its own blocks and of its prompt's, and its slot."""
    TOKENS: gl.constexpr = TILE // spec.FOLD
    sizes = schedule.narrowed(sizes)
    t, ticket, working, short = gl.to_tensor(0), gl.program_id(0), gl.to_tensor(True), gl.to_tensor(False)
    while working:
        early = short
        request = pipeline.request_ticket(counter, early)
        slot = gl.to_tensor(-1)
        if cut is not None:
            slot, parts = ticket - cut.intact.to(gl.int32), cut.parts.to(gl.int32)
            ticket -= gl.where(slot > 0, slot - slot // parts, 0)
        tile = schedule.draw(table, sizes, ticket, spec.FOLD, True)[0]
        token, working = tile.first // spec.FOLD, tile.q_len > 0
        shift = schedule.diagonal(tile.q_len, tile.k_len, sizes)
        own = schedule.key_blocks(token, TOKENS, tile.q_len, tile.k_len, shift, sizes, spec.BLOCK)
        if cells is not None:
            own = own[0], gl.load(_entries(cells, sizes, tile, spec), working, 0)
        if cut is not None and slot >= 0:
            own = schedule.share(own[1], slot % parts, parts)
        prompt = t * 0, t * 0
        if spec.PROMPTS:
            prompt = schedule.key_blocks(token, TOKENS, tile.q_len, tile.prompt_len, tile.prompt_len, sizes, spec.BLOCK)
        pipeline.post(plans, t, tile + (tile.head * spec.FOLD // sizes.group,) + own + prompt + (slot,))  # noqa: RUF005
        t, short = t + 1, own[1] + prompt[1] <= _NOTICE
        if not early:
            if not short:
                wait_empty(plans.empty, t)
            request = pipeline.request_ticket(counter, True)
        ticket = gl.num_programs(0) + pipeline.collect_ticket(request)


@gluon.jit
def _announce(
    q: tma.tensor_descriptor, shared: Shared, t: gl.tensor, tile: Work, blocks: gl.tensor, slot: gl.tensor, spec: Spec
) -> None:
    at = copies.place(q, tile.sequence, tile.q_start, tile.q_len, tile.first // spec.FOLD, tile.head * spec.FOLD)
    reclaim(shared.q, t)
    outer = gl.where(slot < 0, at.outer, ~slot)
    pipeline.write_note(shared.tile_notes, t, (gl.where(tile.q_len > 0, blocks, 0), outer, at.token, at.head))
    mbarrier.expect(stage(shared.q.full, t), 2 * q.block_type.nbytes)
    for half in gl.static_range(2):
        rows = Place(at.outer, at.token + half * (ROWS // spec.FOLD), at.head)
        copies.load(q, rows, stage(shared.q.full, t), paired(shared.q, t, half))


@gluon.jit
def load(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    cells: Cells,
    sizes: Sizes,
    shared: Shared,
    plans: Queue,
    spec: Spec,
) -> None:
    """Blocks go last to first, and keys one block ahead of values, across tiles too. A tile with no keys gets zeros."""
    sizes = schedule.narrowed(sizes)
    t, n, working = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    behind, behind_word = Place(n, n, n), n
    while working:
        wait(plans.full, t)
        note = pipeline.read_note(plans.notes, t)
        tile = Work(*note[:9])
        kv_head, first, own, prompt_first, prompt_count, slot = note[9:15]
        token, count, working = tile.first // spec.FOLD, own + prompt_count, tile.q_len > 0
        blocks = gl.maximum(count, 1)
        _announce(q, shared, t, tile, blocks, slot, spec)
        for step in range(blocks):
            if step == gl.maximum(blocks - _NOTICE, 0):
                signal(plans.empty, t)
            start, length, shift = tile.k_start, tile.k_len, schedule.diagonal(tile.q_len, tile.k_len, sizes)
            block, word = first + own - 1 - step, gl.to_tensor(-1)
            if cells is not None:
                entry = gl.load(_entries(cells, sizes, tile, spec) + (own - step), own > 0, 0)
                block = entry & masks.INDEX
                cell = masks.stored_cell(cells, tile.sequence, token // TILE, block)
                word = gl.where(entry & masks.IS_PARTIAL != 0, (cell * 2 * TILE + token % TILE) * 4, -1)
            if spec.PROMPTS:  # noqa: SIM102 (one test is made when compiling)
                if step >= own:
                    start, length, shift = tile.prompt_start, tile.prompt_len, tile.prompt_len
                    block = prompt_first + count - 1 - step
            key = gl.where(count > 0, block * spec.BLOCK, sizes.k_len)
            at, diagonal = copies.place(k, tile.sequence, start, length, key, kv_head), token + shift - key
            left, clear = diagonal - sizes.left, n * 0
            if cells is None:
                within = -(left + TILE // spec.FOLD - 1) // spec.BLOCK  # the window's edge is this many blocks on
                run = gl.minimum(gl.where(step < own, own - 1 - step, blocks), blocks - 1 - step)
                clear = gl.where(diagonal + sizes.right >= -1, gl.maximum(gl.minimum(run, within), 0), 0)
            reclaim(shared.k, n)
            pipeline.write_note(shared.block_notes, n, (diagonal + sizes.right, left, length - 1 - key, word, clear))
            copies.fetch(k, at, stage(shared.k.full, n), stage(shared.k.buffers, n))
            if n > 0:
                copies.feed_keys(v, behind, shared.v, n - 1, cells, sizes, behind_word >= 0, shared.spare)
            behind, behind_word, n = at, word, n + 1
        t += 1
