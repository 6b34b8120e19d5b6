"""Compiles each variant of a Triton or Gluon kernel once, never again for a new number, and launches it cheaply."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from anyattn.compat import triton_launcher
from anyattn.compat.tensors import current_gpu, empty_on_gpu
from anyattn.compat.triton_launcher import TRITON_VERSION as TRITON_VERSION
from anyattn.compat.triton_launcher import Address, Launcher, with_base
from anyattn.core import settings
from anyattn.core.errors import KernelError
from anyattn.kernels.buffer import Buffer

Grid = tuple[int, ...]

# Both know a kernel by its id, since its hash reads all of its source.
_variants: dict[tuple[Any, ...], "Variant"] = {}
_parameters: dict[int, list[str]] = {}
rehearsed: set[Any] = set()  # the classes of call whose every variant has been compiled


class Target(NamedTuple):
    """What a device compiles for."""

    backend: str  # cuda, hip, or interpreter
    arch: str  # such as sm90 or gfx942
    num_sms: int


@functools.cache
def target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target("interpreter", "sm90", 8)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        found = driver.active.get_current_target()
    num_sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
    return Target(found.backend, f"sm{found.arch}" if found.backend == "cuda" else found.arch, num_sms)


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, JITFunction)


def gpu_index(device: torch.device) -> int | None:
    """None for the CPU, where kernels are interpreted, and for the meta device, where they are only compiled."""
    return device.index if device.type == "cuda" else None


def stream_getter() -> Callable[[int], Any]:
    return driver.active.get_current_stream


def variant(kernel: Any, device: torch.device, arguments: dict[str, Any]) -> tuple["Variant", list[Any]]:
    """The variant of `kernel` that takes these arguments, and the values of its run-time parameters in order.

    Parameters from the first UPPER_CASE one on are constants, as are a named tuple's UPPER_CASE fields. The
    others are buffers, descriptors, numbers, None, and named tuples of these (but not of descriptors). No number is
    specialised on: an int is int32, or int64 inside a tuple or where the parameter is annotated `tl.int64`; state
    alignment with `tl.multiple_of`. Any other name is one of Triton's options.
    """
    names = _parameters.get(id(kernel)) or _runtime_parameters(kernel)
    values = [arguments.pop(name) for name in names]
    key = id(kernel), device, tuple([_SIGNERS[type(x)](x) for x in values]), tuple(arguments.items())
    found = _variants.get(key)
    if found is None:
        found = _variants[key] = Variant(kernel, device, [_example(x, 3) for x in values], arguments)
    return found, values


class Variant:
    """A kernel for one device, and one set of constants, types and alignments."""

    def __init__(self, kernel: Any, device: torch.device, examples: list[Any], constants: dict[str, Any]) -> None:
        self.kernel, self.device, self.examples, self.constants = kernel, device, examples, constants
        self.name = getattr(kernel, "__name__", None) or kernel.fn.__name__
        self.rest = [constants.get(name) for name in kernel.arg_names[len(examples) :]]  # the launcher skips them
        self.launcher: Launcher | None = None
        self.failure: str | None = None
        self.interpreted = device.type != "meta" and (gpu_index(device) is None or is_interpreted(kernel))
        self.is_loaded = self.interpreted

    def compile(self) -> Any:
        constants = {name: _example(value, value) for name, value in self.constants.items()}
        # Triton 3.10 fuses no multiply-add unless asked, and its debug mode would assert that no integer wraps.
        options = {"enable_fp_fusion": True, "sanitize_overflow": False, **constants}
        return self.kernel.warmup(*self.examples, grid=(1,), **options)

    def load(self) -> None:
        """Raises KernelError if it does not compile or load. Running out of memory is not held against it."""
        if self.is_loaded:
            return
        if (index := gpu_index(self.device)) is None:
            self.compile()
            self.is_loaded = True
            return
        if self.failure is None:
            try:
                with torch.cuda.device(index):
                    self.launcher, self.is_loaded = triton_launcher.launcher_of(self.compile()), True
                return
            except Exception as error:  # a compiler can raise anything
                if "out of memory" in str(error):
                    raise
                cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
                self.failure = f"{self.name} does not compile or load on Triton {triton.__version__}: {cause}"
                settings.logger().warning("%s", self.failure, exc_info=settings.logger().isEnabledFor(logging.DEBUG))
        raise KernelError(self.failure)

    def bind(self, grid: Grid, values: list[Any]) -> Callable[[list[Any], list[int], Any], object]:
        """One of a plan's steps."""
        if self.launcher is not None:
            return _Launch(self.launcher, grid, values, self.rest).start
        return lambda tensors, *_: interpret(self.kernel, grid, [_filled(x, tensors) for x in values], self.constants)


