"""Allocates the results of a call and launches its kernels.

Lengths and batch sizes choose only grids. A kernel that another batch might need is launched on an empty grid, which
compiles it, so nothing compiles after the first step.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels.common import batch, merge
from anyattn.kernels.common.tiles import Tiles, tile_list
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import (
    arguments,
    bias_tiles,
    configs,
    key_tiles,
    mask_blocks,
    query_tiles,
    scratch,
    splits,
)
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

_DESCRIPTOR_WIDTH = 1024  # in a narrower packed call, a descriptor costs the host more than it saves the device
_FEW_QUERIES = 64
_BIAS_STEPS = 8  # the fewest blocks that repay a split of the bias's gradient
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
    query_lists: BlockLists | None
    saved: list[Tensor] | None

    def rows(self, x: Tensor) -> Rows:
        return rows(x, *self.passes.widths)

    def tiles(self, step: Pass, axis: str, short: int = 0) -> Tiles:
        config = step.config
        block, pack_gqa = (config.BLOCK_M, config.PACK_GQA) if axis == "q" else (config.BLOCK_N, 1)
        if self.call.neighborhood is not None:
            return Tiles(None, self.call.q.shape[0] * (self.scalars.q_len * pack_gqa // block))
        return tile_list(self.call, axis, block, pack_gqa, short)

    def descriptors(self, step: Pass, block: int, **streamed: Rows) -> dict[str, Any]:
        call, shape = self.call, self.call.q.shape
        worth = call.packing is None or shape[-2] * shape[-1] >= _DESCRIPTOR_WIDTH or call.dropout > 0
        use = step.tile.descriptors and worth and call.neighborhood is None and call.packing is call.kv_packing
        return {f"{name}_descriptor": blocks_of(x, block) if use else None for name, x in streamed.items()}

    def arguments(self, step: Pass) -> dict[str, Any]:
        return dict(q=self.q, k=self.k, v=self.v, scalars=self.scalars, features=self.features, **step.constants)

    def partials(self, result: Tensor, stacked: Tensor | None, spare: Tensor) -> Rows:
        """The first split's float32 result. With one split nothing is written, and any float32 tensor will do."""
        return self.rows(result)._replace(data=spare) if stacked is None else self.rows(stacked[0])


def _job(call: Call, backward: bool, saved: list[Tensor] | None = None) -> _Job:
    passes, features = configs.passes(call), arguments.features(call)
    q_len, k_len, block = call.q.shape[-3], call.k.shape[-3], passes.forward.config.MASK_BLOCK
    lists: tuple[BlockLists | None, BlockLists | None] = None, None
    if call.neighborhood is not None:
        layout = batch.neighborhood_layout(call, block)
        q_len = k_len = len(layout.tokens)
        features = features._replace(neighbors=Neighbors(*layout[:5]))
        lists = _shared_lists(layout.key_lists), _shared_lists(layout.query_lists)
    elif block:
        scan = mask_blocks.classify(call, features, block, saved)
        features, saved = features._replace(live=scan.live), scan.saved
        lists = mask_blocks.list_blocks(call, scan, block, backward)
    scalars = Scalars(call.scale, call.softcap, *arguments.band(call), q_len, k_len)
    sinks = None if call.sinks is None else call.sinks.contiguous()
    q, k, v = (operand(x, *passes.widths) for x in (call.q, call.k, call.v))
    return _Job(call, passes, q, k, v, sinks, scalars, features, *lists, saved)


def _shared_lists(lists: Tensor) -> BlockLists:
    return BlockLists(lists, 0, 0, lists.stride(0))


def _kv_splits(job: _Job, programs: int) -> int | None:
    """Split-KV, for few queries. It is None for calls that no lengths would split."""
    call, keys = job.call, job.call.kv_packing
    if keys is not None and (keys is call.packing or call.deterministic):
        return None
    if keys is None or keys.starts is not None:
        length = call.k.shape[1] * (1 if keys is None or keys.block_table is None else keys.block_table.shape[1])
    else:
        length = call.k.shape[0] // keys.count
    few = call.q.shape[-3] <= _FEW_QUERIES * (1 if call.packing is None else call.packing.count)
    return splits.num_splits(job.passes.num_sms, programs, length, 256) if few else 1


