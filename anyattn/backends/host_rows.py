"""The gather of rows on the CPU, where the cost is first page faults and then torch's loop over elements."""

import math

import torch
from torch import Tensor

from anyattn.backends import pages

_CACHED_BYTES = 2**21
_WIDE = 128
_UNCACHED_BYTES = 2**25
_SHORT_ROW_BYTES = range(512, 4096, 4)
_WORDS = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.int8)


def gather_rows(x: Tensor, axes: int, index: Tensor, inverse: Tensor | None) -> Tensor:
    """As `rows.gather`, for an x and an index that are not empty."""
    out = pages.huge(x.new_empty(index.shape + x.shape[axes:]))
    width = math.prod(x.shape[axes:])
    source, target = _as_words(x.reshape(-1, width), out.view(-1, width))
    index, one_word = index.view(-1), target.shape[1] == 1
    if one_word:  # torch has tighter loops for vectors
        source, target = source[:, 0], target[:, 0]
    if inverse is None or source.shape[0] >= index.shape[0] or inverse.min().item() < 0:
        if index.min().item() >= 0:
            _select(source, index, target)
        else:
            _select(source, index.clamp(min=0), target).index_fill_(0, _holes(index), 0)
    elif one_word:
        target.zero_().scatter_(0, inverse.view(-1), source)
    elif out.nbytes < _CACHED_BYTES or width < _WIDE:  # zeroing everything costs less than finding the holes
        target.zero_().index_copy_(0, inverse.view(-1), source)
    else:
        target.index_copy_(0, inverse.view(-1), source).index_fill_(0, _holes(index), 0)
    return out


def mask_maps(mask: Tensor) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """As `padding.mask_maps`, in the few operations that suffice when reading values costs nothing."""
    keep = mask.bool().contiguous()
    indices, lengths = keep.view(-1).nonzero().squeeze(1), keep.sum(1, dtype=torch.int32)
    slots = indices.new_full((mask.numel(),), -1).scatter_(0, indices, torch.arange(indices.shape[0], device="cpu"))
    offsets = torch.constant_pad_nd(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return indices, slots.view(mask.shape), offsets, max(lengths.tolist(), default=0), lengths


def _select(source: Tensor, index: Tensor, target: Tensor) -> Tensor:
    """From main memory, short rows come a fifth to a half faster through `gather`'s loop for an expanded index."""
    uncached = source.nbytes >= _UNCACHED_BYTES and source.is_contiguous() and source.element_size() >= 4
    if not uncached or source.nbytes // len(source) not in _SHORT_ROW_BYTES:
        return torch.index_select(source, 0, index, out=target)
    words = source.view(torch.float32)  # that loop takes only floats
    torch.gather(words, 0, index[:, None].expand(-1, words.shape[1]), out=target.view(torch.float32))
    return target


def _holes(index: Tensor) -> Tensor:
    return (index < 0).nonzero().view(-1)


def _as_words(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both as the widest elements that divide their rows; every indexing operator takes these types."""
    size = source.element_size()
    if source.stride(1) == 1:
        size = math.gcd(
            *(n * size for n in (source.shape[1], source.stride(0), source.storage_offset())), source.data_ptr()
        )
    word = next(word for word in _WORDS if size % word.itemsize == 0)
    return source.view(word), target.view(word)
