"""Allocates the results of a call and launches its kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels.common.tiles import Tiles, tile_list
from anyattn.kernels.launch import cdiv, launch
from anyattn.kernels.portable import arguments, bias_tiles, configs, key_tiles, mask_blocks, query_tiles, scratch
from anyattn.kernels.portable.arguments import (
    BlockLists,
    Features,
    Neighbors,
    Rows,
    Scalars,
    Scratch,
    operand,
    rows,
    stats,
)
from anyattn.kernels.portable.configs import Pass
from anyattn.kernels.portable.descriptors import blocks_of
from anyattn.kernels.portable.splits import MAX_SPLITS, add_up, empty_splits, join

# In smaller calls a descriptor costs the host more than it saves the device. A packed call is judged by its width,
# so that a batch of another length compiles nothing.
_DESCRIPTOR_ELEMENTS, _DESCRIPTOR_WIDTH = 2**22, 1024
_FEW_QUERIES = 64
_BIAS_READERS = 4  # from this batch size, a shared bias is worth transposing once for the key tiles


class _Job(NamedTuple):
    """What every kernel of a call is given."""

    call: Call
    passes: configs.Passes
    q: Rows
    k: Rows
    v: Rows
    sinks: Tensor | None
    scalars: Scalars
    features: Features
    key_lists: BlockLists | None
    scan: mask_blocks.Scan | None

    def rows(self, x: Tensor) -> Rows:
        return rows(x, self.passes.narrowest)

    def tiles(self, step: Pass, axis: str, short: int = 0) -> Tiles:
        config = step.config
        block, pack_gqa = (config.BLOCK_M, config.PACK_GQA) if axis == "q" else (config.BLOCK_N, 1)
        if self.call.neighborhood is not None:
            return Tiles(None, len(self.call.q) * (self.scalars.q_len * pack_gqa // block))
        return tile_list(self.call, axis, block, pack_gqa, short)

    def descriptors(self, step: Pass, block: int, *streamed: Rows) -> tuple[Any, ...]:
        call, shape = self.call, self.call.q.shape
        if step.tile.descriptors and call.neighborhood is None and call.packing is call.kv_packing:
            wide = shape[-2] * shape[-1] >= _DESCRIPTOR_WIDTH or call.dropout > 0
            if wide if call.packing is not None else shape.numel() >= _DESCRIPTOR_ELEMENTS:
                return tuple(blocks_of(x, block) for x in streamed)
        return None, None


def _job(call: Call, scan: Any = None) -> _Job:
    passes, features, lists = configs.passes(call), arguments.features(call), None
    q_len, k_len = call.q.shape[-3], call.k.shape[-3]
    if call.neighborhood is not None:
        layout = call.neighborhood.layout(passes.forward.config.MASK_BLOCK, call.q.device)
        q_len = k_len = len(layout.tokens)
        features, lists = features._replace(neighbors=Neighbors(*layout[:5])), _shared_lists(layout.key_lists)
    scalars = Scalars(call.scale, call.softcap, *arguments.band(call), q_len, k_len)
    if passes.forward.config.MASK_BLOCK and lists is None:
        if not isinstance(scan, mask_blocks.Scan):
            scan = mask_blocks.scan(call, scalars, features, passes.forward.config)
        features, lists = features._replace(live=scan.live), scan.key_lists
    sinks = None if call.sinks is None else call.sinks.contiguous()
    q, k, v = operand(call.q, passes.narrowest), operand(call.k, passes.narrowest), operand(call.v, passes.narrowest)
    return _Job(call, passes, q, k, v, sinks, scalars, features, lists, scan)


def _shared_lists(lists: Tensor) -> BlockLists:
    return BlockLists(lists, 0, 0, lists.stride(0))


def _num_splits(job: _Job, programs: int, length: int, least: int) -> int:
    """Into how many parts to cut each program's walk over `length` tokens, so that the device is full."""
    return max(1, min(cdiv(4 * job.passes.num_sms, programs), length // least, MAX_SPLITS))


def forward(call: Call) -> Attended:
    job, q, keys = _job(call), call.q, call.kv_packing
    step, size = job.passes.forward, call.v.shape[-1]
    tiles = job.tiles(step, "q")
    programs, splits = tiles.size * (step.config.HEADS // step.config.PACK_GQA), 1
    if keys is None or keys.starts is not None:
        pages = 1 if keys is None or keys.block_table is None else keys.block_table.shape[1]
        few = q.shape[-3] <= _FEW_QUERIES * (1 if call.packing is None else call.packing.count)
        if few and not (call.deterministic and keys is not None):
            splits = _num_splits(job, programs, call.k.shape[1] * pages, 256)
    elif keys is not call.packing and len(q) <= _FEW_QUERIES * keys.count and not call.deterministic:
        splits = _num_splits(job, programs, len(call.k) // keys.count, 256)
    if splits == 1:
        out, lse = results = empty_output(q, size), empty_lse(q, torch.float32)
    else:
        outs, lses = empty_splits(q, size, splits)
        out, lse = outs[0], lses[0]
    launch(
        query_tiles.forward,
        q.device,
        (programs, splits),
        *(
            job.q,
            job.k,
            job.v,
            *job.descriptors(step, step.config.BLOCK_N, job.k, job.v),
            job.rows(out),
            stats(lse),
            job.sinks,
        ),
        *(tiles.table, job.key_lists, job.scalars, job.features, lse.numel()),
        SPLIT=splits > 1,
        **step.constants,
    )
    if splits > 1:
        results = join(q, outs, lses)
    return Attended(*results, job.scan)


class Begun(NamedTuple):
    """A packed call's gradients, of which another kernel has written those of the "whole" tiles up to `short` keys."""

    grads: list[Tensor]
    short: int


class _KeyGradients:
    """Where a key-tile kernel writes: the gradients themselves, or one float32 part for each share of the queries."""

    def __init__(self, job: _Job, programs: int, begun: Begun | None) -> None:
        call = job.call
        k, v, dense = call.k, call.v, call.kv_packing is None
        self.dtype, self.split_size = k.dtype, k.shape[:-1].numel()
        group = job.passes.query.config.GROUP
        crowded = not dense or programs >= 2 * job.passes.num_sms
        self.splits = 1 if crowded else min(_num_splits(job, programs, call.q.shape[1] * group, 1024), 16)
        if begun:
            self.parts = begun.grads[1:]
        elif self.splits > 1:
            self.parts = [x.new_empty((self.splits, *x.shape), dtype=torch.float32) for x in (k, v)]
        elif k.dim() == 4 and not dense:
            self.parts = [x.new_zeros(x.shape) for x in (k, v)]  # no tile covers a cache's unused part
        else:
            self.parts = [empty_output(x, x.shape[-1]) for x in (k, v)]
        self.targets = [job.rows(x[0] if self.splits > 1 else x) for x in self.parts]

    def results(self) -> list[Tensor]:
        return add_up(self.parts, self.dtype) if self.splits > 1 else self.parts


def backward(
    call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None, begun: Begun | None = None
) -> Gradients:
    job, q = _job(call, attended.saved), call.q
    passes, kv_heads = job.passes, call.k.shape[-2]
    upstream, lse = operand(grad_out, passes.narrowest), stats(attended.lse)
    grad_q = begun.grads[0] if begun else empty_output(q, q.shape[-1])
    fused = None
    if grad_lse is None and call.sinks is None and not begun:
        if call.kv_packing is None:
            fits = (step for step in (passes.short, passes.few_keys) if step and call.k.shape[1] <= step.config.BLOCK_N)
            fused = next(fits, None)
        elif call.kv_packing.starts is None:
            fused = passes.short
    short = begun.short if begun else fused.config.BLOCK_N if fused else 0
    only_fused = fused is not None and call.kv_packing is None
    key_tiles_of = [] if only_fused else [job.tiles(step, "k", short) for step in passes.keys]
    whole = job.tiles(fused, "whole", short) if fused else None
    grad_keys = _KeyGradients(job, (key_tiles_of[0] if key_tiles_of or not whole else whole).size * kv_heads, begun)
    parts = grad_keys.split_size, grad_keys.splits > 1
    if fused and whole:
        launch(
            key_tiles.all_gradients,
            q.device,
            (whole.most * kv_heads, grad_keys.splits),
            *(job.q, job.k, job.v, upstream, *job.descriptors(fused, fused.config.BLOCK_M, job.q, upstream)),
            *(job.rows(attended.out) if call.stateless else None, job.rows(grad_q), *grad_keys.targets, lse),
            *(whole.table, job.scalars, job.features, parts[0]),
            SPLIT=parts[1],
            **fused.constants,
        )
    if only_fused:
        return Gradients(grad_q, *grad_keys.results())

    kept = scratch.allocate(call, job.scalars.q_len, passes.query.config)
    sink_parts = None if call.sinks is None else empty_lse(q, torch.float32)
    step = passes.query
    tiles = job.tiles(step, "q", short)
    launch(
        query_tiles.query_gradient,
        q.device,
        (tiles.most * (step.config.HEADS // step.config.PACK_GQA),),
        *(job.q, job.k, job.v, *job.descriptors(step, step.config.BLOCK_N, job.k, job.v)),
        *(
            job.rows(attended.out),
            upstream,
            job.rows(grad_q),
            lse,
            None if grad_lse is None else stats(grad_lse),
            job.sinks,
        ),
        *(
            None if sink_parts is None else stats(sink_parts),
            kept,
            tiles.table,
            job.key_lists,
            job.scalars,
            job.features,
        ),
        **step.constants,
    )
    lists = None
    if call.neighborhood is not None:
        lists = _shared_lists(call.neighborhood.layout(step.config.MASK_BLOCK, q.device).query_lists)
    elif job.key_lists is not None and job.scan is not None:
        lists = mask_blocks.query_lists(job.scan)
    features, bias = job.features, call.bias
    if bias is not None and call.bias_grad and len(bias) == 1 and len(q) >= _BIAS_READERS and 1 not in bias.shape[2:]:
        features = features._replace(bias=arguments.scores(bias.mT.contiguous())._replace(TRANSPOSED=True))
    grad_k, grad_v = grad_keys.targets
    targets = [(grad_k, grad_v)] if len(passes.keys) == 1 else [(grad_k, None), (None, grad_v)]
    for step, tiles, pair in zip(passes.keys, key_tiles_of, targets):
        launch(
            key_tiles.key_gradients,
            q.device,
            (tiles.most * kv_heads, grad_keys.splits),
            *(job.q, job.k, job.v, upstream, *job.descriptors(step, step.config.BLOCK_M, job.q, upstream), *pair),
            *(kept, tiles.table, lists, job.scalars, features, parts[0]),
            SPLIT=parts[1],
            **step.constants,
        )
    grad_bias = _bias_gradient(job, upstream, kept) if call.bias_grad else None
    return Gradients._make((grad_q, *grad_keys.results(), grad_bias, _sum_sinks(call, sink_parts)))


def _sum_sinks(call: Call, parts: Tensor | None) -> Tensor | None:
    """The sinks' gradient, from each query's part of it."""
    if call.sinks is None or parts is None:
        return None
    return parts.sum((0, 1) if parts.dim() == 3 else 0).to(call.sinks.dtype)


def _bias_gradient(job: _Job, upstream: Rows, kept: Scratch) -> Tensor:
    bias, step, batch = job.call.bias, job.passes.bias, len(job.call.q)
    assert bias is not None
    grad = bias.new_empty(bias.shape)
    sizes = (
        batch,
        step.config.HEADS,
        cdiv(job.scalars.q_len, step.config.BLOCK_M),
        cdiv(job.scalars.k_len, step.config.BLOCK_N),
    )
    programs = math.prod(size for size, own in zip(sizes, bias.shape) if own > 1)
    launch(
        bias_tiles.bias_gradient,
        bias.device,
        (programs,),
        *(job.q, job.k, job.v, upstream, arguments.scores(grad), kept, job.scalars, job.features),
        *(batch, math.prod(sizes) // programs),
        **step.constants,
    )
    return grad
