"""Launches the kernels for long sequences, which have two consumer warpgroups."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels.common.tiles import tile_list
from anyattn.kernels.hopper import (
    backward_kernel,
    dq_sums,
    ds_workspace,
    forward_kernel,
    heuristics,
    masks,
    preprocess,
    reduction,
    renormalize,
    split_kv,
    wide_kernel,
)
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.hopper.ds_workspace import DsWorkspace
from anyattn.kernels.hopper.options import Terms
from anyattn.kernels.hopper.tma_copy import blocks_of, floats_of, statistics_of, strided
from anyattn.kernels.launch import target
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import Features, features, scores

_ROWS, _TILE = ROWS.value, TILE.value
_MOST_PACKED_HEADS = 16


def serves(call: Call) -> bool:
    size = max(call.q.shape[-1], call.v.shape[-1])
    return masks.can_scan(call) and call.dropout < 1 and (size <= _TILE or (size <= 256 and _shares_lists(call)))


def _shares_lists(call: Call) -> bool:
    """In the wide kernel, a tile of keys walks one list for all of its group's heads."""
    planes = call.bias if call.block_mask is None else call.block_mask.grid
    return planes is None or not scores(planes).HEADED or call.q.shape[2] == call.k.shape[2]


def forward(call: Call, sizes: Sizes) -> Attended:
    size, value_size = heuristics.padded_sizes(call)
    given = features(call)
    scanned = masks.scan(call, given, sizes, backward=False)
    q, k, v = map(with_aligned_rows, masks.without_hidden_keys(call, scanned)[:3])
    block, mask_blocks = 128 if size < 256 else 64, scanned.blocks
    # A descriptor's box is a power of two.
    pack_gqa = 1 if mask_blocks and mask_blocks.head_stride else min(sizes.group & -sizes.group, _MOST_PACKED_HEADS)
    tiles = tile_list(call, "q", _TILE, pack_gqa)
    num_sms, streamed = target(q.device).num_sms, 2 * (size + value_size) * pack_gqa / sizes.group
    least = heuristics.causal_tokens(call, num_sms, pack_gqa)
    sizes = heuristics.independent(sizes, tiles.size, sizes.heads // pack_gqa, streamed, least)
    out, lse = empty_output(call.q, v.shape[-1]), empty_lse(q, torch.float32)
    gains = renormalize.allocate(call)
    split = split_kv.allocate(call, sizes, block, num_sms)
    plan_of(q).launch(
        forward_kernel.attention_forward,
        (min(sizes.work_count * (split.parts if split else 1), num_sms),),
        q=blocks_of(q, _ROWS // pack_gqa, size, pack_gqa),
        k=blocks_of(k, block, size),
        v=blocks_of(v, block, value_size),
        out=blocks_of(out, _ROWS // pack_gqa, min(value_size, 128), pack_gqa),
        lse=lse,
        gains=gains,
        sinks=None if call.sinks is None else call.sinks.contiguous(),
        table=tiles.table,
        counter=lse.new_zeros(1, dtype=torch.int32),
        mask_blocks=mask_blocks,
        terms=Terms(given.slopes, given.dropout),
        out_rows=strided(out) if mask_blocks and call.packing is None and size < 256 else None,
        split=split,
        sizes=sizes,
        scales=heuristics.scales(call),
        spec=heuristics.config(call, backward=False)._replace(BLOCK=block, PACK_GQA=pack_gqa, FUSED=call.bias is None),
    )
    if split:
        split_kv.join(split, out, lse, sizes, pack_gqa)
    return Attended(out, lse, renormalize.saved_with(scanned.saved, gains) if call.training else None)


class _Backward(NamedTuple):
    call: Call
    attended: Attended
    grad_out: Tensor
    grad_lse: Tensor | None
    grads: list[Tensor]
    features: Features
    terms: Terms
    scanned: masks.Scanned

    def preprocess(self, sizes: Sizes, block: int, counters: int) -> tuple[Tensor, Tensor, Any]:
        given = self.attended, self.grad_out, self.grad_lse, self.grads[0], self.terms
        return preprocess.launch(self.call, sizes, *given, block, counters, self.scanned.key_lists)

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

    def inputs(self, queries: int, keys: int) -> dict[str, Any]:
        """Descriptors of q, k, v and the output's gradient, for blocks of so many tokens."""
        q, k, v = self.call[:3]
        size, value_size = heuristics.padded_sizes(self.call)
        return {
            "q": blocks_of(q, queries, size),
            "k": blocks_of(k, keys, size),
            "v": blocks_of(v, keys, value_size),
            "grad_out": blocks_of(self.grad_out, queries, value_size),
        }


def backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    size = heuristics.padded_sizes(call)[0]
    grads = [empty_output(x, x.shape[-1]) for x in (call.q, call.k, call.v)]
    q, k, v = map(with_aligned_rows, call[:3])
    call, given = call._replace(q=q, k=k, v=v), features(call)
    terms = Terms(given.slopes, given.dropout, renormalize.gains(call, sizes, attended))
    scanned = masks.scan(call, given, sizes, backward=True, saved=attended.saved)
    job = _Backward(call, attended, with_aligned_rows(grad_out), grad_lse, grads, given, terms, scanned)
    grad_sinks = _wide_passes(job, sizes) if size == 256 else _one_pass(job, sizes, size)
    return Gradients(grads[0], grads[1], grads[2], None, grad_sinks)


def _one_pass(job: _Backward, sizes: Sizes, size: int) -> Tensor | None:
    call, block = job.call, 2 * _ROWS * _ROWS // size
    sizes, tiles = heuristics.with_slots(call, sizes, block), tile_list(call, "k", _TILE)
    mask_blocks, key_lists, *_ = job.scanned
    num_sms = target(call.q.device).num_sms
    sizes, split, shared_tiles = heuristics.one_pass(
        call, sizes, tiles.size, block, sizes.heads if mask_blocks and mask_blocks.head_stride else 1, num_sms
    )
    pieces = 2 * max(1, split.key_slots + shared_tiles * 2 * size // _ROWS)
    slots = call.q.new_empty((pieces * reduction.BOX[0], reduction.BOX[1]), dtype=torch.float32)
    statistics, counters, grad_sinks = job.preprocess(sizes, block, 1 + pieces)
    dq_sums.launch(call, sizes, block, key_lists, slots, None)
    plan_of(call.q).launch(
        backward_kernel.attention_backward,
        (min(split.intact + (sizes.work_count - split.intact) * split.parts, num_sms),),
        **job.inputs(block, _TILE),
        grad_q=blocks_of(job.grads[0], _ROWS, _ROWS),
        slots=floats_of(slots, list(reduction.BOX)),
        statistics=statistics_of(statistics, block),
        grad_k=strided(job.grads[1]),
        grad_v=strided(job.grads[2]),
        spent=None if call.packing is None and mask_blocks is None else slots,
        table=tiles.table,
        counters=counters,
        mask_blocks=mask_blocks,
        terms=job.terms,
        sizes=sizes,
        split=split,
        scales=heuristics.scales(call),
        spec=heuristics.config(call, backward=True)._replace(BLOCK=block),
    )
    dq_sums.launch(call, sizes, block, key_lists, slots, job.grads[0])
    return grad_sinks


def _wide_passes(job: _Backward, sizes: Sizes) -> Tensor | None:
    call, plan = job.call, plan_of(job.call.q)
    job = job._replace(call=masks.without_hidden_keys(call, job.scanned))
    statistics, zeros, grad_sinks = job.preprocess(sizes, _ROWS, 4 * sizes.kv_heads)
    # The host cannot size a workspace for a mask, and a sequence's bits must not depend on the others.
    if masks.is_masked(call) or (call.deterministic and call.packing is not None):
        _recomputing(job, sizes, statistics)
    elif room := ds_workspace.room(call, sizes, target(call.q.device).num_sms):
        _through_workspace(job, sizes, statistics, zeros, *room)
        plan.rehearse(_recomputing, job, sizes, statistics)
    else:
        _recomputing(job, sizes, statistics)
        plan.rehearse(_through_workspace, job, sizes, statistics, zeros, sizes.kv_heads, 1)
    return grad_sinks


def _key_passes(call: Call) -> tuple[Any, ...]:
    """With wider heads or more options, one pass would spill and be slower than two."""
    config = heuristics.config(call, backward=True)
    fit = config.HEAD_WIDTH <= 192 and config.VALUE_WIDTH <= 128 and call.softcap is None and not call.dropout
    return (wide_kernel.KEYS_AND_VALUES,) if fit else (wide_kernel.VALUES, wide_kernel.KEYS)


def _recomputing(job: _Backward, sizes: Sizes, statistics: Tensor) -> None:
    for gradient in (wide_kernel.QUERIES, *_key_passes(job.call)):
        _wide_pass(job, sizes, statistics, None, gradient.value)


def _through_workspace(
    job: _Backward, sizes: Sizes, statistics: Tensor, zeros: Tensor, kv_heads: int, entries: int
) -> None:
    """So many key heads at a time."""
    call = job.call
    workspace = ds_workspace.allocate(call, sizes, kv_heads, entries, zeros)
    for first in range(0, sizes.kv_heads, kv_heads):
        count = min(kv_heads, sizes.kv_heads - first)
        part, part_sizes = job.of_key_heads(first, count), sizes._replace(heads=count * sizes.group, kv_heads=count)
        part_statistics = statistics[first * (statistics.shape[0] // sizes.kv_heads) :]
        workspace = workspace._replace(used=zeros[4 * first :])  # aligned, so that every part runs the same kernels
        for gradient in _key_passes(call):
            _wide_pass(part, part_sizes, part_statistics, workspace, gradient.value)
        ds_workspace.multiply_keys(call, part_sizes, workspace, part.call.k, part.grads[0])


def _wide_pass(job: _Backward, sizes: Sizes, statistics: Tensor, workspace: DsWorkspace | None, gradient: int) -> None:
    call, by_query = job.call, gradient == wide_kernel.QUERIES.value
    size, value_size = heuristics.padded_sizes(call)
    tiles, units = tile_list(call, "q" if by_query else "k", _TILE), sizes.heads if by_query else sizes.kv_heads
    streamed = 2 * (size + value_size) * (1 / sizes.group if by_query else sizes.group)
    config = heuristics.config(call, backward=True)
    mask_blocks, key_lists, saved, _ = job.scanned
    if by_query and (call.mask is not None or call.bias is not None):  # its partial blocks are stored by key
        mask_blocks = masks.scan(call, job.features, sizes, backward=False, saved=saved).blocks
    elif by_query and mask_blocks and key_lists:
        mask_blocks = mask_blocks._replace(**key_lists._asdict())
    recomputes = workspace is None or gradient != wide_kernel.KEYS.value
    grads = [blocks_of(grad, _ROWS, columns) for grad, columns in zip(job.grads, (size, size, value_size))]
    both = gradient == wide_kernel.KEYS_AND_VALUES.value
    plan_of(call.q).launch(
        wide_kernel.wide_backward,
        (tiles.size * units,),
        **job.inputs(_ROWS, _ROWS),
        grad=grads[1 if both else gradient],
        grad_v=grads[2] if both else None,
        statistics=statistics_of(statistics, _ROWS),
        statistics_data=statistics,
        workspace=workspace,
        table=tiles.table,
        mask_blocks=mask_blocks,
        terms=job.terms,
        sizes=heuristics.independent(sizes, tiles.size, units, streamed),
        scales=heuristics.scales(call),
        GRADIENT=gradient,
        spec=config if recomputes else config._replace(SOFTCAP=False, EXACT_SCALE=False),
    )
