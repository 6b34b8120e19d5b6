"""All that is private in Gluon, or named differently between its releases. It needs Triton 3.6."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def add_out(descriptor: Any, coordinates: Any, buffer: Any, _semantic: Any = None) -> None:
    """`copy_out` that adds. Gluon 3.6 has no function for it, but its IR builder has the operation."""
    at = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, buffer.handle)


@builtin
def view(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same shared memory as another type."""
    reinterpret = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return reinterpret(dtype, shape, layout, _semantic=_semantic)
