"""A learned bias that a batch shares, and its gradient, in blocks of 64 by 64.

A program has room for one block, and its warpgroup requests the next as soon as it has read one. In the backward it
adds each block's gradient to a float32 part in global memory. A last pass adds up the parts.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Call, empty_lse
from anyattn.kernels.hopper import fragments, pipeline, scheduler, tma_copy, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Config, Sizes
from anyattn.kernels.hopper.fragments import LINE, LINES
from anyattn.kernels.hopper.tma_copy import SWIZZLED, Coords
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import arguments, memory, scores
from anyattn.kernels.portable.arguments import Features, Rows, Scalars, Stats, operand, stats
from anyattn.kernels.portable.scores import INFINITY, Pairs

_AREA = tl.constexpr(ROWS.value**2)
_CHECKED = tl.constexpr(512)  # queries to a program that looks for ones to renormalise
_LEAST_BLOCKS = 128  # that sequences add to, so that few wait for the same line of L2


class Inbox(NamedTuple):
    buffer: Any
    full: Any


class Learned(NamedTuple):
    """What the backward is given. Strides count blocks."""

    parts: Tensor  # [groups of sequences, H, blocks of queries, blocks of keys, 64 * 64]
    gains: Stats  # the base-2 log of a factor on each query's weights
    group_stride: Any
    head_stride: Any
    row_stride: Any
    group_shift: Any  # a sequence's group is `sequence >> group_shift & group_mask`
    group_mask: Any


def fits(call: Call, bias: Tensor) -> bool:
    whole = bias.shape[2:] == (call.q.shape[1], call.k.shape[1])
    return call.bias_grad and len(bias) == 1 and whole and bias.element_size() == 2 and call.softcap is None


def blocks_of(bias: Tensor) -> Any:
    if spare := -bias.shape[-1] % 8:
        given, bias = bias, bias.new_zeros((*bias.shape[:3], bias.shape[3] + spare))
        bias.narrow(3, 0, given.shape[3]).copy_(given)
    return tma_copy.blocks_of(with_aligned_rows(bias).transpose(1, 2), ROWS.value, ROWS.value)


def prepare(call: Call, bias: Tensor, sizes: Sizes, lse: Tensor, spec: Config) -> Learned:
    gains = stats(empty_lse(call.q, lse.dtype))
    blocks = sizes.heads, cdiv(sizes.q_len, ROWS.value), cdiv(sizes.k_len, ROWS.value)
    if call.deterministic:  # the order in which two sequences add changes nothing
        groups, grouping = cdiv(sizes.sequences, 2), (1, -1)
    else:
        groups = 1 << max(min(_LEAST_BLOCKS // math.prod(blocks), sizes.sequences).bit_length() - 1, 0)
        grouping = 0, groups - 1
    parts = lse.new_empty((groups, *blocks, _AREA.value), dtype=torch.float32)
    plan_of(lse).launch(
        _prepare,
        (sizes.sequences * sizes.heads * cdiv(sizes.q_len, _CHECKED.value),),
        q=operand(call.q, ROWS.value),
        k=operand(call.k, ROWS.value),
        lse=stats(lse),
        gains=gains,
        parts=parts,
        blocks=parts.numel() // _AREA.value,
        sizes=sizes,
        scalars=Scalars(call.scale, None, sizes.left, sizes.right, sizes.q_len, sizes.k_len),
        features=Features(None if call.mask is None else arguments.scores(call.mask), None, arguments.scores(bias)),
        spec=spec,
        num_stages=1,
    )
    return Learned._make((parts, gains, *(stride // _AREA.value for stride in parts.stride()[:3]), *grouping))


def gradient(bias: Tensor, sizes: Sizes, learned: Learned, factor: float) -> Tensor:
    grad, (groups, heads, rows, keys, _) = bias.new_empty(bias.shape), learned.parts.shape
    plan_of(grad).launch(
        _add_up,
        (bias.shape[1] * rows * keys,),
        x=learned,
        grad=grad,
        groups=groups,
        heads=heads // bias.shape[1],
        sizes=sizes,
        factor=factor,
    )
    return grad


@gluon.jit
def allocate(bias: tma.tensor_descriptor) -> Inbox:
    return Inbox(gl.allocate_shared_memory(bias.dtype, [ROWS, ROWS], SWIZZLED), pipeline.barriers(1, 1))


@gluon.jit
def request(bias: tma.tensor_descriptor, inbox: Inbox, at: Coords, key: gl.tensor) -> None:
    """Once the whole warpgroup has taken the block before."""
    queries = Coords(key * 0, at.token, gl.minimum(at.head, bias.shape[1] - 1))
    tma_copy.fetch(bias, queries, inbox.full.index(0), inbox.buffer, key)


@gluon.jit
def take(inbox: Inbox, taken: gl.tensor, BY_KEY: gl.constexpr) -> gl.tensor:
    """The block that follows so many others."""
    pipeline.wait(inbox.full, taken)
    return (inbox.buffer.permute((1, 0)) if BY_KEY else inbox.buffer).load(wgmma.layout(ROWS))


@triton.jit
def _part(x: Learned, group: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor) -> tl.tensor:
    plane = group * x.group_stride.to(tl.int32) + head * x.head_stride.to(tl.int32)
    return plane + row // ROWS * x.row_stride.to(tl.int32) + key // ROWS


@gluon.jit
def send(x: Learned, at: Coords, key: gl.tensor, grad: gl.tensor) -> None:
    group = at.outer >> x.group_shift.to(gl.int32) & x.group_mask.to(gl.int32)
    fragments.add(x.parts, _part(x, group, at.head, at.token, key), grad)


@triton.jit
def _pairs(sizes: Sizes, sequence: tl.tensor, head: tl.tensor, row: tl.tensor, key: tl.tensor) -> Pairs:
    offset, zero, shift = tl.arange(0, ROWS), row * 0, scheduler.diagonal(sizes.q_len, sizes.k_len, sizes)
    return Pairs(
        sequence, head, zero, sizes.q_len, row, offset[:, None], zero, sizes.k_len, key, offset[None, :], shift
    )


@triton.jit
def _add_up(x: Learned, grad: tl.tensor, groups: tl.tensor, heads: tl.tensor, sizes: Sizes, factor: tl.tensor) -> None:
    """So many groups and heads share each block. `grad` is contiguous."""
    sizes = scheduler.as_int32(sizes)
    row, key = tl.program_id(0) // tl.cdiv(sizes.k_len, ROWS), tl.program_id(0) % tl.cdiv(sizes.k_len, ROWS) * ROWS
    head, row = row // tl.cdiv(sizes.q_len, ROWS), row % tl.cdiv(sizes.q_len, ROWS) * ROWS
    lines = tl.arange(0, LINES)[:, None] * LINE + tl.arange(0, LINE)[None, :]
    total = tl.zeros([LINES, LINE], tl.float32)
    for part in tl.range(groups * heads, loop_unroll_factor=4):
        slot = _part(x, part // heads + row * 0, head + part % heads, row, key)
        total += tl.load(x.parts + slot.to(tl.int64) * _AREA + lines)
    keys, rows = key + tl.arange(0, ROWS)[:, None], row + tl.arange(0, ROWS)[None, :]
    at = (head.to(tl.int64) * sizes.q_len + rows) * sizes.k_len + keys
    tl.store(grad + at, fragments.in_row_order(total * factor), (rows < sizes.q_len) & (keys < sizes.k_len))


@triton.jit
def _prepare(
    q: Rows,
    k: Rows,
    lse: Stats,
    gains: Stats,
    parts: tl.tensor,
    blocks: tl.tensor,
    sizes: Sizes,
    scalars: Scalars,
    features: Features,
    spec: Config,
) -> None:
    """Clears the parts, and finds the gains. Most are 0: only under a huge bias does an LSE lose its row sum."""
    for buffer in range(tl.program_id(0), blocks, tl.num_programs(0)):
        tl.store(parts + tl.cast(buffer, tl.int64) * _AREA + tl.arange(0, _AREA), 0.0)
    sizes, offset = scheduler.as_int32(sizes), tl.arange(0, ROWS)
    plane, first = tl.program_id(0) // tl.cdiv(sizes.q_len, _CHECKED), tl.program_id(0) % tl.cdiv(sizes.q_len, _CHECKED)
    sequence, head, first = plane // sizes.heads, plane % sizes.heads, first * _CHECKED
    checked = memory.Tokens(sequence, first, tl.arange(0, _CHECKED), tl.arange(0, _CHECKED) < sizes.q_len - first)
    if (
        tl.max(scores.is_soft_masked(tl.load(memory.stats_at(lse, checked, head), checked.exists, 0.0)).to(tl.int32), 0)
        == 0
    ):
        tl.store(memory.stats_at(gains, checked, head), 0.0, checked.exists)
        return
    for block in range(tl.cdiv(tl.minimum(sizes.q_len - first, _CHECKED), ROWS)):
        row = first + block * ROWS
        readers = memory.Tokens(sequence, row, offset, offset < sizes.q_len - row)
        row_lse = tl.load(memory.stats_at(lse, readers, head), readers.exists, 0.0)
        queries, row_sum = memory.load(q, readers, head, True), tl.zeros([ROWS], tl.float32)
        for step in range(tl.cdiv(sizes.k_len, ROWS)):
            key = tl.cast(step, tl.int32) * ROWS
            at = _pairs(sizes, sequence, head, row, key)
            keys = memory.load(
                k, memory.Tokens(sequence, key, offset, offset < sizes.k_len - key), head // sizes.group, True
            )
            bias = scores.element(features.bias, at).to(tl.float32)
            x = tl.fma(memory.matmul_nt(queries, keys, None), scalars.scale, bias)
            visible = scores.is_visible(at, scalars, features, spec, False) & scores.is_soft_masked(row_lse)[:, None]
            row_sum += tl.sum(scores.exp(tl.where(visible, x - row_lse[:, None], -INFINITY)), 1)
        tl.store(memory.stats_at(gains, readers, head), -tl.log2(tl.where(row_sum > 0, row_sum, 1.0)), readers.exists)
