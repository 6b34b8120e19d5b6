"""Device assertions in one launch, where torch takes from three to dozens."""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyattn.kernels.launch import Direct, target
from anyattn.kernels.plan import plan_of

_ASSERTING = {"debug": True}  # Triton drops assertions outside its debug mode


@functools.cache
def suits(device: torch.device) -> bool:
    """On AMD a kernel that asserts must be able to print through the host, which not every system allows."""
    return target(device).backend != "hip"


def require_offsets(offsets: Tensor, tokens: int) -> None:
    """As `core.offsets.check_offsets`, for contiguous ones."""
    _validator(offsets.device)(1, (offsets,), offsets.numel(), tokens)


@functools.cache
def _validator(device: torch.device) -> Direct:
    return Direct(_valid_offsets, device, [torch.int32], **_ASSERTING)


@triton.jit
def _valid_offsets(offsets: tl.tensor, count: tl.tensor, tokens: tl.tensor) -> None:
    valid = tl.load(offsets) == 0
    for first in range(1, count, 1024):
        at = first + tl.arange(0, 1024)
        start, end = tl.load(offsets + at - 1, at < count, 0), tl.load(offsets + at, at < count, 0)
        valid &= _all((start <= end) & (end <= tokens))
    tl.device_assert(valid, "cu_seqlens must start at 0, never fall, and end within the tensor's tokens")


@functools.cache
def comparer(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor], None]:
    """What asserts that offsets `[N]` are the same: known ones, int32 and contiguous, and given ones of this dtype."""
    kernel = Direct(_same_offsets, device, [torch.int32, dtype], **_ASSERTING)
    kernel.aligned.load()
    return lambda known, given: kernel(1, (known, given), given.numel(), *given.stride())


@triton.jit
def _same_offsets(known: tl.tensor, given: tl.tensor, count: tl.tensor, stride: tl.int64) -> None:
    edits = tl.zeros([1024], tl.int32)
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        offsets = tl.load(given + at * stride, at < count, 0).to(tl.int64)
        edits |= (tl.load(known + at, at < count, 0) != offsets).to(tl.int32)
    tl.device_assert(
        tl.max(edits, 0) == 0,
        "offsets were rewritten outside torch since their last use: write them with copy_, or pass new ones",
    )


def cache_offsets(
    filled: Tensor,
    starts: Tensor | None,
    table: Tensor | None,
    cache: Tensor,
    new: int,
    last_position: int,
) -> tuple[Tensor, Tensor]:
    """Checks a cache's rows once `new` tokens follow the `filled` ones, and gives its packing's offsets and starts.

    filled, starts: contiguous `[B]`; table: `[B, pages per row]`. No row may be filled past `last_position`.
    """
    batch, (pages, page_size) = filled.shape[0], cache.shape[:2]
    width, strides = (1, (0, 0)) if table is None else (table.shape[1], table.stride())
    offsets, firsts = (filled.new_empty(size, dtype=torch.int32) for size in (batch + 1, batch))
    plan_of(filled).launch(
        _cache_offsets, (1,), offsets=offsets, firsts=firsts, filled=filled, starts=starts, table=table,
        row_stride=strides[0], page_stride=strides[1], batch=batch, new=new, last_position=last_position,
        capacity=width * page_size, pages=pages, page_size=page_size, num_warps=8, **_ASSERTING,
    )  # fmt: skip
    return offsets, firsts


@triton.jit
def _cache_offsets(
    offsets: tl.tensor,
    firsts: tl.tensor,
    filled: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    row_stride: tl.int64,
    page_stride: tl.int64,
    batch: tl.tensor,
    new: tl.tensor,
    last_position: tl.int64,
    capacity: tl.int64,
    pages: tl.tensor,
    page_size: tl.tensor,
) -> None:
    total = batch * 0
    tl.store(offsets, total)
    for first in range(0, batch, 32):
        row = first + tl.arange(0, 32)
        real = row < batch
        held = tl.load(filled + row, real, 0).to(tl.int64)
        start = held * 0 if starts is None else tl.load(starts + row, real, 0).to(tl.int64)
        end = tl.where(real, held + new, 0)
        tl.device_assert(_all(held >= 0), "cache_seqlens must not be negative")
        tl.device_assert(_all(held <= capacity - new), "cache_seqlens and the new tokens must fit the cache")
        tl.device_assert(_all((start >= 0) & (start <= end)), "cache_leftpad must be from 0 to the end of its row")
        tl.device_assert(_all(held <= last_position), "cos and sin must have a row for each new token's position")
        if table is not None:
            touched = tl.minimum(start, held) // page_size
            reached = tl.cdiv(tl.maximum(tl.minimum(end, capacity), 0), page_size).to(tl.int32)
            strays = tl.zeros([32, 128], tl.int32)
            for first_page in range(0, tl.max(reached, 0), 128):
                page = first_page + tl.arange(0, 128)[None, :]
                used = (page >= touched[:, None]) & (page < reached[:, None])
                entry = tl.load(table + row[:, None].to(tl.int64) * row_stride + page * page_stride, used, 0)
                strays |= ((entry < 0) | (entry >= pages)).to(tl.int32)
            tl.device_assert(tl.max(strays) == 0, "block_table and cache_batch_idx must name pages of the cache")
        length = (end - start).to(tl.int32)
        tl.store(firsts + row, start, real)
        tl.store(offsets + 1 + row, total + tl.cumsum(length, 0), real)
        total += tl.sum(length, 0)


@triton.jit
def _all(conditions: tl.tensor) -> tl.tensor:
    return tl.min(conditions.to(tl.int32), 0) != 0
