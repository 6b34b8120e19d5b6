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
from anyattn.compat.triton_launcher import Address, Launcher, with_fields
from anyattn.core import settings
from anyattn.core.errors import KernelError
from anyattn.kernels.buffer import Buffer
from anyattn.kernels.formulas import Length, formula, settled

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
        found = _variants[key] = Variant(kernel, device, [_example(x, 3) for x in values], _constant(arguments))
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

    def bind(self, plan: Any, grid: Grid, values: list[Any]) -> None:
        """Adds the steps of one launch to a plan."""
        formulas, launcher = plan.formulas, self.launcher
        if launcher is None:
            formulas.defer(self._interpret, formulas.pack(grid), *[_filled(plan, x) for x in values])
            return
        arguments: list[Any] = []
        encoders = iter(launcher.encoders or ())
        for x in values:
            if _SIGNERS[type(x)] is _sign_descriptor:
                encode, given, following = next(encoders, triton_launcher.whole_descriptor)(x)
                arguments += formulas.defer(encode, *map(plan.operand, (x.base, *given))), *following
            else:
                arguments.append(plan.operand(x))
        arguments = [formulas.pack(arguments + self.rest)] if launcher.nested else arguments + self.rest
        formulas.defer(launcher.start, *(*grid, 1, 1)[:3], plan.stream, *launcher.fixed, *arguments)

    def _interpret(self, grid: Grid, *values: Any) -> None:
        interpret(self.kernel, grid, [*values], self.constants)


def compile_side_by_side(variants: Iterable[Variant]) -> None:
    """Loads one device's variants. What fails here, `load` reports when a call needs it."""
    lacking = [one for one in dict.fromkeys(variants) if not (one.is_loaded or one.failure)]
    if len(lacking) > 1 and TRITON_VERSION >= (3, 6) and (index := gpu_index(lacking[0].device)) is not None:
        with contextlib.suppress(Exception), torch.cuda.device(index), triton_launcher.compiling_side_by_side():
            for one in lacking:
                one.compile()
    for one in lacking:
        with contextlib.suppress(KernelError):
            one.load()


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


def _filled(plan: Any, x: Any) -> Any:
    """An argument with each run's tensors in place of its buffers."""
    if isinstance(x, tuple):
        return plan.formulas.defer(type(x), *[_filled(plan, field) for field in x])
    if not hasattr(x, "block_shape"):
        return plan.tensor(x)
    layout = map(plan.formulas.pack, (x.shape, x.strides))
    return plan.formulas.defer(functools.partial(with_fields, x), plan.tensor(x.base), *layout)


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


def _constant(x: Any) -> Any:
    """Without any `Length`."""
    if isinstance(x, dict):
        return {name: _constant(value) for name, value in x.items()}
    return x._make(map(_constant, x)) if hasattr(x, "_fields") else settled(x)


def _example(value: Any, integer: Any) -> Any:
    """The value with its constants marked, and its ints and buffers replaced by ones with nothing special in them."""
    if type(value) is Buffer:  # given a tensor under 2 GiB, AMD's compiler would address every later one in 32 bits
        return Address(value.data_ptr() % 16, value.dtype)
    if hasattr(value, "_fields"):
        fields = value._asdict().items()
        return value._make(
            tl.constexpr(_constant(x)) if name.isupper() else _example(x, 2**40 + 3) for name, x in fields
        )
    if hasattr(value, "block_shape"):
        layout = [[_example(x, integer) for x in listed] for listed in (value.shape, value.strides)]
        return with_fields(value, _example(value.base, integer), *layout)
    value = value.example if type(value) is Length else value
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
    {Buffer: _sign_pointer, Address: _sign_pointer, Length: lambda x: type(x.example)}
    | dict.fromkeys((int, float, bool, type(None)), type)
)


@formula
def cdiv(a: int, b: int) -> int:
    return -(-a // b)
