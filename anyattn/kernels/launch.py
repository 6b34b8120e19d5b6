"""Launches Triton and Gluon kernels at little host cost, and never compiles again for a new number."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from anyattn.kernels.recording import Later, note_launch


class Target(NamedTuple):
    """What a device compiles for."""

    backend: str  # cuda, hip, or interpreter
    arch: str  # such as sm90 or gfx942
    processors: int


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, JITFunction)


@functools.cache
def target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target("interpreter", "sm90", 8)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        found = driver.active.get_current_target()
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
    return Target(found.backend, f"sm{found.arch}" if found.backend == "cuda" else found.arch, processors)


Grid = tuple[int, ...]

# Triton 3.10 fuses multiplies and adds only if asked. Under TRITON_DEBUG it would assert that no integer wraps, as
# dropout's products and unsigned range tests do on purpose.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}

_runners: dict[tuple[Any, ...], Callable[[Grid, tuple[Any, ...]], None]] = {}

# Jobs to run once, before this thread next compiles for a device.
before_compiling: ContextVar[list[Callable[[], None]] | None] = ContextVar("before_compiling", default=None)


def launch(kernel: Any, device: torch.device, grid: Grid, *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the device's current stream. On the meta device it only compiles, for the active driver.

    `arguments` are its first parameters: tensors, descriptors, numbers, None, and named tuples of these (but not of
    descriptors). No number is specialised on. An int is int32, or int64 inside a tuple or where the parameter is
    annotated `tl.int64`; state alignment with `tl.multiple_of`. A tuple's UPPER_CASE fields are compile-time constants.

    `constants` are the remaining parameters, by name, and Triton's options. UPPER_CASE ones, `spec` and `config` are
    compile-time.
    """
    for name in kernel.arg_names[len(arguments) :]:
        if name.isupper() or name in ("spec", "config") or name not in constants:
            break
        arguments += (constants.pop(name),)
    run = runner(kernel, device, arguments, constants)  # even for an empty grid, so that a later batch compiles nothing
    if 0 not in grid:
        run(grid, arguments)
        note_launch(lambda: run.deferred(grid, arguments) if isinstance(run, _Loaded) else None)


def prepare(kernel: Any, device: torch.device, dtypes: Sequence[torch.dtype], **constants: Any) -> Callable[..., None]:
    """`launch` at less cost, unseen by recordings: `run(programs, tensors, *ints)` reads the tensors as `dtypes`."""
    loaded, address = None, Tensor.data_ptr

    def run(programs: int, tensors: tuple[Tensor, ...], *numbers: int) -> None:
        nonlocal loaded
        addresses = [*map(address, tensors)]
        aligned = math.gcd(16, *addresses) == 16
        if loaded is not None and aligned and (index := loaded.index) == torch._C._cuda_getDevice():
            return loaded.start(programs, 1, 1, loaded.stream(index), *loaded.fixed, *addresses, *numbers, *loaded.rest)
        arguments = *map(Tensor.view, tensors, dtypes), *numbers
        found = runner(kernel, device, arguments, constants)
        if isinstance(found, _Loaded) and aligned:
            loaded = found
        found((programs,), arguments)

    return run


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`empty(shape, strides, dtype)` beside `prepare`: less than half of torch's host time, and unseen by its modes."""
    index = device.index if device.type == "cuda" else None

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if index is not None and index == torch._C._cuda_getDevice():
            return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty


def runner(
    kernel: Any, device: torch.device, examples: tuple[Any, ...], constants: dict[str, Any]
) -> Callable[[Grid, tuple[Any, ...]], None]:
    """`run(grid, arguments)`, good for any arguments of the examples' types, constants and alignment."""
    index = device.index
    if is_interpreted(kernel):
        plain = {name: _interpretable(value) for name, value in constants.items()}
        return lambda grid, arguments: kernel[grid](*map(_interpretable, arguments), **plain)
    if index is None:
        _compile(kernel, examples, constants)
        return lambda grid, arguments: None
    key = id(kernel), index, _signature(examples), tuple(constants.items())
    run = _runners.get(key)
    if run is None:
        with torch.cuda.device(index):
            while jobs := before_compiling.get():
                jobs.pop()()
            run = _runners[key] = _Loaded(*_compile(kernel, examples, constants), index)
    return run


