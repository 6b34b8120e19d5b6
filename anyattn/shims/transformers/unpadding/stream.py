"""Carries one batch through a stack of layers, each of which gets its tokens unpadded.

The model's own loop gets padded states back, whatever it does with them. The next layer skips them if they are
untouched, so a run of layers is unpadded once, and its gradient never passes through the padded copies.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from anyattn.compat.modules import mark_dynamic
from anyattn.compat.tensors import version
from anyattn.core.packing import Packing
from anyattn.shims.transformers.calls import Call
from anyattn.shims.transformers.compact import Layout, encode
from anyattn.shims.transformers.layer import SHARED, UNPADDED
from anyattn.shims.transformers.mask import Mask
from anyattn.shims.transformers.unpadding.batch import Batch, SharedBatch
from anyattn.shims.transformers.unpadding.evidence import LayerPlan, Path

_Known = dict[int, tuple[Tensor, int | None, Tensor]]  # a padded tensor, its count of edits, and its unpadded form


class _Unsuited(Exception):
    """This call of a layer is not one that its plan covers."""


class Stream:
    """masks: each `Mask` by the id of its tensor. keeps_states: the caller wants every layer's states."""

    def __init__(self, batch: Batch, masks: dict[int, Mask], keeps_states: bool) -> None:
        self.batch, self._masks, self._keeps_states = batch, masks, keeps_states
        self._shared: _Known = {}  # such as the rotary tables
        self._latest: _Known = {}  # what the last layer returned
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}  # each state that the caller wants, by its unpadded form
        self._flat_masks: dict[int, Tensor | None] = {}
        self._documents: dict[int, Packing] = {}

    def run(
        self,
        layer: nn.Module,
        plan: LayerPlan,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keeps: Callable[[], bool] = lambda: True,
    ) -> Any:
        """The layer's result, padded. Its keys and values go to the cache only if it then `keeps()` them."""
        untouched: set[int] = set()
        try:
            flat_args, flat_kwargs = self._arguments(plan, call, args, kwargs, untouched)
        except _Unsuited:
            return layer(*args, **kwargs)
        result = layer(*flat_args, **flat_kwargs)
        for cache in (*flat_args, *flat_kwargs.values()):
            if type(cache) is PaddingCache and keeps():
                cache.store(self.batch)
        self._latest = {}
        return map_results(result, lambda x: x if id(x) in untouched else self._restore(x))

    def _arguments(
        self, plan: LayerPlan, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], untouched: set[int]
    ) -> tuple[list[Any], dict[str, Any]]:
        batch, (rows, length) = self.batch, self.batch.shape
        masks = {path: self._flat_mask(_argument(path, args, kwargs), call) for path in plan.masks if plan.packs}
        packs = plan.packs and all([mask is not None for mask in masks.values()])
        if not packs and (not plan.repads or rows == 1 or batch.is_whole):
            raise _Unsuited
        is_first = True

        def change(path: Path, x: Any) -> Any:
            nonlocal is_first
            if not isinstance(x, Tensor):
                if not plan.caches or type(x) is not DynamicCache:
                    raise _Unsuited
                return PaddingCache(x)
            if packs and path in masks:
                return masks[path]
            if path in plan.axes:
                axis = plan.axes[path]
            elif path == ("position_ids",):
                axis = x.dim() - 2
            elif x.dim() == 0 or (isinstance(path[0], str) and path[0] not in plan.names):
                axis = None  # one of the model's keywords, on its way through
            else:
                raise _Unsuited
            if axis is None:
                untouched.add(id(x))
                return x
            if x.dim() < axis + 2 or x.shape[axis + 1] != length or (axis >= 0 and x.shape[axis] not in (1, rows)):
                raise _Unsuited
            flat, is_first = self._flatten(x, axis, is_state=is_first), False
            return flat

        flat_args, flat_kwargs = map_arguments(args, kwargs, change)
        if not packs or (masks and isinstance(batch, SharedBatch)):
            flat_kwargs[SHARED if packs else UNPADDED] = batch.rows
        return flat_args, flat_kwargs

    def _flatten(self, x: Tensor, axis: int, is_state: bool) -> Tensor:
        edits = version(x)
        known = self._shared.get(id(x)) or (self._latest.get(id(x)) if edits is not None else None)
        if known is not None and known[1] == edits:
            return known[2]
        flat = self.batch.flatten(x, axis)
        if not is_state:
            self._shared[id(x)] = x, edits, flat
        elif self._keeps_states:
            self._padded[id(flat)] = flat, x
        return flat

    def _restore(self, flat: Tensor) -> Tensor:
        if (axis := self.batch.flat_axis(flat)) is None:
            return flat
        padded = self.batch.restore(flat, axis)
        if self._keeps_states:  # they must lie on the path of the gradient
            self._padded[id(flat)] = flat, padded
        elif axis >= 0:
            self._latest[id(padded)] = padded, version(padded), mark_dynamic(flat, axis + 1)
        return padded

    def restore_recorded(self, x: Tensor) -> Tensor:
        """transformers records hidden states and router logits by hooks, which see them unpadded."""
        if id(x) in self._padded:
            return self._padded[id(x)][1]
        axis = None if tuple(x.shape[:2]) == self.batch.shape else self.batch.flat_axis(x)
        return x if axis is None else self.batch.restore(x, axis)

    def _flat_mask(self, made: Any, call: Call) -> Tensor | None:
        """The compact mask for the unpadded tokens, or None if there is none."""
        if id(made) not in self._masks or made.is_floating_point():  # a mask that has been read is eager's
            return None
        if id(made) not in self._flat_masks:
            mask = self._masks[id(made)]
            layout = self._layout(mask, call) if self.batch.describes(mask) else None
            flat = self._flat_masks[id(made)] = layout and mark_dynamic(encode(layout, made.device), 2)
            if flat is not None and call.step.watch is not None:
                call.step.watch.follow(flat, call.model, functools.partial(self._as_eager, mask))
        return self._flat_masks[id(made)]

    def _layout(self, mask: Mask, call: Call) -> Layout | None:
        batch, pattern = self.batch, mask.pattern
        is_band = pattern is not None and not (batch.has_gaps and pattern.reach is not None)  # a gap is in the window
        if isinstance(batch, SharedBatch):
            return Layout(True, mask.reach) if is_band else None
        if id(mask.starts) not in self._documents:
            self._documents[id(mask.starts)] = batch.documents(mask.starts)
        documents = self._documents[id(mask.starts)]
        if pattern is not None and is_band:
            return Layout(pattern.causal, mask.reach, packing=documents)
        ranges = mask.ranges(call.step.host)
        return ranges and Layout(packing=documents, ranges=batch.flat_ranges(*ranges))

    def _as_eager(self, mask: Mask) -> Tensor:
        """Eager's mask for the unpadded tokens."""
        padded, places = mask.additive(), self.batch.rows.indices
        row, column = places // self.batch.shape[1], places % self.batch.shape[1]
        within = padded[row[:, None], 0, column[:, None], column]
        return torch.where(row[:, None] == row, within, torch.finfo(padded.dtype).min)[None, None]


