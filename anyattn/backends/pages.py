"""Huge pages for large new CPU tensors, as NumPy asks for them: faulting in small ones outlasts most single passes."""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

_HUGE_FROM = 4 * 2**20  # bytes


def huge(x: Tensor) -> Tensor:
    """x, which must be a plain, dense tensor that nothing has written yet."""
    if x.nbytes >= _HUGE_FROM and x.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -x.data_ptr() % mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return x


@functools.cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise
