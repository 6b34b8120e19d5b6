"""Memory through which the passes above head size 128 hand each other scores, and save three matmuls of eight.

The values' pass leaves each step's weights, times the soft cap's slope. The keys' pass turns them into the scores'
gradient, ds, and dq is then one matmul. An entry is 128 keys by 64 queries, and the queries are
`shuffled` so that each thread of a warpgroup holds runs of 8.
"""

import collections
import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import Work, tile_list
from anyattn.kernels.formulas import formula
from anyattn.kernels.hopper import heuristics, scheduler, wgmma
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import descriptors, memory
from anyattn.kernels.portable.arguments import Rows, operand, rows

_ROWS, _TILE = ROWS.value, TILE.value
_AREA = tl.constexpr(_TILE * _ROWS)
# Times the queries' bytes: what FlashAttention-2 spends on float32 sums, and on copies of grouped heads' gradients.
_MOST_BYTES, _MOST_GROUPED_BYTES = 2, 4
_STAGES = 7  # Triton gives half of them to the loads of the entries' starts, which leaves four blocks under way


class DsWorkspace(NamedTuple):
    entries: Tensor  # a tile's are together, in the order of its steps
    starts: Tensor  # int32 [key heads, slots]: each tile's first entry
    used: Tensor  # int32 [1]: a zero, from which tiles take their entries
    slots: Any