class PaddingCache:
    """Stands in for an empty cache, and notes the keys and values that it is to get."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.updates: list[Any] = []

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.updates.append((keys, values, args, kwargs))
        return keys, values

    def store(self, batch: Batch) -> None:
        for keys, values, args, kwargs in self.updates:
            padded = [batch.restore(x.transpose(1, 2), 0).transpose(1, 2) for x in (keys, values)]
            self._cache.update(*padded, *args, **kwargs)
        self.updates = []


def is_cache(value: Any) -> bool:
    """Not every model's cache is a `Cache`."""
    return hasattr(type(value), "get_seq_length")


def map_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Path, Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Applies `change` to each tensor and cache."""
    positional = [x if x is None else _map_argument((place,), x, change) for place, x in enumerate(args)]
    return positional, {name: x if x is None else _map_argument((name,), x, change) for name, x in kwargs.items()}


def _map_argument(path: Path, value: Any, change: Callable[[Path, Any], Any]) -> Any:
    if isinstance(value, Tensor) or is_cache(value):
        return change(path, value)
    if type(value) in (tuple, list) and value and isinstance(value[0], Tensor):
        return type(value)([_map_argument((*path, place), item, change) for place, item in enumerate(value)])
    return value


def map_results(result: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(result, Tensor):
        return change(result)
    return type(result)([map_results(item, change) for item in result]) if type(result) in (tuple, list) else result


def _argument(path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    place = path[0]
    return kwargs.get(place) if isinstance(place, str) else args[place] if place < len(args) else None
