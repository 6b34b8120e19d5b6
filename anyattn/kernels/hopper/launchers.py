"""Allocates the results of a call and launches its kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels import portable as plain
from anyattn.kernels.common.tiles import tile_list
from anyattn.kernels.hopper import (
    backward_kernel,
    forward_kernel,
    last_wave,
    ledger,
    masks,
    plans,
    statistics,
    sums,
    wide_kernel,
)
from anyattn.kernels.hopper.arguments import ROWS, RUN, TILE, Cells, Sizes, Spec
from anyattn.kernels.hopper.copies import blocks_of, floats_of, statistics_of, strided
from anyattn.kernels.hopper.crews import launchers as crews
from anyattn.kernels.hopper.ledger import Ledger
from anyattn.kernels.launch import launch, target
from anyattn.kernels.portable.arguments import rows, stats

_ROWS, _TILE = ROWS.value, TILE.value
_MOST_FOLDED = 16


def padded_sizes(size: int, value_size: int) -> tuple[int, int]:
    """What the kernels work with; the copy engine fills the rest with zeros."""
    larger = max(size, value_size)
    return (64, 64) if larger <= 64 else (128, 128) if larger <= 128 else (256, 128 if value_size <= 128 else 256)


def _needs_plain(call: Call) -> bool:
    """Whether it has options that the kernels with two warpgroups lack."""
    return not masks.can_scan(call) or call.dropout > 0 or call.bias is not None


def forward(call: Call) -> Attended:
    sizes = plans.measure(call)
    if crews.suits_forward(call, sizes):
        return crews.forward(call, sizes)
    size, value_size = padded_sizes(call.q.shape[-1], call.v.shape[-1])
    # Blocks of 128 keys are mostly waste in a narrow window, which at head size 64 outweighs their speed.
    if _needs_plain(call) or (size == 64 and plans.is_narrow(sizes)):
        return plain.forward(call)
    q, k, v = map(with_aligned_rows, call[:3])
    block, cells = 128 if size < 256 else 64, masks.scan(call, sizes, call.training)
    # A descriptor's box is a power of two.
    fold = 1 if cells and cells.planes > 1 else min(sizes.group & -sizes.group, _MOST_FOLDED)
    tiles = tile_list(call, "q", _TILE, fold)
    processors, streamed = target(q.device).processors, 2 * (size + value_size) * fold / sizes.group
    least = plans.causal_tokens(call, processors, fold)
    sizes = plans.independent(sizes, tiles.size, sizes.heads // fold, streamed, least)
    out, lse = empty_output(call.q, v.shape[-1]), empty_lse(q, torch.float32)
    cut = last_wave.plan(call, sizes, block, processors)
    launch(
        forward_kernel.attend,
        q.device,
        (min(sizes.tickets * (cut.parts if cut else 1), processors),),
        *(blocks_of(q, _ROWS // fold, size, fold), blocks_of(k, block, size), blocks_of(v, block, value_size)),
        *(blocks_of(out, _ROWS // fold, min(value_size, 128), fold), lse),
        *(None if call.sinks is None else call.sinks.contiguous(), tiles.table, lse.new_zeros(1, dtype=torch.int32)),
        *(cells, cells and strided(out), cut, sizes, plans.scales(call)),
        spec=Spec(block, fold, call.softcap is not None, call.has_prompts),
    )
    if cut:
        last_wave.join(cut, out, lse, sizes, fold)
    return Attended(out, lse, cells if call.training else None)


class _Backward(NamedTuple):
    call: Call
    attended: Attended
    grad_out: Tensor
    grad_lse: Tensor | None
    grads: list[Tensor]

    def prepare(self, sizes: Sizes, block: int, cells: Cells | None, counters: int) -> tuple[Tensor, Tensor, Any]:
        """The queries' statistics, that many zeros, and the sinks' gradient."""
        call, tiles = self.call, tile_list(self.call, "q", block)
        runs = plans.slots(call, sizes, sizes.q_len, RUN.value) * sizes.heads
        levels = call.q.new_empty((max(1, runs), 2, RUN.value), dtype=torch.float32)
        zeros = call.q.new_empty(counters, dtype=torch.int32)
        sinks = None if call.sinks is None else call.sinks.contiguous()
        sink_parts: Any = None if sinks is None else levels.new_empty((tiles.size, sizes.heads))
        launch(
            statistics.prepare,
            call.q.device,
            (tiles.size * sizes.heads,),
            *(rows(self.attended.out), rows(self.grad_out), rows(self.grads[0]), stats(self.attended.lse)),
            *(None if self.grad_lse is None else stats(self.grad_lse), sinks, sink_parts, levels, zeros),
            *(tiles.table, cells, sizes, counters),
            M=block,
            num_warps=8,
        )
        return levels, zeros, None if sinks is None else sink_parts.sum(0).to(sinks.dtype)

    def of_key_heads(self, first: int, count: int) -> "_Backward":
        """Its inputs and gradients for only these."""
        kv_heads = self.call.k.shape[-2]
        if count == kv_heads:
            return self
        q, k, v, grad_out, *grads = (
            x.narrow(-2, first * x.shape[-2] // kv_heads, count * x.shape[-2] // kv_heads)
            for x in (*self.call[:3], self.grad_out, *self.grads)
        )
        return self._replace(call=self.call._replace(q=q, k=k, v=v), grad_out=grad_out, grads=grads)

    def inputs(self, queries: int, keys: int) -> tuple[Any, ...]:
        """Descriptors of q, k, v and the output's gradient, for blocks of so many tokens."""
        q, k, v = self.call[:3]
        size, value_size = padded_sizes(q.shape[-1], v.shape[-1])
        blocks = (q, queries, size), (k, keys, size), (v, keys, value_size), (self.grad_out, queries, value_size)
        return tuple(blocks_of(*block) for block in blocks)


