"""The gather of rows on the CPU, where the cost is first page faults and then torch's loop over elements."""

import math

import torch
from torch import Tensor

from anyattn.backends.common import pages

# What every device's indexing operators take.
INDEXABLE = frozenset((torch.bfloat16, torch.float16, torch.float32, torch.int32, torch.int64, torch.bool))

_WORTH_WORDS = 2**15  # elements; fewer move in less time than making views of them takes
_ROW_ELEMENTS = 32  # what a narrower row costs all the same
_CACHED_BYTES = 2**21
_WIDE = 128
_UNCACHED_BYTES = 2**25
_SHORT_ROW_BYTES = range(512, 4096, 4)
_WORDS = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.int8)


def gather_rows(x: Tensor, axes: int, index: Tensor, inverse: Tensor | None) -> Tensor:
    """As `rows.gather`, for an x and an index that are not empty."""
    source = x.flatten(0, axes - 1)
    out = x.new_empty(index.shape + source.shape[1:])
    target, index = out.flatten(0, index.dim() - 1), index.flatten()
    count, width = index.shape[0], source.numel() // source.shape[0]
    if count * max(width, _ROW_ELEMENTS) >= _WORTH_WORDS or x.dtype not in INDEXABLE:
        source, target = _as_words(source.reshape(-1, width), pages.huge(out).view(-1, width))
    if inverse is None or source.shape[0] >= count or inverse.min().item() < 0:
        if index.min().item() >= 0:
            _select(source, index, target)
        else:
            _select(source, index.clamp(min=0), target).index_fill_(0, _holes(index), 0)
    elif target.dim() == 1:
        target.zero_().scatter_(0, inverse.flatten(), source)
    elif out.nbytes < _CACHED_BYTES or width < _WIDE:  # zeroing everything costs less than finding the holes
        target.zero_().index_copy_(0, inverse.flatten(), source)
    else:
        target.index_copy_(0, inverse.flatten(), source).index_fill_(0, _holes(index), 0)
    return out


def _select(source: Tensor, index: Tensor, target: Tensor) -> Tensor:
    """From main memory, short rows come a fifth to a half faster through `gather`'s loop for an expanded index."""
    uncached = source.nbytes >= _UNCACHED_BYTES and source.dim() == 2 and source.is_contiguous()
    if not uncached or source.element_size() < 4 or source.nbytes // len(source) not in _SHORT_ROW_BYTES:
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
    return source.view(word).squeeze(1), target.view(word).squeeze(1)  # torch has tighter loops for vectors
