"""Runs a layer on its real tokens, from outside whatever wraps it.

Checkpointing, sharding, compilation and hooks all see an ordinary call on one row, so a recomputation needs nothing
from here. The model's own loop gets padded states back, and the next layer skips them if they are untouched.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from anyattn.compat.modules import edit_count, mark_dynamic
from anyattn.shims.transformers.calls import running
from anyattn.shims.transformers.unpadding.batch import Batch

Path = tuple[Any, ...]  # an argument's position or name, then its places within tuples


@dataclass
class LayerPlan:
    """How a layer that was found safe is unpadded.

    Attributes:
        axes: for each tensor that it was seen with, the axis for `Batch.flatten`, or None to pass it on as it is.
        names: its named parameters. A tensor for one of them that was not seen rules the plan out.
        masks: the arguments that reach its attention as the mask.
        packs: those masks say everything, so attention can run on the unpadded tokens too.
        repads: it hands keywords on, so attention can be told to pad its inputs again.
        caches: it does nothing to a cache but add its keys and values.
    """

    axes: dict[Path, int | None]
    names: frozenset[str]
    masks: set[Path] = field(default_factory=set)
    packs: bool = True
    repads: bool = True
    caches: bool = True


class Layers(nn.ModuleList):
    """A `ModuleList` that gives out stand-ins while its model runs under `unpad_model`, and its layers otherwise."""

    def __iter__(self) -> Iterator[Any]:
        return map(_stand_in, super().__iter__()) if _is_unpadding() else super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _stand_in(found) if _is_unpadding() and not isinstance(index, slice) else found

    def _get_name(self) -> str:
        return "ModuleList"


def _is_unpadding() -> bool:
    return not torch.compiler.is_compiling() and running.call is not None and running.call.batch is not None


def _stand_in(layer: nn.Module) -> Any:
    call: Any = running.call
    run = call.step.unpadding.runner(layer, call)
    return layer if run is None else _StandIn(layer, run)


class _StandIn:
    __slots__ = "_layer", "_run"

    def __init__(self, layer: nn.Module, run: Callable[..., Any]) -> None:
        object.__setattr__(self, "_layer", layer)
        object.__setattr__(self, "_run", run)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._layer, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._layer)


class PaddingCache:
    """Stands in for an empty cache, which gets the keys and values padded. With `stores=False` it gets nothing."""

    def __init__(self, cache: Cache, batch: Batch, stores: bool = True) -> None:
        self._cache, self._batch, self._stores = cache, batch, stores

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        padded = [self._batch.restore(x.transpose(1, 2), 0).transpose(1, 2) for x in (keys, values)]
        if self._stores:
            self._cache.update(*padded, *args, **kwargs)
        return keys, values


def is_cache(value: Any) -> bool:
    """Not every model's cache is a `Cache`."""
    return hasattr(type(value), "get_seq_length")


def map_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Path, Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Applies `change` to each tensor and cache."""

    def visit(path: Path, value: Any) -> Any:
        if isinstance(value, Tensor) or is_cache(value):
            return change(path, value)
        if type(value) in (tuple, list) and value and isinstance(value[0], Tensor):
            return type(value)([visit((*path, place), item) for place, item in enumerate(value)])
        return value

    return [visit((place,), x) for place, x in enumerate(args)], {name: visit((name,), x) for name, x in kwargs.items()}


def map_results(result: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    return type(result)([map_results(item, change) for item in result]) if type(result) in (tuple, list) else result


class Stream:
    """The unpadded forms of one batch's tensors, so that each is moved once."""

    def __init__(self, batch: Batch, keeps_states: bool) -> None:
        self.batch, self._keeps_states = batch, keeps_states
        self._shared: dict[int, tuple[Tensor, int | None, Tensor]] = {}  # such as the rotary tables
        self._latest: dict[int, tuple[Tensor, int | None, Tensor]] = {}  # what the last layer returned
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}  # each state that the caller wants, by its unpadded form

    def flatten(self, x: Tensor, axis: int, is_state: bool) -> Tensor:
        edits = edit_count(x)
        known = self._shared.get(id(x)) or (self._latest.get(id(x)) if edits is not None else None)
        if known is not None and known[1] == edits:
            return known[2]
        flat = self.batch.flatten(x, axis)
        if not is_state:
            self._shared[id(x)] = x, edits, flat
        elif self._keeps_states:
            self._padded[id(flat)] = flat, x
        return flat

    def restore(self, result: Any, given: dict[int, Tensor]) -> Any:
        """A layer's result, padded. `given` maps what the layer got to what the model passed."""
        self._latest = {}

        def restore(flat: Tensor) -> Tensor:
            if (id(flat) in given and flat is given[id(flat)]) or (axis := self.batch.flat_axis(flat)) is None:
                return flat
            padded = self.batch.restore(flat, axis)
            if self._keeps_states:  # they must lie on the path of the gradient
                self._padded[id(flat)] = flat, padded
            elif axis >= 0:
                self._latest[id(padded)] = padded, edit_count(padded), mark_dynamic(flat, axis + 1)
            return padded

        return map_results(result, restore)

    def restore_recorded(self, x: Tensor) -> Tensor:
        """transformers records hidden states and router logits by hooks, which see them unpadded."""
        if id(x) in self._padded:
            return self._padded[id(x)][1]
        axis = None if tuple(x.shape[:2]) == self.batch.shape else self.batch.flat_axis(x)
        return x if axis is None else self.batch.restore(x, axis)