def forward(call: Call) -> Attended:
    job, q = _job(call, backward=False), call.q
    step = job.passes.forward
    tiles = job.tiles(step, "q")
    programs = tiles.size * (step.config.HEADS // step.config.PACK_GQA)
    out, lse = empty_output(q, call.v.shape[-1]), empty_lse(q, torch.float32)
    count = _kv_splits(job, programs)
    outs, lses = splits.allocate(out, count or 1), splits.allocate(lse.mT, count or 1)
    plan_of(q).launch(
        query_tiles.forward,
        (programs, count or 1),
        **job.descriptors(step, step.config.BLOCK_N, k=job.k, v=job.v),
        out=job.rows(out),
        lse=stats(lse if lses is None else lses[0].mT),
        partial_out=None if count is None else job.partials(out, outs, lse),
        split_size=lse.numel(),
        sinks=job.sinks,
        table=tiles.table,
        lists=job.key_lists,
        **job.arguments(step),
    )
    if count is not None:
        merge.join_splits(None if outs is None or lses is None else (outs, lses.mT), (out, lse))
    return Attended(out, lse, job.saved if call.training else None)


class Begun(NamedTuple):
    """A packed call's gradients, of which another kernel has written those of the "whole" tiles up to `short` keys."""

    grads: list[Tensor]
    short: int


class _KeyGradients:
    """Where the key-tile kernels write. A dense call with few tiles splits their walks, and then adds up the parts."""

    def __init__(self, job: _Job, programs: int, begun: Begun | None, spare: Tensor) -> None:
        call, num_sms = job.call, job.passes.num_sms
        k, v = call.k, call.v
        self.splits, self.dense, self.spare = 1, call.kv_packing is None, spare
        if self.dense and programs < 2 * num_sms:
            queries = call.q.shape[1] * job.passes.query.config.GROUP
            self.splits = min(splits.num_splits(num_sms, programs, queries, 1024), 16)
        if begun:
            self.results = begun.grads[1:]
        elif self.splits > 1:
            self.results = [x.new_empty(x.shape) for x in (k, v)]
        elif k.dim() == 4 and not self.dense:
            self.results = [x.new_zeros(x.shape) for x in (k, v)]  # no tile covers a cache's unused part
        else:
            self.results = [empty_output(x, x.shape[-1]) for x in (k, v)]
        self.stacked = [splits.allocate(x, self.splits) for x in self.results]
        self.arguments: dict[str, Any] = {"split_size": k.shape[:-1].numel()}
        for name, result, stacked in zip("kv", self.results, self.stacked):
            self.arguments[f"grad_{name}"] = job.rows(result)
            self.arguments[f"partial_{name}"] = job.partials(result, stacked, spare) if self.dense else None

    def finish(self) -> list[Tensor]:
        if self.dense:
            splits.add_up([self.spare if x is None else x for x in self.stacked], self.results, self.splits)
        return self.results


def _one_tile_passes(job: _Job, grad_lse: Tensor | None) -> list[Pass]:
    """The kernels that could do a whole sequence's backward in one tile of keys, smallest first."""
    call, passes, keys = job.call, job.passes, job.call.kv_packing
    if grad_lse is not None or call.sinks is not None or (keys is not None and keys.starts is not None):
        return []
    return [step for step in (passes.short, passes.few_keys if keys is None else None) if step]


def backward(
    call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None, begun: Begun | None = None
) -> Gradients:
    job, q = _job(call, backward=True, saved=attended.saved), call.q
    passes, kv_heads, dense = job.passes, call.k.shape[-2], call.kv_packing is None
    upstream, lse = operand(grad_out, *passes.widths), stats(attended.lse)
    grad_q = begun.grads[0] if begun else empty_output(q, q.shape[-1])
    one_tile = [] if begun else _one_tile_passes(job, grad_lse)
    fused = next((step for step in one_tile if not dense or call.k.shape[1] <= step.config.BLOCK_N), None)
    short = begun.short if begun else fused.config.BLOCK_N if fused else 0
    general = not (dense and fused)  # whether some sequence may be longer than that
    key_tiles_of = [job.tiles(step, "k", short) for step in passes.keys]
    grad_keys = _KeyGradients(job, (key_tiles_of[0].size if general else q.shape[0]) * kv_heads, begun, attended.lse)
    for step in one_tile:
        whole = job.tiles(step, "whole", short)
        plan_of(q).launch(
            key_tiles.all_gradients,
            (whole.most * kv_heads if step is fused else 0, grad_keys.splits),
            **job.descriptors(step, step.config.BLOCK_M, q=job.q, grad=upstream),
            out=job.rows(attended.out) if call.stateless else None,
            lse=lse,
            grad_out=upstream,
            grad_q=job.rows(grad_q),
            table=whole.table,
            **grad_keys.arguments,
            **job.arguments(step),
        )

    step = passes.query
    row_stats = scratch.allocate(call, job.scalars.q_len if general else 0, step.config)
    sink_parts = None if call.sinks is None else empty_lse(q, torch.float32)
    tiles = job.tiles(step, "q", short)
    plan_of(q).launch(
        query_tiles.query_gradient,
        (tiles.most * (step.config.HEADS // step.config.PACK_GQA) if general else 0,),
        **job.descriptors(step, step.config.BLOCK_N, k=job.k, v=job.v),
        out=job.rows(attended.out),
        lse=lse,
        sinks=job.sinks,
        grad_out=upstream,
        grad_lse=None if grad_lse is None else stats(grad_lse),
        grad_q=job.rows(grad_q),
        grad_sinks=None if sink_parts is None else stats(sink_parts),
        row_stats=row_stats,
        table=tiles.table,
        lists=job.key_lists,
        **job.arguments(step),
    )
    left_out: list[dict[str, Any]] = [{}] if len(passes.keys) == 1 else [{"grad_v": None}, {"grad_k": None}]
    for features, chosen in _key_features(job):
        for step, tiles, unwritten in zip(passes.keys, key_tiles_of, left_out):
            plan_of(q).launch(
                key_tiles.key_gradients,
                (tiles.most * kv_heads if general and chosen else 0, grad_keys.splits),
                **job.descriptors(step, step.config.BLOCK_M, q=job.q, grad=upstream),
                grad_out=upstream,
                row_stats=row_stats,
                table=tiles.table,
                lists=job.query_lists,
                **grad_keys.arguments | unwritten,
                **job._replace(features=features).arguments(step),
            )
    grad_bias = _bias_gradient(job, upstream, row_stats, attended.lse) if call.bias_grad else None
    return Gradients._make((grad_q, *grad_keys.finish(), grad_bias, _sum_sinks(call, sink_parts)))


def _key_features(job: _Job) -> list[tuple[Features, bool]]:
    """The forms that the key tiles may read a call's options in, and whether each is this batch's."""
    call, bias = job.call, job.call.bias
    if bias is None or not call.bias_grad or 1 in bias.shape[2:]:
        return [(job.features, True)]
    shared = bias.shape[0] == 1 and call.q.shape[0] >= _BIAS_READERS
    turned = bias.mT[: 1 if shared else 0]
    copy = arguments.padded_scores(turned, zeroed=True)._replace(TRANSPOSED=True)  # no mask hides queries past the end
    copy.data.copy_(turned)
    return [(job.features._replace(bias=copy), shared), (job.features, not shared)]


def _sum_sinks(call: Call, parts: Tensor | None) -> Tensor | None:
    """The sinks' gradient, from each query's part of it."""
    if call.sinks is None or parts is None:
        return None
    return plan_of(parts).summed(parts, (0, 1) if parts.dim() == 3 else 0, like=call.sinks)


def _bias_gradient(job: _Job, upstream: Rows, row_stats: Scratch, spare: Tensor) -> Tensor:
    bias, step = job.call.bias, job.passes.bias
    assert bias is not None
    grad = arguments.padded_scores(bias)
    sizes = (
        job.call.q.shape[0],
        step.config.HEADS,
        cdiv(job.scalars.q_len, step.config.BLOCK_M),
        cdiv(job.scalars.k_len, step.config.BLOCK_N),
    )
    programs = math.prod(size for size, own in zip(sizes, bias.shape) if own > 1)
    steps, keys = math.prod(sizes) // programs, bias.shape[3]
    count = splits.num_splits(job.passes.num_sms, programs, steps, _BIAS_STEPS)
    shape = (count, *bias.shape[:3], keys + -keys % grad.ALIGN)
    parts = bias.new_empty(shape, dtype=torch.float32) if count > 1 else None
    plan_of(bias).launch(
        bias_tiles.bias_gradient,
        (programs, count),
        grad_out=upstream,
        grad=grad,
        parts=spare if parts is None else parts,
        part_size=math.prod(shape[1:]),
        row_stats=row_stats,
        steps=steps,
        **job.arguments(step),
    )
    return grad.data if parts is None else plan_of(bias).summed(parts.narrow(4, 0, keys), 0, like=bias)