def backward(call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    sizes = plans.measure(call)
    if crews.suits_backward(call, sizes, grad_lse):
        return crews.backward(call, sizes, attended, grad_out, grad_lse)
    size = padded_sizes(call.q.shape[-1], call.v.shape[-1])[0]
    if _needs_plain(call) or (size == 256 and call.has_prompts):
        return plain.backward(call, attended, grad_out, grad_lse)
    grads = [empty_output(x, x.shape[-1]) for x in (call.q, call.k, call.v)]
    q, k, v = map(with_aligned_rows, call[:3])
    job = _Backward(call._replace(q=q, k=k, v=v), attended, with_aligned_rows(grad_out), grad_lse, grads)
    grad_sinks = _three_passes(job, sizes) if size == 256 else _one_pass(job, sizes, size)
    return Gradients(grads[0], grads[1], grads[2], None, grad_sinks)


def _one_pass(job: _Backward, sizes: Sizes, size: int) -> Tensor | None:
    call, block, saved = job.call, 2 * _ROWS * _ROWS // size, job.attended.saved
    sizes, tiles = plans.with_slots(call, sizes, block), tile_list(call, "k", _TILE)
    cells, processors = (
        saved if isinstance(saved, Cells) else masks.scan(call, sizes, True),
        target(call.q.device).processors,
    )
    sizes, split, shared_tiles = plans.one_pass(
        call, sizes, tiles.size, block, cells.planes if cells else 1, processors
    )
    pieces = 2 * max(1, split.key_slots + shared_tiles * 2 * size // _ROWS)
    slots = call.q.new_empty((pieces * sums.BOX[0], sums.BOX[1]), dtype=torch.float32)
    levels, counters, grad_sinks = job.prepare(sizes, block, cells, 1 + pieces)
    offsets = call.packing.cu_seqlens if call.packing is not None and call.has_prompts else None
    launch(
        backward_kernel.differentiate,
        call.q.device,
        (min(split.intact + (sizes.tickets - split.intact) * split.parts, processors),),
        *(*job.inputs(block, _TILE), blocks_of(job.grads[0], _ROWS, _ROWS)),
        *(floats_of(slots, list(sums.BOX)), statistics_of(levels, block), *map(strided, job.grads[1:])),
        None if call.packing is None and cells is None else slots,
        *(tiles.table, offsets, counters, cells, sizes, split, plans.scales(call)),
        spec=Spec(block, 1, call.softcap is not None, offsets is not None, plans.has_exact_scale(call)),
    )
    return grad_sinks


def _three_passes(job: _Backward, sizes: Sizes) -> Tensor | None:
    call = job.call
    planned = ledger.plan(call, sizes, target(call.q.device).processors)
    levels, zeros, grad_sinks = job.prepare(sizes, _ROWS, None, 4 * sizes.kv_heads)
    if planned is None:
        for gradient in (wide_kernel.QUERIES, wide_kernel.KEYS, wide_kernel.VALUES):
            _wide_pass(job, sizes, levels, None, gradient.value)
        return grad_sinks
    scratch = ledger.allocate(call, sizes, *planned, zeros)
    for first in range(0, sizes.kv_heads, planned[0]):
        count = min(planned[0], sizes.kv_heads - first)
        part, part_sizes = job.of_key_heads(first, count), sizes._replace(heads=count * sizes.group, kv_heads=count)
        part_levels = levels[first * (len(levels) // sizes.kv_heads) :]
        scratch = scratch._replace(used=zeros[4 * first :])  # aligned, so that every part runs the same kernels
        for gradient in (wide_kernel.VALUES, wide_kernel.KEYS):
            _wide_pass(part, part_sizes, part_levels, scratch, gradient.value)
        ledger.multiply_keys(call, part_sizes, scratch, part.call.k, part.grads[0])
    return grad_sinks


def _wide_pass(job: _Backward, sizes: Sizes, levels: Tensor, scratch: Ledger | None, gradient: int) -> None:
    call, by_query = job.call, gradient == wide_kernel.QUERIES.value
    size, value_size = padded_sizes(call.q.shape[-1], call.v.shape[-1])
    tiles, units = tile_list(call, "q" if by_query else "k", _TILE), sizes.heads if by_query else sizes.kv_heads
    streamed = 2 * (size + value_size) * (1 / sizes.group if by_query else sizes.group)
    recomputes = scratch is None or gradient == wide_kernel.VALUES.value
    launch(
        wide_kernel.one_gradient,
        call.q.device,
        (tiles.size * units,),
        *job.inputs(_ROWS, _ROWS),
        blocks_of(job.grads[gradient], _ROWS, value_size if gradient == wide_kernel.VALUES.value else size),
        *(statistics_of(levels, _ROWS), levels, scratch, tiles.table),
        *(plans.independent(sizes, tiles.size, units, streamed), plans.scales(call)),
        GRADIENT=gradient,
        spec=Spec(_ROWS, 1, recomputes and call.softcap is not None, False, recomputes and plans.has_exact_scale(call)),
    )