def compile_side_by_side(variants: Iterable[Variant]) -> None:
    """Fills Triton's caches for one GPU's variants. What fails here, `load` meets again and reports."""
    lacking = [one for one in dict.fromkeys(variants) if not (one.is_loaded or one.failure)]
    if len(lacking) > 1 and TRITON_VERSION >= (3, 6) and (index := gpu_index(lacking[0].device)) is not None:
        with contextlib.suppress(Exception), torch.cuda.device(index), triton_launcher.compiling_side_by_side():
            for one in lacking:
                one.compile()


class _Launch:
    """The launcher's whole list of arguments, and where in it a run's addresses go."""

    def __init__(self, launcher: Launcher, grid: Grid, values: list[Any], rest: list[Any]) -> None:
        self.function, self.call = launcher.start, [*(*grid, 1, 1)[:3], None, *launcher.fixed]
        self.pointers: list[tuple[list[Any], int, int, int]] = []  # a list, a place in it, a slot, and bytes to add
        self.tuples: list[tuple[list[Any], int, list[Any]]] = []  # a list, a place in it, and the fields to put there
        self.descriptors: list[tuple[Any, ...]] = []
        arguments, encoders = [] if launcher.nested else self.call, iter(launcher.encoders or ())
        for x in values:
            at = len(arguments)
            arguments.append(x)
            if _SIGNERS[type(x)] is _sign_descriptor:
                encode, given, following = next(encoders, triton_launcher.whole_descriptor)(x)
                self.descriptors.append((arguments, at, x.base.slot, x.base.offset, encode, given))
                arguments[at:] = None, *following
            else:
                self._find_pointers(arguments, at)
        arguments += rest
        if launcher.nested:
            self.call.append(arguments)

    def _find_pointers(self, holder: list[Any], at: int) -> None:
        x = holder[at]
        if type(x) is Buffer:
            self.pointers.append((holder, at, x.slot, x.offset))
            holder[at] = None
        elif isinstance(x, tuple):
            fields, known = list(x), len(self.pointers)
            for place in _open_fields(type(x)):
                if fields[place] is not None:
                    self._find_pointers(fields, place)
            if len(self.pointers) > known:
                self.tuples.append((holder, at, fields))
                holder[at] = None

    def start(self, tensors: list[Any], addresses: list[int], stream: Any) -> None:
        for holder, at, slot, offset in self.pointers:
            holder[at] = addresses[slot] + offset
        for holder, at, fields in self.tuples:
            holder[at] = tuple(fields)
        for holder, at, slot, offset, encode, given in self.descriptors:
            holder[at] = encode(addresses[slot] + offset, *given)
        self.call[3] = stream
        self.function(*self.call)


