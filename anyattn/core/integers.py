"""Integers as people pass them: Python's, NumPy's, or tensors of any width."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.tensors import assert_on_device, unbatched
from anyattn.core.memory import with_memory

Integers = Tensor | Iterable[int]

MAX_TOKENS = 2**30  # offsets are int32, and kernels add a window or a tile to them


def as_int(name: str, value: Any, minimum: int = 0) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value


def as_tensor(name: str, values: Any) -> Tensor:
    """A tensor as it is. Arrays, and lists of numbers, arrays or tensors, are copied to the host."""
    if isinstance(values, Tensor):
        return values
    try:
        is_array = not torch.compiler.is_compiling() and type(values).__name__ == "ndarray"
        if is_array and values.dtype.isnative and values.dtype.char in "?bBhHiIlLefd":
            return torch.from_numpy(values.copy())  # torch takes no reversed or read-only array
        return torch.tensor(_listed(values), device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a list or a tensor of integers: {error}") from None


def _listed(values: Any) -> Any:
    """torch reads neither NumPy's unsigned integers nor rows that are tensors."""
    if hasattr(values, "tolist"):
        return values.tolist()
    return [_listed(x) if type(x) is not int and _needs_listing(x) else x for x in values]


def _needs_listing(x: Any) -> bool:
    return x.numel() != 1 if isinstance(x, Tensor) else isinstance(x, (list, tuple)) or hasattr(x, "tolist")


def as_integers(name: str, values: Integers, ranks: tuple[int, ...] = (1,)) -> Tensor:
    """An int32 tensor as it is, and any other integers as int64."""
    values = with_memory(name, as_tensor(name, values))
    if (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool) and values.numel():
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if values.dim() not in ranks:
        raise ValueError(f"{name} must have rank {' or '.join(map(str, ranks))}, got shape {tuple(values.shape)}")
    return values if values.dtype == torch.int32 else values.long()


def on_host(values: Tensor) -> bool:
    """Whether reading the values costs no sync and breaks no trace."""
    return not torch.compiler.is_compiling() and values.is_cpu and type(values) is Tensor


def require(condition: Tensor, message: str, values: Tensor | None = None) -> None:
    """Raises ValueError at once for host values; for others, the device asserts when it gets there."""
    if not on_host(condition := unbatched(condition)):
        assert_on_device(condition.all() if condition.dim() else condition, message)
    elif not condition.all():
        raise ValueError(message if values is None else f"{message}, got {_abridged(unbatched(values))}")


def _abridged(values: Tensor) -> str:
    flat = values.flatten()
    return str(flat.tolist()) if len(flat) <= 16 else f"{flat[:8].tolist()} ... {flat[-8:].tolist()}"
