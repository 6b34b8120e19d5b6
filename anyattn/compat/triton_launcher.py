"""Compiles and starts a Triton kernel below its public launcher, whose Python outlasts a small kernel."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# Given a descriptor: a function of its address, that function's other arguments, and what follows its result.
Encoder = Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]]


class Address:
    """All that Triton must know of a tensor."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


def new_descriptor(kind: type, **fields: Any) -> Any:
    """A `TensorDescriptor` of Triton's or Gluon's, without the checks that the driver repeats at far less cost."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__ = fields
    return descriptor


def with_fields(descriptor: Any, base: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    return new_descriptor(type(descriptor), **vars(descriptor) | {"base": base, "shape": shape, "strides": strides})


class Launcher(NamedTuple):
    """`start(x, y, z, stream, *fixed, *arguments)`; if `nested`, the kernel's arguments go as one list."""

    start: Callable[..., None]
    fixed: tuple[Any, ...]
    nested: bool
    encoders: Sequence[Encoder] | None  # one for each descriptor; None where `start` takes descriptors as they are


def launcher_of(compiled: Any) -> Launcher:
    """Loads a compiled kernel on the current device. Launch hooks, such as a profiler's, are not called."""
    compiled._init_handles()  # `run` would not load it again after a failure, such as running out of memory
    run, hooks = compiled.run, (compiled.packed_metadata, None, None, None)
    return _c_launcher(compiled, run, hooks) or Launcher(run, (compiled.function, *hooks), False, None)


def _c_launcher(compiled: Any, run: Any, hooks: tuple[Any, ...]) -> Launcher | None:
    """The C function under the NVIDIA launcher of the releases whose source this was checked against."""
    if not (3, 6) <= TRITON_VERSION <= (3, 9) or type(run).__name__ != "CudaLauncher":
        return None
    forms = getattr(compiled.metadata, "tensordesc_meta", None) or ()
    wrapped = inspect.getclosurevars(run.launch).nonlocals if inspect.isfunction(run.launch) else {}
    needs_python = run.global_scratch_size or run.profile_scratch_size or getattr(run, "gsan_enabled", False)
    if needs_python or bool(wrapped) != bool(forms):
        return None
    start, encoders = wrapped.get("launcher", run.launch), [_tensor_map_encoder(form) for form in forms]
    head, no_scratch = (compiled.function, run.launch_cooperative_grid, run.launch_pdl), (None, None)
    if hasattr(run, "arg_annotations"):
        return Launcher(start, (*head, *hooks, *no_scratch, run.arg_annotations, run.kernel_signature), True, encoders)
    return Launcher(start, (*head, *no_scratch, *hooks), False, encoders)


def _tensor_map_encoder(form: dict[str, Any]) -> Encoder:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    utils = driver.active.utils
    encode = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    element = form["swizzle"], form["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]], form["block_size"]
    return lambda x: (encode, (*element, (*x.shape,), (*x.strides,), int(x.padding == "nan")), (*x.shape, *x.strides))


def whole_descriptor(x: Any) -> tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]:
    """The `Encoder` for a launcher that has none."""
    dtype, bare = x.base.dtype, with_fields(x, None, (), ())
    return lambda at, *layout: with_fields(bare, Address(at, dtype), *layout), ((*x.shape,), (*x.strides,)), ()


@contextlib.contextmanager
def compiling_side_by_side() -> Iterator[None]:
    """Kernels compiled inside go to threads, and are in Triton's caches by the end. It needs Triton 3.6."""
    # Triton's front end swaps the warning filters, which its threads would put back in the wrong order.
    with warnings.catch_warnings(), _Compilers() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        yield


class _Compilers(ThreadPoolExecutor):
    """Also has the C compiler build each kernel's launcher, which Triton then finds on disk."""

    def submit(self, compile_kernel: Any, /) -> Future[Any]:  # type: ignore[override]
        def build() -> Any:
            kernel = compile_kernel()
            driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(build)
