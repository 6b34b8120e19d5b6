"""Queries whose every key has a huge negative bias have lost their row sum to the LSE's rounding.

Their gain is the base-2 log of the factor that their recomputed weights then lack. The backward reads it only for them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Attended, Call, empty_lse
from anyattn.kernels.hopper import scheduler
from anyattn.kernels.hopper.arguments import ROWS, Config, Sizes
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, memory, scores
from anyattn.kernels.portable.arguments import Features, Rows, Scalars, Stats, operand, stats
from anyattn.kernels.portable.scores import INFINITY, Pairs

_CHECKED = tl.constexpr(512)  # queries to a program


def allocate(call: Call) -> Tensor | None:
    """For a forward to fill, laid out as the LSE is. It skips queries with no key, which a sink would need filled."""
    is_saved = call.bias is not None and call.training and call.sinks is None
    return empty_lse(call.q, torch.float32) if is_saved else None


def saved_with(saved: list[Tensor] | None, found: Tensor | None) -> list[Tensor] | None:
    return saved if found is None else [*(saved or ()), found]


def gains(call: Call, sizes: Sizes, attended: Attended) -> Stats | None:
    """Those that the forward saved. If it saved none, as in a trace or on another backend, they are computed."""
    if call.bias is None:
        return None
    lse, saved = attended.lse, attended.saved
    if saved and saved[-1].dtype is torch.float32:
        return stats(saved[-1])
    found = stats(empty_lse(call.q, lse.dtype))
    plan_of(lse).launch(
        _find_gains,
        (sizes.sequences * sizes.heads * cdiv(sizes.q_len, _CHECKED.value),),
        q=operand(call.q, ROWS.value),
        k=operand(call.k, ROWS.value),
        lse=stats(lse),
        sinks=None if call.sinks is None else call.sinks.contiguous(),
        gains=found,
        sizes=sizes,
        scalars=Scalars(call.scale, None, sizes.left, sizes.right, sizes.q_len, sizes.k_len),
        features=Features(
            None if call.mask is None else arguments.scores(call.mask), None, arguments.scores(call.bias)
        ),
        spec=Config(SOFTCAP=False, LEFT=call.left is not None, RIGHT=call.right is not None),
        num_stages=1,
    )
    return found


@triton.jit
def _find_gains(
    q: Rows,
    k: Rows,
    lse: Stats,
    sinks: tl.tensor,
    gains: Stats,
    sizes: Sizes,
    scalars: Scalars,
    features: Features,
    spec: Config,
) -> None:
    sizes, offset = scheduler.as_int32(sizes), tl.arange(0, ROWS)
    plane, first = tl.program_id(0) // tl.cdiv(sizes.q_len, _CHECKED), tl.program_id(0) % tl.cdiv(sizes.q_len, _CHECKED)
    sequence, head, first = plane // sizes.heads, plane % sizes.heads, first * _CHECKED
    checked = memory.Tokens(sequence, first, tl.arange(0, _CHECKED), tl.arange(0, _CHECKED) < sizes.q_len - first)
    lost = scores.is_soft_masked(tl.load(memory.stats_at(lse, checked, head), checked.exists, 0.0))
    if tl.max(lost.to(tl.int32), 0) == 0:
        return
    zero, shift, rows = first * 0, scheduler.diagonal(sizes.q_len, sizes.k_len, sizes), offset[:, None]
    for block in range(tl.cdiv(tl.minimum(sizes.q_len - first, _CHECKED), ROWS)):
        row = first + block * ROWS
        readers = memory.Tokens(sequence, row, offset, offset < sizes.q_len - row)
        row_lse = tl.load(memory.stats_at(lse, readers, head), readers.exists, 0.0)[:, None]
        queries, row_sum = memory.load(q, readers, head, True), tl.zeros([ROWS], tl.float32)
        for step in range(tl.cdiv(sizes.k_len, ROWS)):
            key = tl.cast(step, tl.int32) * ROWS
            at = Pairs(sequence, head, zero, sizes.q_len, row, rows, zero, sizes.k_len, key, offset[None, :], shift)
            tokens = memory.Tokens(sequence, key, offset, offset < sizes.k_len - key)
            products = memory.matmul_nt(queries, memory.load(k, tokens, head // sizes.group, True), None)
            x = tl.fma(products, scalars.scale, scores.element(features.bias, at).to(tl.float32))
            visible = scores.is_visible(at, scalars, features, spec, False) & scores.is_soft_masked(row_lse)
            row_sum += tl.sum(scores.exp(tl.where(visible, x - row_lse, -INFINITY)), 1)
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32)
            row_sum += tl.sum(scores.exp(tl.where(scores.is_soft_masked(row_lse), sink - row_lse, -INFINITY)), 1)
        tl.store(memory.stats_at(gains, readers, head), -tl.log2(tl.where(row_sum > 0, row_sum, 1.0)), readers.exists)
