"""Huge pages for large new CPU tensors, as NumPy asks for them: faulting in small ones outlasts most single passes."""

import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.tensors import has_storage

_HUGE_FROM = 4 * 2**20  # bytes


def huge(x: Tensor) -> Tensor:
    """x, which must be a dense tensor that nothing has written yet."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu:
        return x
    if x.nbytes >= _HUGE_FROM and has_storage(x) and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -x.data_ptr() % mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return x


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
