"""Neighbourhood patterns."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyattn.core.integers import MAX_TOKENS, as_int
from anyattn.core.neighborhood_layout import Axis, Grid, Layout, cached_layout

PerAxis = int | Sequence[int | None] | None

WHOLE_AXIS = MAX_TOKENS
_PLAIN = frozenset((int, bool, type(None)))


class Neighborhood(NamedTuple):
    """Samples laid end to end on one token axis, each flattened row-major. Every tuple has one item per axis.

    A window longer than a sample's dilation group covers that group.
    """

    grids: tuple[Grid, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    causal: tuple[bool, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(map(Axis, self.window, self.stride, self.dilation, self.causal))

    def flatten(self) -> list[int]:
        """As integers, for an operator's schema."""
        rows = [self.window, self.stride, self.dilation, tuple(int(flag) for flag in self.causal), *self.grids]
        return [len(self.window)] + [number for row in rows for number in row]

    @classmethod
    def unflatten(cls, numbers: list[int]) -> "Neighborhood":
        axes = numbers[0]
        window, stride, dilation, causal, *grids = (tuple(numbers[i : i + axes]) for i in range(1, len(numbers), axes))
        return cls(tuple(grids), window, stride, dilation, tuple(map(bool, causal)))

    def layout(self, size: int, device: torch.device) -> Layout:
        """The layout in blocks of `size` slots, a power of two. It is cached."""
        return cached_layout(self.grids, self.axes, size, device)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def as_grids(grids: Any) -> tuple[Grid, ...]:
    """The `grids` argument. A bare length stands for a sample with one axis."""
    grids = _listed(grids)
    if not isinstance(grids, Sequence) or isinstance(grids, str):
        raise TypeError(f"grids must list each sample's shape, such as [(32, 32), (24, 40)], got {grids!r}")
    rows = [row if isinstance(row, Sequence) else [row] for row in map(_listed, grids)]
    shapes = tuple([tuple([as_int("each length in grids", length) for length in row]) for row in rows])
    if not shapes or not 1 <= len(shapes[0]) <= 3 or any(len(shape) != len(shapes[0]) for shape in shapes):
        raise ValueError(f"grids must hold one or more shapes that all have 1, all 2 or all 3 axes, got {grids}")
    return shapes


def _per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    value = _listed(value)
    if not isinstance(value, Sequence) or isinstance(value, str):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(f"{name} must be one value, or one for each of the {axes} token axes, got {value!r}")
    return tuple(value)


def _counts(name: str, values: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple([min(as_int(name, value, 1), MAX_TOKENS) for value in values])


def describe_neighborhood(
    grids: tuple[Grid, ...], window: PerAxis, stride: PerAxis, dilation: PerAxis, causal: Any
) -> Neighborhood:
    """Raises ValueError or TypeError for a bad argument."""
    if not torch.compiler.is_compiling() and _are_plain((grids, window, stride, dilation, causal)):
        return _remembered(grids, window, stride, dilation, causal)
    return _described(grids, window, stride, dilation, causal)


def _are_plain(values: tuple[Any, ...]) -> bool:
    """Whether they cannot change, and any equal values mean the same: a float would equal an int, but is refused."""
    return all([type(x) in _PLAIN or (type(x) is tuple and _are_plain(x)) for x in values])


def _described(
    grids: tuple[Grid, ...], window: PerAxis, stride: PerAxis, dilation: PerAxis, causal: Any
) -> Neighborhood:
    axes = len(grids[0])
    given = tuple([WHOLE_AXIS if one is None or one == -1 else one for one in _per_axis("window", window, axes)])
    windows = _counts("window (None or -1 is the whole axis)", given)
    strides = _counts("stride", _per_axis("stride", stride, axes))
    dilations = _counts("dilation", _per_axis("dilation", dilation, axes))
    flags = _per_axis("causal", causal, axes)
    if any(flag not in (True, False) for flag in flags):
        raise TypeError(f"causal must be a bool, or one for each token axis, got {causal!r}")
    for axis, (keys, step) in enumerate(zip(windows, dilations)):
        if strides[axis] > keys:
            raise ValueError(f"stride must not exceed window, got {strides[axis]} and {keys} on token axis {axis}")
        if keys == WHOLE_AXIS and step > 1:
            raise ValueError(f"a window over the whole axis needs dilation 1, got {step} on token axis {axis}")
        for grid in grids:
            if keys != WHOLE_AXIS and 1 < grid[axis] < keys * step:
                raise ValueError(
                    f"window * dilation must fit the axis (a window of None is all of it), "
                    f"got {keys} * {step} on token axis {axis} of {grid}"
                )
    return Neighborhood(grids, windows, strides, dilations, tuple([bool(flag) for flag in flags]))


_remembered = functools.lru_cache(64)(_described)
