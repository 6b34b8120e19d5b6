"""Integers as people pass them: Python's, NumPy's, or tensors of any width."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.tensors import assert_on_device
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


def as_integers(name: str, values: Integers, ranks: tuple[int, ...] = (1,)) -> Tensor:
    """An int32 tensor as it is, and any other integers as int64."""
    if not isinstance(values, Tensor):
        try:
            listed = values.tolist() if hasattr(values, "tolist") else list(values)
            values = torch.tensor(listed, device="cpu", dtype=torch.int64 if listed == [] else None)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a list or a tensor of integers: {error}") from None
    values = with_memory(name, values)
    if values.is_floating_point() or values.is_complex() or values.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if values.dim() not in ranks:
        raise ValueError(f"{name} must have rank {' or '.join(map(str, ranks))}, got shape {tuple(values.shape)}")
    return values if values.dtype == torch.int32 else values.long()


def on_host(values: Tensor) -> bool:
    """Whether reading the values costs no sync and breaks no trace."""
    return not torch.compiler.is_compiling() and values.is_cpu and type(values) is Tensor


def require(condition: Tensor, message: str, values: Tensor | None = None) -> None:
    """Raises ValueError at once for host values; for others, the device asserts when it gets there."""
    if not on_host(condition):
        assert_on_device(condition.all() if condition.dim() else condition, message)
    elif not condition.all():
        raise ValueError(message if values is None else f"{message}, got {_abridged(values)}")


def _abridged(values: Tensor) -> str:
    flat = values.flatten()
    return str(flat.tolist()) if len(flat) <= 16 else f"{flat[:8].tolist()} ... {flat[-8:].tolist()}"