class _Loaded:
    """A compiled kernel on one device. `rest` stands for its constants in a launch."""

    def __init__(self, compiled: Any, rest: tuple[Any, ...], index: int) -> None:
        compiled._init_handles()  # `run` would not load it again after a failure, such as running out of memory
        self.start, self.rest, self.index, self.stream = compiled.run, rest, index, driver.active.get_current_stream
        self.tensor_maps, modes = getattr(compiled.metadata, "tensordesc_meta", None), ()
        if bare := _bare_start(self.start, self.tensor_maps):
            self.start, modes = bare
        else:
            self.tensor_maps = None
        self.fixed = compiled.function, *modes, compiled.packed_metadata, None, None, None  # no launch hooks

    def __call__(self, grid: Grid, arguments: Sequence[Any]) -> None:
        index = self.index
        if index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return self(grid, arguments)
        if self.tensor_maps:
            arguments = self._encoded(arguments, lambda encode, given: encode(given[0].data_ptr(), *given[1:]))
        self.start(*(*grid, 1, 1)[:3], self.stream(index), *self.fixed, *arguments, *self.rest)

    def deferred(self, grid: Grid, arguments: Sequence[Any]) -> Later:
        """The launch, for a recording."""
        if self.tensor_maps:
            arguments = self._encoded(arguments, Later)
        else:
            arguments = [Later(_moved, (x.base, _moved(0, x))) if _is_descriptor(x) else x for x in arguments]
        stream = Later(self.stream, (self.index,))
        return Later(self.start, (*(*grid, 1, 1)[:3], stream, *self.fixed, *arguments, *self.rest))

    def _encoded(self, arguments: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """With descriptors as Triton 3.6's launcher passes them on."""
        flat: list[Any] = []
        forms, encode = iter(self.tensor_maps or ()), driver.active.utils.fill_tma_descriptor
        for x in arguments:
            if _is_descriptor(x):
                form = next(forms)
                element = form["swizzle"], form["elem_size"], _host_types()[form["elem_type"]]
                given = x.base, *element, form["block_size"], x.shape, x.strides, int(x.padding == "nan")
                flat += apply(encode, given), *x.shape, *x.strides
            else:
                flat.append(x)
        return flat


def _bare_start(start: Any, tensor_maps: Any) -> tuple[Callable[..., None], Any] | None:
    """The C function under Triton 3.6's NVIDIA launcher, whose Python outlasts the launch, and what that adds to it."""
    if TRITON_VERSION != (3, 6) or type(start).__name__ != "CudaLauncher":
        return None
    wrapped = inspect.getclosurevars(start.launch).nonlocals if inspect.isfunction(start.launch) else {}
    if start.global_scratch_size or start.profile_scratch_size or bool(wrapped) != bool(tensor_maps):
        return None
    return wrapped.get("launcher", start.launch), (start.launch_cooperative_grid, start.launch_pdl, None, None)


@functools.cache
def _host_types() -> dict[int, int]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    return TMA_DTYPE_DEVICE_TO_HOST


def _is_descriptor(x: Any) -> bool:
    return _SIGNERS[type(x)] is _sign_descriptor


class _Address:
    """All that Triton must know of a tensor."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


def _moved(address: int, descriptor: Any) -> Any:
    moved = copy.copy(descriptor)
    moved.base = _Address(address, descriptor.base.dtype)
    return moved


def _compile(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The compiled kernel, and what stands for its constants in a launch."""
    marked = {name: _constant(value) for name, value in constants.items()}
    compiled = kernel.warmup(*(_example(x, 3) for x in arguments), grid=(1,), **_OPTIONS, **marked)
    return compiled, tuple(constants.get(name) for name in kernel.arg_names[len(arguments) :])


def _constant(value: Any) -> Any:
    return value._make(map(tl.constexpr, value)) if hasattr(value, "_fields") else value


def _example(value: Any, integer: int) -> Any:
    """The value with its constants marked, and its ints and tensors replaced by ones with nothing special in them."""
    if isinstance(value, Tensor):  # given one under 2 GiB, AMD's compiler would address every later one in 32 bits
        return _Address(value.data_ptr(), value.dtype)
    if hasattr(value, "_fields"):
        fields = value._asdict().items()
        return value._make(tl.constexpr(x) if name.isupper() else _example(x, 2**40 + 3) for name, x in fields)
    return integer if type(value) is int else value


def _interpretable(value: Any) -> Any:
    """The interpreter makes tensors of a tuple's ints, so its constants move to a class that overrides the fields."""
    if not hasattr(value, "_fields"):
        return value
    constants = {name: x for name, x in value._asdict().items() if name.isupper()}
    fields = (None if name in constants else _interpretable(x) for name, x in value._asdict().items())
    return type(type(value).__name__, (type(value),), constants)(*fields)


def _signature(values: Any) -> tuple[Any, ...]:
    """All that the compiled code depends on."""
    return tuple([_SIGNERS[type(value)](value) for value in values])


def _sign_tensor(x: Tensor) -> Any:
    return x.dtype if x.data_ptr() % 16 == 0 else (x.dtype,)


def _sign_descriptor(x: Any) -> Any:
    return x.base.dtype, tuple(x.block_shape), getattr(x, "layout", None)


def _tuple_signer(kind: Any) -> Callable[[Any], Any]:
    """Looks only at the fields that can matter: this is most of a launch's host time."""
    constant = [name.isupper() for name in kind._fields]
    if constant != sorted(constant):
        raise TypeError(f"{kind.__name__} must list its UPPER_CASE fields last")
    count, types = constant.count(False), getattr(kind, "__annotations__", {})
    open_fields = [i for i, name in enumerate(kind._fields[:count]) if types.get(name) not in (int, float)]
    if open_fields == [0] and types.get(kind._fields[0]) is Tensor:
        return lambda value: (_sign_tensor(value[0]), value[count:])
    return lambda value: (*[x if (x := value[i]) is None else _SIGNERS[type(x)](x) for i in open_fields], value[count:])


class _Signers(dict[type, Callable[[Any], Any]]):
    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        tensor, record = issubclass(kind, Tensor), issubclass(kind, tuple)
        self[kind] = _sign_tensor if tensor else _tuple_signer(kind) if record else _sign_descriptor
        return self[kind]


_SIGNERS = _Signers(dict.fromkeys((int, float, bool, type(None)), type))


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` costs microseconds on the host."""
    return -(-a // b)


TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
