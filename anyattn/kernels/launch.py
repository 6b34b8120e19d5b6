"""Launches Triton and Gluon kernels at little host cost, and never compiles again for a new number."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.runtime.jit import JITFunction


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


_compiled: dict[tuple[Any, ...], tuple[Any, tuple[Any, ...]]] = {}


def launch(kernel: Any, device: torch.device, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs `kernel` on the device's current stream. On the meta device it only compiles, for the active driver.

    `arguments` are its first parameters: tensors, descriptors, numbers, None, and named tuples of these (but not of
    descriptors). No number is specialised on. An int is int32, or int64 inside a tuple or where the parameter is
    annotated `tl.int64`; state alignment with `tl.multiple_of`. A tuple's UPPER_CASE fields are compile-time constants.

    `constants` are the remaining parameters, all compile-time (a named tuple as a whole), and Triton's options.
    """
    if 0 in grid:
        return
    if is_interpreted(kernel):
        kernel[grid](*map(_interpretable, arguments), **{name: _interpretable(x) for name, x in constants.items()})
        return
    index = device.index
    if index is None:
        _compile(kernel, arguments, constants)
    elif index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            launch(kernel, device, grid, *arguments, **constants)
    else:
        key = id(kernel), index, _signature(arguments), tuple(constants.items())
        entry = _compiled.get(key)
        if entry is None:
            entry = _compiled[key] = _compile(kernel, arguments, constants)
        compiled, rest = entry
        compiled[(*grid, 1, 1)](*arguments, *rest, stream=driver.active.get_current_stream(index))


def _compile(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The compiled kernel, and what stands for its constants in a launch."""
    constants = {name: _constant(value) for name, value in constants.items()}
    compiled = kernel.warmup(*(_example(x, 3) for x in arguments), grid=(1,), **constants)
    return compiled, tuple(constants.get(name) for name in kernel.arg_names[len(arguments) :])


def _constant(value: Any) -> Any:
    return value._make(map(tl.constexpr, value)) if hasattr(value, "_fields") else value


def _example(value: Any, integer: int) -> Any:
    """The value with its constants marked, and its ints replaced by ones that Triton finds nothing special in."""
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


def _signature(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that the compiled code depends on."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if value is None or kind is int or kind is float or kind is bool:
            parts.append(kind)
        elif isinstance(value, Tensor):
            parts += value.dtype, value.data_ptr() % 16 == 0
        elif isinstance(value, tuple):
            count = _runtime_fields(kind)
            parts += _signature(value[:count]), value[count:]
        else:
            parts += value.base.dtype, tuple(value.block_shape), getattr(value, "layout", None)
    return tuple(parts)


@functools.cache
def _runtime_fields(kind: Any) -> int:
    constant = [name.isupper() for name in kind._fields]
    if constant != sorted(constant):
        raise TypeError(f"{kind.__name__} must list its UPPER_CASE fields last")
    return constant.count(False)


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` costs microseconds on the host."""
    return -(-a // b)


TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
