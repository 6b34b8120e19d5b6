"""The forward's scheduler warp, which picks tiles, and its producer warp, which loads their blocks.

A row is one token of one query head. `t` counts a program's tiles, and `n` its blocks of keys. The producer describes
each tile in a message (blocks, outer, token, head), with no blocks once the work has run out, and `~slot` as `outer`
for a split of a tile. It describes each block in a `Block`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anyattn.kernels.common.tiles import Work, part_of
from anyattn.kernels.hopper import masks, pipeline, scheduler, tma_copy
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, MaskBlocks, Sizes
from anyattn.kernels.hopper.pipeline import LANES, Pipeline, Queue, paired, reclaim, signal, stage, wait, wait_empty
from anyattn.kernels.hopper.split_kv import SplitKV
from anyattn.kernels.hopper.tma_copy import Coords
from anyattn.kernels.portable.scores import INFINITY

_NOTICE = gl.constexpr(3)  # blocks before a tile's end at which the next is drawn: late for balance, but in time


class Block(NamedTuple):
    right: Any  # the tile's first token sees the block's keys `left` to `right`
    left: Any
    last: Any  # nobody sees any past this
    word: Any  # it finds a partial block's bits or ranges, and is negative for a full one
    clear: Any  # so many of the next blocks need no mask
    query: Any  # the rest is sent only if an option needs it: the first tokens on their axes, and the first head
    key: Any
    head: Any
    sequence: Any
    diagonal: Any  # the first token's, in the block


class Shared(NamedTuple):
    q: Pipeline  # a stage is two buffers, one for each warpgroup
    k: Pipeline
    v: Pipeline
    tile_messages: Any  # these travel with q
    block_messages: Any  # and these with k
    spare: Any


@gluon.jit
def _key_list(mask_blocks: MaskBlocks, tile: Work, spec: Config) -> gl.tuple:
    count, entries = masks.list_of(mask_blocks, tile, tile.head, tile.q_start, tile.first // spec.PACK_GQA)
    return masks.steps_of(count, entries, tile.k_len, spec.BLOCK), entries


@gluon.jit
def _write_empty(results: gl.tuple, sizes: Sizes, tile: Work, spec: Config) -> None:
    """A dense tile that a mask leaves no keys would keep the warpgroups as long as a block and a half."""
    out, lse, sinks = results
    first, lead, row = tile.first // spec.PACK_GQA, tile.head * spec.PACK_GQA, gl.arange(0, TILE, LANES)
    token, head, row_lse = first + row // spec.PACK_GQA, lead + row % spec.PACK_GQA, -INFINITY
    if sinks is not None:
        row_lse = gl.load(sinks + head).to(gl.float32)
    gl.store(
        lse + (tile.sequence * sizes.heads + head).to(gl.int64) * sizes.q_len + token, row_lse, token < sizes.q_len
    )
    for member in range(spec.PACK_GQA):
        tma_copy.clear(
            out, Coords(tile.sequence, first, lead + member), gl.minimum(tile.q_len - first, TILE // spec.PACK_GQA)
        )


@gluon.jit
def schedule(
    results: gl.tuple,
    table: gl.tensor,
    counter: gl.tensor,
    mask_blocks: MaskBlocks,
    split: SplitKV,
    sizes: Sizes,
    queue: Queue,
    spec: Config,
) -> None:
    """Posts each tile, its key head, the first and number of its blocks, and its slot."""
    TOKENS: gl.constexpr = TILE // spec.PACK_GQA
    sizes = scheduler.as_int32(sizes)
    t, work_id, working, short = gl.to_tensor(0), gl.program_id(0), gl.to_tensor(True), gl.to_tensor(False)
    while working:
        early = short
        request = pipeline.request_work_id(counter, early)
        slot = gl.to_tensor(-1)
        if split is not None:
            slot, parts = work_id - split.intact.to(gl.int32), split.parts.to(gl.int32)
            work_id -= gl.where(slot > 0, slot - slot // parts, 0)
        tile = scheduler.tile_of(table, sizes, work_id, spec.PACK_GQA, True)[0]
        token, working = tile.first // spec.PACK_GQA, tile.q_len > 0
        shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
        own = scheduler.key_blocks(token, TOKENS, tile.q_len, tile.k_len, shift, sizes, spec.BLOCK)
        if mask_blocks is not None:
            own = own[0], _key_list(mask_blocks, tile, spec)[0]
        if split is not None and slot >= 0:
            begin, end = part_of(own[1], slot % parts, parts)
            own = begin, end - begin
        if results[0] is not None and working & (own[1] == 0):
            _write_empty(results, sizes, tile, spec)
        else:
            kv_head = tile.head * spec.PACK_GQA // sizes.group
            pipeline.post(queue, t, tile + (kv_head,) + own + (slot,))  # noqa: RUF005
            t += 1
        short = own[1] <= _NOTICE
        if not early:
            if not short:
                wait_empty(queue.empty, t)
            request = pipeline.request_work_id(counter, True)
        work_id = gl.num_programs(0) + pipeline.collect_work_id(request)


@gluon.jit
def _announce(
    q: tma.tensor_descriptor, shared: Shared, t: gl.tensor, tile: Work, blocks: gl.tensor, slot: gl.tensor, spec: Config
) -> None:
    at = tma_copy.coords(
        q, tile.sequence, tile.q_start, tile.q_len, tile.first // spec.PACK_GQA, tile.head * spec.PACK_GQA
    )
    reclaim(shared.q, t)
    outer = gl.where(slot < 0, at.outer, ~slot)
    pipeline.write_message(shared.tile_messages, t, (gl.where(tile.q_len > 0, blocks, 0), outer, at.token, at.head))
    mbarrier.expect(stage(shared.q.full, t), 2 * q.block_type.nbytes)
    for half in gl.static_range(2):
        rows = Coords(at.outer, at.token + half * (ROWS // spec.PACK_GQA), at.head)
        tma_copy.load(q, rows, stage(shared.q.full, t), paired(shared.q, t, half))


@gluon.jit
def produce(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    mask_blocks: MaskBlocks,
    sizes: Sizes,
    shared: Shared,
    queue: Queue,
    spec: Config,
) -> None:
    """Blocks go last to first, and keys one block ahead of values, across tiles too. A tile with no keys gets zeros."""
    sizes = scheduler.as_int32(sizes)
    t, n, working = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(True)
    behind, behind_line = Coords(n, n, n), n
    while working:
        wait(queue.full, t)
        message = pipeline.read_message(queue.messages, t)
        tile = Work(*message[:7])
        kv_head, first, count, slot = message[7:11]
        token, working = tile.first // spec.PACK_GQA, tile.q_len > 0
        blocks = gl.maximum(count, 1)
        _announce(q, shared, t, tile, blocks, slot, spec)
        if mask_blocks is not None:
            listed = _key_list(mask_blocks, tile, spec)[1]
        for step in range(blocks):
            if step == gl.maximum(blocks - _NOTICE, 0):
                signal(queue.empty, t)
            shift = scheduler.diagonal(tile.q_len, tile.k_len, sizes)
            block, word, line = first + count - 1 - step, gl.to_tensor(-1), gl.to_tensor(-1)
            if mask_blocks is not None:
                ahead = 1 + gl.arange(0, 32, LANES)
                entry, key = masks.step_at(listed, count - 1 - step, spec.BLOCK)
                later, later_key = masks.step_at(listed, count - 1 - step - ahead, spec.BLOCK)
                block = key // spec.BLOCK
                if spec.RANGES:
                    word = masks.range_run(mask_blocks, tile, key)
                else:
                    word = masks.word_of(mask_blocks, tile, token, key, spec, False)
                word = gl.where((entry & masks.IS_PARTIAL != 0) & (count > 0), word, -1)
                line = gl.where(word >= 0, masks.spoiled_line(mask_blocks, sizes, tile, key, kv_head), -1)
            key = gl.where(count > 0, block * spec.BLOCK, sizes.k_len)
            at, diagonal = (
                tma_copy.coords(k, tile.sequence, tile.k_start, tile.k_len, key, kv_head),
                token + shift - key,
            )
            left, clear = diagonal - sizes.left, n * 0
            if mask_blocks is None:
                within = -(left + TILE // spec.PACK_GQA - 1) // spec.BLOCK  # the window's edge is this many blocks on
                clear = gl.where(diagonal + sizes.right >= -1, gl.maximum(gl.minimum(blocks - 1 - step, within), 0), 0)
            else:
                seen = token + shift - later_key
                edge = (seen + sizes.right < spec.BLOCK - 1) | (seen - sizes.left + TILE // spec.PACK_GQA - 1 > 0)
                clear = gl.min(gl.where(edge | (later & masks.IS_PARTIAL != 0), ahead - 1, 32), 0)
            fields: gl.tuple = (diagonal + sizes.right, left, tile.k_len - 1 - key, word, clear)
            if shared.block_messages.shape[1] > 8:
                first_key = gl.where(count > 0, tile.k_start + key, 0)
                fields += (tile.q_start + token, first_key, tile.head * spec.PACK_GQA, tile.sequence, diagonal)
            reclaim(shared.k, n)
            pipeline.write_message(shared.block_messages, n, fields)
            tma_copy.fetch(k, at, stage(shared.k.full, n), stage(shared.k.buffers, n))
            if n > 0:
                tma_copy.feed_keys(v, behind, shared.v, n - 1, mask_blocks, behind_line, shared.spare)
            behind, behind_line, n = at, line, n + 1
        t += 1
