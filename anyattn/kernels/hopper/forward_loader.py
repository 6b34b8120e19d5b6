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

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.hopper import copies, masks, pipeline, schedule
from anyattn.kernels.hopper.arguments import ROWS, TILE, Cells, Sizes, Spec
from anyattn.kernels.hopper.copies import Place
from anyattn.kernels.hopper.last_wave import Cut
from anyattn.kernels.hopper.pipeline import LANES, Queue, Ring, paired, reclaim, signal, stage, wait, wait_empty
from anyattn.kernels.portable.scores import INFINITY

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
def _write_empty(results: gl.tuple, sizes: Sizes, tile: Work, spec: Spec) -> None:
    """A dense tile that a mask leaves no keys would keep the warpgroups as long as a block and a half."""
    out, lse, sinks = results
    first, lead, row = tile.first // spec.FOLD, tile.head * spec.FOLD, gl.arange(0, TILE, LANES)
    token, head, natural = first + row // spec.FOLD, lead + row % spec.FOLD, -INFINITY
    if sinks is not None:
        natural = gl.load(sinks + head).to(gl.float32)
    gl.store(
        lse + (tile.sequence * sizes.heads + head).to(gl.int64) * sizes.q_len + token, natural, token < sizes.q_len
    )
    for member in range(spec.FOLD):
        copies.clear(out, Place(tile.sequence, first, lead + member), gl.minimum(tile.q_len - first, TILE // spec.FOLD))


@gluon.jit
def plan(
    results: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    cells: Cells,
    cut: Cut,
    sizes: Sizes,
    plans: Queue,
    spec: Spec,
) -> None:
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
            begin, end = part_of(own[1], slot % parts, parts)
            own = begin, end - begin
        prompt = t * 0, t * 0
        if spec.PROMPTS:
            prompt = schedule.key_blocks(token, TOKENS, tile.q_len, tile.prompt_len, tile.prompt_len, sizes, spec.BLOCK)
        if cells is not None and working & (own[1] == 0):
            _write_empty(results, sizes, tile, spec)
        else:
            kv_head = tile.head * spec.FOLD // sizes.group
            pipeline.post(plans, t, tile + (kv_head,) + own + prompt + (slot,))  # noqa: RUF005
            t += 1
        short = own[1] + prompt[1] <= _NOTICE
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
                entries, ahead = _entries(cells, sizes, tile, spec) + (own - step), 1 + gl.arange(0, 32, LANES)
                entry, later = (
                    gl.load(entries, own > 0, 0),
                    gl.load(entries + -ahead, ahead < own - step, masks.IS_PARTIAL),
                )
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
            else:
                seen = token + shift - (later & masks.INDEX) * spec.BLOCK
                edge = (seen + sizes.right < spec.BLOCK - 1) | (seen - sizes.left + TILE // spec.FOLD - 1 > 0)
                clear = gl.min(gl.where(edge | (later & masks.IS_PARTIAL != 0), ahead - 1, 32), 0)
            reclaim(shared.k, n)
            pipeline.write_note(shared.block_notes, n, (diagonal + sizes.right, left, length - 1 - key, word, clear))
            copies.fetch(k, at, stage(shared.k.full, n), stage(shared.k.buffers, n))
            if n > 0:
                copies.feed_keys(v, behind, shared.v, n - 1, cells, sizes, behind_word >= 0, shared.spare)
            behind, behind_word, n = at, word, n + 1
        t += 1