@functools.lru_cache(4096)
def _walks(q_len: int, k_len: int, shift: int, left: int, right: int) -> tuple[int, int]:
    """How many blocks of queries a sequence's tiles of keys meet: in all, and at most."""
    spans = (
        (max(key - shift - right, 0), min(min(key + _TILE, k_len) - 1 - shift + left, q_len - 1))
        for key in range(0, k_len, _TILE)
    )
    counts = [high // _ROWS + 1 - low // _ROWS for low, high in spans if low <= high]
    return sum(counts), max(counts, default=0)


def _steps(call: Call, sizes: Sizes) -> tuple[int, int]:
    """Bounds on one head's steps, and on those of one of its tiles."""
    if call.packing is None:
        shift = 0 if call.top_left else sizes.k_len - sizes.q_len
        total, most = formula(_walks)(sizes.q_len, sizes.k_len, shift, sizes.left, sizes.right)
        return total * sizes.sequences, most
    if call.packing is not call.kv_packing or (lengths := call.packing.sorted_lengths()) is None:
        most = min(cdiv(sizes.q_len, _ROWS), cdiv(sizes.left + sizes.right + _TILE, _ROWS) + 1)
        return (sizes.k_len // _TILE + sizes.sequences) * most, most
    return _packed_walks(lengths, sizes.left, sizes.right)


@formula
def _packed_walks(lengths: tuple[int, ...], left: int, right: int) -> tuple[int, int]:
    walks = [(_walks(n, n, 0, left, right), count) for n, count in collections.Counter(lengths).items()]
    return sum(walk[0] * count for walk, count in walks), max((walk[1] for walk, _ in walks), default=0)


def room(call: Call, sizes: Sizes, num_sms: int) -> tuple[int, int] | None:
    """How many key heads go at a time, and the entries that they need; None if too few would fit."""
    steps, longest = _steps(call, sizes)
    elements = call.q.numel() * (_MOST_BYTES if sizes.group == 1 else _MOST_GROUPED_BYTES)
    fitting = elements // max(steps * sizes.group * _AREA.value, 1)
    if fitting == 0:
        return None
    heads = cdiv(sizes.kv_heads, cdiv(sizes.kv_heads, fitting))
    if heads < sizes.kv_heads and steps * heads < longest * num_sms:  # most would wait for the longest tiles
        return None
    return heads, max(steps * sizes.group * heads, 1)


def allocate(call: Call, sizes: Sizes, heads: int, entries: int, used: Tensor) -> DsWorkspace:
    slots = heuristics.slots(call, sizes, sizes.k_len, _TILE)
    return DsWorkspace(call.q.new_empty((entries, _AREA.value)), used.new_empty((heads, slots)), used, slots)


def multiply_keys(call: Call, sizes: Sizes, workspace: DsWorkspace, k: Tensor, grad_q: Tensor) -> None:
    """Writes the queries' gradient. `sizes`, `k` and `grad_q` are those of the workspace's heads."""
    tiles, keys = tile_list(call, "q", _TILE), operand(k, _TILE)  # in one part, or ptxas serialises the matmuls
    plan_of(k).launch(
        _multiply_keys,
        (tiles.size * sizes.heads,),
        k=keys,
        k_descriptor=descriptors.blocks_of(keys, _ROWS),
        grad_q=rows(grad_q, _TILE),
        workspace=workspace,
        table=tiles.table,
        sizes=heuristics.independent(sizes, tiles.size, sizes.heads, 2 * k.shape[-1] / sizes.group),
        scale=heuristics.scales(call).gradient,
        num_warps=8,
        num_stages=_STAGES,
    )


@triton.jit
def start_of(
    workspace: DsWorkspace, table: tl.tensor, sizes: Sizes, tile: Work, kv_head: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Where the first entry is noted for the tile that has this key."""
    skipped = scheduler.first_slot(table, sizes.k_len, tile.sequence, tile.k_start, TILE)
    return workspace.starts + (kv_head * workspace.slots.to(tl.int32) + skipped + key // TILE)


@gluon.jit
def _shuffled(x: gl.tensor) -> gl.tensor:
    """Its own inverse."""
    return x.reshape(ROWS, 2, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, ROWS)


@gluon.jit
def _runs(entries: gl.tensor, half: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """A warpgroup's half of an entry, as `[warp, row, element]`."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1, RUN], [1, 8, 4], [4, 1, 1], [2, 1, 0])
    warp = gl.arange(0, 4, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    element = gl.arange(0, 8 * RUN, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    # With a thread's own offset in one address, its runs' are constants.
    own, constant = (
        (warp * 16 + row % 8) * 8 * RUN + element % (4 * RUN),
        row // 8 * 64 * RUN + element // (4 * RUN) * 4 * RUN,
    )
    return entries + half.to(gl.int64) * (8 * RUN * ROWS) + own + constant


@gluon.jit
def write(workspace: DsWorkspace, entry: gl.tensor, HALF: gl.constexpr, x: gl.tensor) -> None:
    runs = _runs(workspace.entries, 2 * entry + HALF, 8)
    gl.store(runs, gl.convert_layout(_shuffled(x).reshape(4, 16, ROWS), runs.type.layout, assert_trivial=True))


@gluon.jit
def read(workspace: DsWorkspace, entry: gl.tensor, HALF: gl.constexpr, exists: gl.tensor) -> gl.tensor:
    """As words: carried around a loop, each element would get a register."""
    return gl.load(_runs(workspace.entries.to(gl.pointer_type(gl.int32)), 2 * entry + HALF, 4), exists)


@gluon.jit
def unpacked(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    pairs = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(DTYPE, bitcast=True).to(gl.float32)
    return gl.convert_layout(_shuffled(pairs.reshape(ROWS, ROWS)), wgmma.layout(ROWS), assert_trivial=True)


@triton.jit
def _multiply_keys(
    k: Rows,
    k_descriptor: tl.tensor,
    grad_q: Rows,
    workspace: DsWorkspace,
    table: tl.tensor,
    sizes: Sizes,
    scale: tl.tensor,
) -> None:
    sizes = scheduler.as_int32(sizes)
    tile = scheduler.tile_of(table, sizes, tl.program_id(0), 1, True)[0]
    shift, kv_head = scheduler.diagonal(tile.q_len, tile.k_len, sizes), tile.head // sizes.group
    first, count = scheduler.key_blocks(tile.first, TILE, tile.q_len, tile.k_len, shift, sizes, ROWS)
    offset, row, total = tl.arange(0, ROWS), tl.arange(0, TILE), memory.zeros(k, TILE)
    for step in range(tl.where(tile.q_len > 0, count, 0)):
        key = (first + step) * ROWS
        lowest, met = scheduler.query_blocks(key // TILE * TILE, tile.q_len, tile.k_len, shift, sizes, ROWS)
        visit = lowest + met - 1 - tile.first // ROWS - row // ROWS
        entry = (
            tl.load(start_of(workspace, table, sizes, tile, kv_head, key))
            + visit * sizes.group
            + tile.head % sizes.group
        )
        at = entry.to(tl.int64)[None, :] * _AREA + ((key % TILE + offset)[:, None] * ROWS + row[None, :] % ROWS)
        grad_scores = tl.load(workspace.entries + at, ((visit >= 0) & (visit < met))[None, :], 0.0)
        tokens = memory.Tokens(tile.sequence, tile.k_start + key, offset, offset < tile.k_len - key)
        keys = memory.stream(k, k_descriptor, tokens, kv_head, tile.k_start + tile.k_len, True)
        total = memory.add_matmul(total, grad_scores.T, keys, None)
    row = row & ~30 | (row & 6) << 2 | (row & 24) >> 2  # as `_shuffled` does
    readers = memory.Tokens(tile.sequence, tile.q_start + tile.first, row, row < tile.q_len - tile.first)
    memory.store(grad_q, total, scale, readers, tile.head, 0)
