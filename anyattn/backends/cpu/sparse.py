"""A block mask alone: each row of query blocks meets only the key blocks that it sees, gathered for every head."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.backends.common.piecewise import Operands, PiecewiseBackend
from anyattn.core.call import Attended, Call, Gradients, empty_output

_FEWEST_ROWS = 32  # in a block; fewer do not repay gathering the keys
_FEWEST_SCORES = 2**17  # in a row of blocks; fewer do not repay a call of its own


def serves(call: Call) -> bool:
    if call.block_mask is None or any(
        option is not None for option in (call.left, call.right, call.mask, call.ranges, call.bias, call.alibi_slopes)
    ):
        return False
    rows = call.block_mask.block_size[0]
    return rows >= _FEWEST_ROWS and len(call.q) * call.q.shape[2] * rows * call.k.shape[1] >= _FEWEST_SCORES


def attend(backend: PiecewiseBackend, call: Call) -> Attended:
    out = empty_output(call.q, call.v.shape[3]).zero_()
    lse = call.q.new_full(call.q.shape[:3], -math.inf, dtype=call.lse_dtype)
    for rows, _, operands in _block_rows(call, _in_blocks(call, call.k), _in_blocks(call, call.v)):
        part, part_lse, _ = backend.run(call, operands)
        out[:, rows], lse[:, rows] = part.transpose(1, 2), part_lse.transpose(1, 2)
    return Attended(out, lse)


def differentiate(backend: PiecewiseBackend, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
    k, v = _in_blocks(call, call.k), _in_blocks(call, call.v)
    dq, dk, dv = map(torch.zeros_like, (call.q, k, v))
    results = attended.out, attended.lse.nan_to_num(math.nan, math.inf, 0), grad_out
    for rows, index, operands in _block_rows(call, k, v):
        out, lse, grad = (x[:, rows].transpose(1, 2).to(call.lse_dtype) for x in results)
        part = backend.run_backward(call, operands, Attended(out, lse), grad)
        dq[:, rows] = part.q.transpose(1, 2)
        dk.index_add_(0, index, part.k.reshape(-1, *k.shape[1:]))
        dv.index_add_(0, index, part.v.reshape(-1, *v.shape[1:]))
    batch, keys, heads, size = call.k.shape
    dk, dv = (x.view(batch, heads, -1, size)[:, :, :keys].transpose(1, 2).to(dq.dtype) for x in (dk, dv))
    return Gradients(dq, dk, dv)


def _in_blocks(call: Call, x: Tensor) -> Tensor:
    """`[B * Hk * (blocks + 1), keys in a block, D]`. Each head ends with a block of zeros."""
    assert call.block_mask is not None
    width = call.block_mask.block_size[1]
    padded = F.pad(x.transpose(1, 2).to(call.lse_dtype), (0, 0, 0, -x.shape[1] % width + width))
    return padded.reshape(-1, width, x.shape[3])


def _block_rows(call: Call, k: Tensor, v: Tensor) -> Iterator[tuple[slice, Tensor, Operands]]:
    """The queries, the index of their blocks of k and v, and the operands. The zeros fill up shorter lists."""
    assert call.block_mask is not None
    (batch, _, heads, size), (_, keys, kv_heads, _) = call.q.shape, call.k.shape
    grid, (height, width) = call.block_mask.grid, call.block_mask.block_size
    count = grid.shape[3]
    lists = torch.where(grid, torch.arange(count, device="cpu"), count).sort(3).values
    key_heads = torch.arange(batch * heads, device="cpu").view(batch, heads, 1) // (heads // kv_heads)
    hidden = k.new_zeros((count + 1) * width)
    hidden[keys:] = -math.inf
    for row, longest in enumerate(grid.sum(3).amax((0, 1)).tolist()):
        if longest > 0:
            rows, listed = slice(row * height, (row + 1) * height), lists[:, :, row, :longest]
            index = (key_heads * (count + 1) + listed).flatten()
            q = call.q[:, rows].transpose(1, 2).to(k.dtype)
            own_k, own_v = (x.index_select(0, index).view(batch, heads, -1, size) for x in (k, v))
            mask = hidden.view(-1, width)[listed].flatten(2)[:, :, None]
            yield rows, index, Operands(q, own_k, own_v, mask, False, call.scale, call.softcap, None)
