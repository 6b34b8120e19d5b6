"""Float32 partial results, for calls with too few tiles to fill the device, whose walks are split among programs.

The forward's are merged by their LSEs. The keys' and values' gradients are added up here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import cdiv
from anyattn.kernels.plan import plan_of

_MAX_SPLITS = 128


def num_splits(num_sms: int, programs: int, length: int, least: int) -> int:
    """Into how many parts to cut each program's walk over `length` tokens, so that the device is full."""
    return max(1, min(cdiv(4 * num_sms, programs), length // least, _MAX_SPLITS))


def allocate(result: Tensor, splits: int) -> Tensor | None:
    """`[splits, *result.shape]`, or None for one split, which writes the result itself."""
    return result.new_empty((splits, *result.shape), dtype=torch.float32) if splits > 1 else None


def add_up(parts: list[Tensor], totals: list[Tensor], splits: int) -> None:
    """Fills the keys' and the values' gradients from so many parts each, all contiguous. One split only compiles."""
    (k_parts, v_parts), (k, v) = parts, totals
    plan_of(k).launch(
        _add_up,
        (cdiv(max(k.numel(), v.numel()), 512) if splits > 1 else 0, 2),
        k_parts=k_parts,
        v_parts=v_parts,
        k=k,
        v=v,
        splits=splits,
        k_size=k.numel(),
        v_size=v.numel(),
    )


@triton.jit
def _add_up(
    k_parts: tl.tensor,
    v_parts: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    splits: tl.tensor,
    k_size: tl.int64,
    v_size: tl.int64,
) -> None:
    if tl.program_id(1) == 0:
        _add_block(k_parts, k, splits, k_size)
    else:
        _add_block(v_parts, v, splits, v_size)


@triton.jit
def _add_block(parts: tl.tensor, out: tl.tensor, splits: tl.tensor, size: tl.tensor) -> None:
    at, total = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512), tl.zeros([512], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)
