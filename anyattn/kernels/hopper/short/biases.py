"""A bias for each pair, fixed or learned, and its gradient, in blocks of 64 by 64.

A program has room for one block, and its warpgroup requests the next as soon as it has read one. In the backward it
adds each block's gradient to a float32 part in global memory, and a last pass adds up the parts. If nothing shares the
bias, it writes the gradient itself.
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
from anyattn.core.call import Call
from anyattn.core.dropout import kept_scale
from anyattn.kernels.hopper import fragments, pipeline, scheduler, tma_copy, wgmma
from anyattn.kernels.hopper.arguments import ROWS, Sizes
from anyattn.kernels.hopper.fragments import LINE, LINES
from anyattn.kernels.hopper.tma_copy import SWIZZLED, Coords
from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import scores

_AREA = tl.constexpr(ROWS.value**2)
_CACHED_BLOCKS = 1024  # that stay in L2 beside the inputs
_LEAST_BLOCKS = 128  # that sequences add to, so that few wait for the same line of L2


class Inbox(NamedTuple):
    buffer: Any
    full: Any


class Learned(NamedTuple):
    """What the backward is given. Strides count blocks; for a bias that `is_own`, elements of the gradient."""

    parts: Tensor  # [groups of sequences, H, blocks of queries, blocks of keys, 64 * 64], or that gradient
    group_stride: Any
    head_stride: Any
    row_stride: Any
    group_shift: Any  # a sequence's group is `sequence >> group_shift & group_mask`
    group_mask: Any
    by_head: Any  # a head's sequences go one after another, so that its parts stay in L2


def is_own(call: Call) -> bool:
    """Whether each of several batch rows has a learned bias for each head, as when a mask has been added to one."""
    return call.bias is not None and call.bias_grad and call.bias.shape[0] > 1 and call.bias.shape[1] == call.q.shape[2]


def fits(call: Call, bias: Tensor) -> bool:
    whole = bias.shape[2:] == (call.q.shape[1], call.k.shape[1])
    # A fixed bias that every head shares is likely to be a mask, whose hidden blocks the long kernels skip.
    suits = bias.shape[0] == 1 or is_own(call) if call.bias_grad else scores(bias).HEADED and scores(bias).ROWS > 0
    return suits and whole and bias.element_size() == 2 and call.softcap is None


def blocks_of(bias: Tensor) -> Any:
    bias = bias if bias.stride(0) else bias.narrow(0, 0, 1)
    if spare := -bias.shape[-1] % 8:
        given, bias = bias, bias.new_zeros((*bias.shape[:3], bias.shape[3] + spare))
        bias.narrow(3, 0, given.shape[3]).copy_(given)
    return tma_copy.blocks_of(with_aligned_rows(bias).transpose(1, 2), ROWS.value, ROWS.value)


def prepare(call: Call, sizes: Sizes) -> Learned:
    if call.bias is not None and is_own(call):
        skips = call.mask is not None or call.left is not None or call.right is not None
        grad = (call.bias.new_zeros if skips else call.bias.new_empty)(call.bias.shape)
        return Learned(grad, grad.stride(0), grad.stride(1), grad.stride(2), 0, 0, 0)
    blocks = sizes.heads, cdiv(sizes.q_len, ROWS.value), cdiv(sizes.k_len, ROWS.value)
    if call.deterministic:  # the order in which two sequences add changes nothing
        groups, grouping = cdiv(sizes.sequences, 2), (1, -1)
    else:
        groups = 1 << max(min(_LEAST_BLOCKS // math.prod(blocks), sizes.sequences).bit_length() - 1, 0)
        grouping = 0, groups - 1
    parts = call.q.new_zeros((groups, *blocks, _AREA.value), dtype=torch.float32)
    by_head = int(math.prod(blocks) > _CACHED_BLOCKS)
    return Learned._make((parts, *(stride // _AREA.value for stride in parts.stride()[:3]), *grouping, by_head))


def gradient(call: Call, bias: Tensor, sizes: Sizes, learned: Learned) -> Tensor:
    if is_own(call):
        return learned.parts
    grad, (groups, heads, rows, keys, _) = bias.new_empty(bias.shape), learned.parts.shape
    plan_of(grad).launch(
        _add_up,
        (bias.shape[1] * rows * keys,),
        x=learned,
        grad=grad,
        groups=groups,
        heads=heads // bias.shape[1],
        sizes=sizes,
        factor=kept_scale(call.dropout),
    )
    return grad


@gluon.jit
def allocate(bias: tma.tensor_descriptor) -> Inbox:
    return Inbox(gl.allocate_shared_memory(bias.dtype, [ROWS, ROWS], SWIZZLED), pipeline.barriers(1, 1))


@gluon.jit
def request(bias: tma.tensor_descriptor, inbox: Inbox, at: Coords, key: gl.tensor) -> None:
    """Once the whole warpgroup has taken the block before."""
    queries = Coords(gl.minimum(at.outer, bias.shape[0] - 1), at.token, gl.minimum(at.head, bias.shape[1] - 1))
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


@gluon.jit
def store(x: Learned, sizes: Sizes, at: Coords, key: gl.tensor, grad: gl.tensor) -> None:
    """`grad` is `[keys, queries]`."""
    keys, rows = wgmma.row_index(ROWS)[:, None], wgmma.column_index(ROWS)[None, :]
    first = x.parts + (at.outer * x.group_stride + at.head * x.head_stride + at.token * x.row_stride + key)
    stride = x.row_stride.to(gl.int32) + pipeline.opaque_zero(key, 0)
    # With a lane's own offset in one address and one bound, its queries' are the same for every lane.
    lane, constant = rows & 6, rows & ~6
    left = gl.where(keys < sizes.k_len.to(gl.int32) - key, sizes.q_len.to(gl.int32) - at.token - lane, 0)
    gl.store(first + (lane * stride + keys) + constant * stride, grad, constant < left)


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
