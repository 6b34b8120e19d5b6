"""For each slab, launches a kernel that fills its blocks, in the forward a softmax, and one that multiplies them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels.formulas import formula
from anyattn.kernels.hopper import heuristics, masks, preprocess, renormalize
from anyattn.kernels.hopper.arguments import TILE, Sizes
from anyattn.kernels.hopper.materialized import score_kernels, slabs, softmax, sum_kernels
from anyattn.kernels.hopper.materialized.operands import DEPTH, scores_of, tokens_of
from anyattn.kernels.hopper.materialized.slabs import Slab
from anyattn.kernels.hopper.options import Terms
from anyattn.kernels.launch import cdiv, target
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, configs, mask_blocks
from anyattn.kernels.portable.arguments import UNBOUNDED, BlockLists, Scalars, rows, stats

_TILE, _DEPTH = TILE.value, DEPTH.value
_MOST_SHARERS = 16  # programs for an item's keys
_PREPROCESSED = 16  # queries to a program
_MATMUL = {"num_warps": 8, "num_stages": 4}


class _Job(NamedTuple):
    call: Call  # with inputs that TMA can read, and zeros for keys that no query sees
    cut: slabs.Cut
    common: dict[str, Any]  # what every kernel is given
    query_lists: BlockLists | None
    saved: list[Tensor] | None
    width: int  # columns of a result that one program makes

    def items(self, slab: Slab) -> int:
        return slab.planes * slab.tiles * self.common["sizes"].group

    def parts(self, x: Tensor) -> int:
        return cdiv(x.shape[-1], self.width)

    def launch(self, kernel: Any, programs: int, slab: Slab, **given: Any) -> None:
        plan_of(self.call.q).launch(kernel, (programs,), slab=slab, **given, **self.common)

    def fill(self, kernel: Any, slab: Slab, **given: Any) -> None:
        sharers, (q, k) = formula(min)(slab.width, _MOST_SHARERS), (tokens_of(x, _TILE, _DEPTH) for x in self.call[:2])
        given |= dict(q=q, k=k, sharers=sharers, SIZE=self.call.q.shape[-1])
        self.launch(kernel, self.items(slab) * sharers, slab, **given, **_MATMUL)


def serves(call: Call) -> bool:
    is_wider = max(call.q.shape[-1], call.v.shape[-1]) > 256
    return is_wider and heuristics.is_dense_or_self_packed(call) and masks.can_scan(call)


def _job(call: Call, sizes: Sizes, backward: bool, saved: list[Tensor] | None = None) -> _Job:
    features, cut = arguments.features(call), slabs.cut(call, sizes, target(call.q.device).num_sms)
    lists: tuple[BlockLists | None, BlockLists | None] = None, None
    if masks.is_masked(call):
        scan = mask_blocks.classify(call, features, _TILE, saved)
        lists, saved = mask_blocks.list_blocks(call, scan, _TILE, backward, ascending=True), scan.saved
        call = masks.without_hidden_keys(call, masks.Scanned(live=scan.live))
    config = configs.passes(call).keys[0].config._replace(BLOCK_M=_TILE, BLOCK_N=_TILE, BRANCH=True)
    scalars = Scalars(call.scale, call.softcap, sizes.left, sizes.right, sizes.q_len, sizes.k_len)
    common = dict(table=cut.table, lists=lists[0], sizes=sizes, scalars=scalars, features=features, config=config)
    q, k, v = (with_aligned_rows(x, broadcasts=False) for x in call[:3])
    width = 256 if max(q.shape[-1], v.shape[-1]) > 384 else 128
    return _Job(call._replace(q=q, k=k, v=v), cut, common, lists[1], saved, width)


def forward(call: Call, sizes: Sizes) -> Attended:
    job = _job(call, sizes, backward=False)
    out, lse = empty_output(call.q, call.v.shape[-1]), empty_lse(call.q, torch.float32)
    gains, sinks = renormalize.allocate(call), None if call.sinks is None else call.sinks.contiguous()
    logits, summaries = (lse.new_empty((job.cut.entries, lines, _TILE)) for lines in (_TILE, 2))
    weights, row_scales = out.new_empty(logits.shape), lse.new_empty((job.items(job.cut.slabs[0]), _TILE))
    for slab in job.cut.slabs:
        job.fill(score_kernels.write_logits, slab, logits=scores_of(logits, _TILE, _TILE), summaries=summaries)
        job.launch(
            softmax.write_weights,
            job.items(slab) * softmax.PROGRAMS.value,
            slab,
            logits=logits,
            summaries=summaries,
            weights=weights,
            row_scales=row_scales,
            lse=stats(lse),
            gains=None if gains is None else stats(gains),
            sinks=sinks,
        )
        job.launch(
            sum_kernels.sum_values,
            job.items(slab) * job.parts(out),
            slab,
            v=tokens_of(job.call.v, _DEPTH, job.width),
            weights=scores_of(weights, _TILE, _DEPTH),
            row_scales=row_scales,
            out=rows(out),
            WIDTH=job.width,
            **_MATMUL,
        )
    return Attended(out, lse, renormalize.saved_with(job.saved, gains) if call.training else None)


def backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    job, grad_out = _job(call, sizes, True, attended.saved), with_aligned_rows(grad_out, broadcasts=False)
    (q, k, v), (grad_q, grad_k, grad_v) = job.call[:3], (empty_output(x, x.shape[-1]) for x in call[:3])
    terms = Terms(None, None, renormalize.gains(call, sizes, attended))
    unbanded = sizes._replace(left=UNBOUNDED, right=UNBOUNDED)  # so that no query of a tile is left out
    statistics, _, grad_sinks = preprocess.launch(
        call, unbanded, attended, grad_out, grad_lse, grad_q, terms, _PREPROCESSED
    )
    weights, grad_scores = (q.new_empty((job.cut.entries, _TILE, _TILE)) for _ in range(2))
    carried = sizes.k_len if job.cut.divides_planes else 1
    carried_k, carried_v = (rows(statistics.new_empty((carried, 1, x.shape[-1]))) for x in (k, v))
    key_tiles = cdiv(sizes.k_len, _TILE) if job.cut.table is None else job.cut.table.shape[0] - 1
    for slab in job.cut.slabs:
        job.fill(
            score_kernels.write_score_gradients,
            slab,
            v=tokens_of(v, _TILE, _DEPTH),
            grad_out=tokens_of(grad_out, _TILE, _DEPTH),
            VALUE_SIZE=v.shape[-1],
            weights=scores_of(weights, _TILE, _TILE),
            grad_scores=scores_of(grad_scores, _TILE, _TILE),
            statistics=statistics,
            gains=terms.gains,
        )
        query_programs = job.items(slab) * job.parts(q)
        job.launch(
            sum_kernels.sum_gradients,
            query_programs + slab.planes * key_tiles * (job.parts(k) + job.parts(v)),
            slab,
            **{name: tokens_of(x, _DEPTH, job.width) for name, x in (("q", q), ("k", k), ("grad_out", grad_out))},
            grad_scores=scores_of(grad_scores, _TILE, _DEPTH),
            turned_grad_scores=scores_of(grad_scores, _DEPTH, _TILE),
            turned_weights=scores_of(weights, _DEPTH, _TILE),
            grad_q=rows(grad_q),
            grad_k=rows(grad_k),
            grad_v=rows(grad_v),
            carried_k=carried_k,
            carried_v=carried_v,
            query_lists=job.query_lists,
            query_programs=query_programs,
            skipped=query_programs if slab.tiles * sizes.group > slab.width else 0,  # the longer walks go first
            WIDTH=job.width,
            **_MATMUL,
        )
    return Gradients(grad_q, grad_k, grad_v, None, grad_sinks)