class Direct:
    """A kernel that takes tensors and then numbers, launched without a plan: its lengths are new in most calls.

    `dtypes` are what it reads each tensor as, or None where it is given none.
    """

    def __init__(self, kernel: Any, device: torch.device, dtypes: Sequence[Any], **constants: Any) -> None:
        self.kernel, self.device, self.dtypes, self.constants = kernel, device, dtypes, constants
        self.gpu, self.aligned = gpu_index(device), self._variant([0] * len(dtypes))
        self.stream: Any = self.gpu is not None and not self.aligned.interpreted and stream_getter()

    def __call__(self, programs: int, tensors: Sequence[Any], *numbers: int) -> None:
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        one = self.aligned if math.gcd(16, *addresses) == 16 else self._variant(addresses)
        if not one.is_loaded:
            one.load()
        if (launcher := one.launcher) is not None:
            if self.gpu != current_gpu():
                with torch.cuda.device(self.gpu):
                    return self(programs, tensors, *numbers)
            arguments, stream = (*addresses, *numbers, *one.rest), self.stream(self.gpu)
            launcher.start(programs, 1, 1, stream, *launcher.fixed, *((arguments,) if launcher.nested else arguments))
        elif one.interpreted:
            typed = [None if x is None else x.view(dtype) for x, dtype in zip(tensors, self.dtypes)]
            interpret(self.kernel, (programs,), [*typed, *numbers], self.constants)

    def _variant(self, addresses: list[int]) -> Variant:
        names = _runtime_parameters(self.kernel)
        pointers = [dtype and Address(address % 16, dtype) for address, dtype in zip(addresses, self.dtypes)]
        return variant(self.kernel, self.device, dict.fromkeys(names, 0) | dict(zip(names, pointers)) | self.constants)[
            0
        ]


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`empty(shape, strides, dtype)`, for the results of a `Direct` kernel."""
    index = device.index if device.type == "cuda" else None

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if index is not None and index == current_gpu():
            return empty_on_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty


def interpret(kernel: Any, grid: Grid, values: list[Any], constants: dict[str, Any]) -> None:
    kernel[grid](*map(_interpretable, values), **{name: _interpretable(x) for name, x in constants.items()})


def _filled(x: Any, tensors: list[Any]) -> Any:
    """An argument with tensors in place of its buffers."""
    if type(x) is Buffer:
        return x.plan.getter(x)(tensors)
    if isinstance(x, tuple):
        return x._make([_filled(field, tensors) for field in x])  # type: ignore[attr-defined]
    return with_base(x, _filled(x.base, tensors)) if hasattr(x, "block_shape") else x


def _interpretable(value: Any) -> Any:
    """The interpreter makes tensors of a tuple's ints, so its constants move to a class that overrides the fields."""
    if not hasattr(value, "_fields"):
        return value
    constants = {name: x for name, x in value._asdict().items() if name.isupper()}
    fields = (None if name in constants else _interpretable(x) for name, x in value._asdict().items())
    return type(type(value).__name__, (type(value),), constants)(*fields)


def _runtime_parameters(kernel: Any) -> list[str]:
    names = _parameters[id(kernel)] = [*itertools.takewhile(lambda name: not name.isupper(), kernel.arg_names)]
    return names


def _example(value: Any, integer: Any) -> Any:
    """The value with its constants marked, and its ints and buffers replaced by ones with nothing special in them."""
    if type(value) is Buffer:  # given a tensor under 2 GiB, AMD's compiler would address every later one in 32 bits
        return Address(value.data_ptr() % 16, value.dtype)
    if hasattr(value, "_fields"):
        fields = value._asdict().items()
        return value._make(tl.constexpr(x) if name.isupper() else _example(x, 2**40 + 3) for name, x in fields)
    if hasattr(value, "block_shape"):
        return with_base(value, _example(value.base, integer))
    return integer if type(value) is int else value


def _sign_pointer(x: Any) -> Any:
    return x.dtype if x.data_ptr() % 16 == 0 else (x.dtype,)


def _sign_descriptor(x: Any) -> Any:
    return x.base.dtype, tuple(x.block_shape), getattr(x, "layout", None)


@functools.cache
def _open_fields(kind: Any) -> list[int]:
    """The fields of a named tuple that are neither constants nor sure to be numbers."""
    types = getattr(kind, "__annotations__", {})
    return [at for at, name in enumerate(kind._fields) if not name.isupper() and types.get(name) not in (int, float)]


def _tuple_signer(kind: Any) -> Callable[[Any], Any]:
    constant = [name.isupper() for name in kind._fields]
    if constant != sorted(constant):
        raise TypeError(f"{kind.__name__} must list its UPPER_CASE fields last")
    count, open_fields = constant.count(False), _open_fields(kind)
    return lambda value: (*[x if (x := value[i]) is None else _SIGNERS[type(x)](x) for i in open_fields], value[count:])


class _Signers(dict[type, Callable[[Any], Any]]):
    """For each type of argument, what gives all that the compiled code depends on."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, Tensor):
            raise TypeError("a plan holds no tensor: declare it with `new_empty`, or with `Plan.shared`")
        self[kind] = _tuple_signer(kind) if issubclass(kind, tuple) else _sign_descriptor
        return self[kind]


_SIGNERS = _Signers(
    {Buffer: _sign_pointer, Address: _sign_pointer, **dict.fromkeys((int, float, bool, type(None)), type)}
)


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` costs microseconds on the host."""
    return -(-a // b)
