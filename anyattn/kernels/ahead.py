"""Compiles all the kernels of a training step side by side, when its forward first lacks one.

A rehearsal of both passes on the meta device names the kernels. Most of Triton's compiler runs outside the GIL.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import driver

from anyattn.core import settings
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.packing import Packing
from anyattn.kernels.launch import TRITON_VERSION, before_compiling

Forward = Callable[[Call], Attended]
Backward = Callable[[Call, Attended, Tensor, Tensor | None], Gradients]


def compiling_ahead(forward: Forward, backward: Backward) -> Forward:
    """`forward`, which runs `compile_step` before it compiles anything for a training call."""
    if TRITON_VERSION < (3, 6):
        return forward

    @functools.wraps(forward)
    def run(call: Call) -> Attended:
        # A neighbourhood's tables would be built twice. Of two backends, the outer one knows which backward follows.
        if not (call.training and call.q.is_cuda) or call.neighborhood or before_compiling.get() is not None:
            return forward(call)
        token = before_compiling.set([lambda: compile_step(forward, backward, call)])
        try:
            return forward(call)
        finally:
            before_compiling.reset(token)

    return run


def compile_step(forward: Forward, backward: Backward, call: Call) -> None:
    """Fills Triton's caches for the current device, and leaves no thread behind. What it misses compiles on launch."""

    def rehearse() -> None:
        # Triton's front end swaps the warning filters, which its threads would put back in the wrong order.
        with warnings.catch_warnings(), _Compilers() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            twins: dict[int, Any] = {}
            twin = Call(*[twins.setdefault(id(x), _on_meta(x)) for x in call])
            attended = forward(twin)
            backward(
                twin, attended, attended.out, attended.lse.new_empty(attended.lse.shape) if call.return_lse else None
            )

    try:
        with torch._C._DisableTorchDispatch(), torch.no_grad():  # a recording or a user's mode must not see it
            contextvars.Context().run(rehearse)
    except Exception as error:  # the real passes raise whatever is not the meta device's fault
        settings.logger().info("cannot compile ahead: %s: %s", type(error).__name__, error)


class _Compilers(ThreadPoolExecutor):
    """Also has the C compiler build each kernel's launcher, which Triton then finds on disk."""

    def submit(self, compile_kernel: Any, /) -> Future[Any]:  # type: ignore[override]
        def build() -> Any:
            kernel = compile_kernel()
            driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build)


def _on_meta(x: Any) -> Any:
    if isinstance(x, Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    if isinstance(x, Packing):
        return Packing(*map(_on_meta, (x.cu_seqlens, x.groups, x.starts, x.block_table)))
    return BlockMask(_on_meta(x.grid), x.block_size) if isinstance(x, BlockMask) else x
