"""Tries one layer on unpadded tokens, to find out whether all that it does outside attention is done to each alone."""

import inspect
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from anyattn.compat.modules import walk
from anyattn.shims.transformers.layer import UNPADDED
from anyattn.shims.transformers.unpadding.batch import Batch, token_axis
from anyattn.shims.transformers.unpadding.evidence import LayerPlan, Path
from anyattn.shims.transformers.unpadding.mixing import Mixing
from anyattn.shims.transformers.unpadding.stream import PaddingCache, is_cache, map_arguments
from anyattn.shims.transformers.watch import leaves

_LARGE = 2**20  # a larger buffer is a table or a quantized weight, not a statistic


class Unsafe(Exception):
    """Why a layer must keep its padding."""


class Attended(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    keywords: dict[str, Any]


class Trial:
    """Attention is replaced by a function of each token alone, so whatever still mixes tokens is the layer's doing."""

    def __init__(self, layer: nn.Module, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer, self.batch, self.args, self.kwargs = layer, batch, args, kwargs
        self._calls: list[Attended] = []
        self._tensors: dict[Path, Tensor] = {}
        self._caches: list[Cache] = []
        self._mixing: str | None = None
        map_arguments(args, kwargs, self._collect)
        self._parameters = _parameters(layer)

    def _collect(self, path: Path, x: Any) -> None:
        if is_cache(x):
            self._caches.append(x)
        else:
            self._tensors[path] = x

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, keywords: dict[str, Any]) -> Tensor:
        self._calls.append(Attended(q, k, v, mask, keywords))
        k, v = [x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)]
        if k.shape[:2] != q.shape[:2]:  # cross attention
            return q[..., :1].expand(*q.shape[:3], v.shape[-1]).contiguous()
        return v + q[..., :1] + k[..., :1]

    def run(self, masks: dict[int, Any]) -> tuple[Any, LayerPlan | str]:
        """The layer's padded result, and its plan or why it has none. `masks` has the `Mask` of each that was made."""
        shared = [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Sized) and not _is_value(x)]
        sizes = [*map(len, shared)]
        args, kwargs = map_arguments(self.args, self.kwargs, lambda path, x: _copy_state(path, x, self._tensors))
        result = self.layer(*args, **kwargs)
        expected, self._calls = self._calls, []
        try:
            if sizes != [*map(len, shared)]:
                raise Unsafe("it leaves its states for other layers")
            return result, self._plan(result, expected, masks)
        except Unsafe as reason:
            return result, str(reason)
        except Exception as error:  # whatever it is, the layer works only on padded tokens
            if any(x.is_floating_point() and x.dim() == 4 for x in self._tensors.values()):
                return result, "it reads its mask or its bias, or has attention code of its own"
            return result, f"it fails on unpadded tokens ({summary(error)})"

    def _plan(self, result: Any, expected: list[Attended], masks: dict[int, Any]) -> LayerPlan:
        axes = {path: None if id(x) in masks else token_axis(x, *self.batch.shape) for path, x in self._tensors.items()}
        state = next((path for path, axis in axes.items() if axis is not None), None)
        if state is None or not self._tensors[state].is_floating_point():
            raise Unsafe("it does not take a state for each token")
        plan = LayerPlan(axes, frozenset(self._parameters))
        plan.caches = bool(self._caches) and all(type(cache) is DynamicCache for cache in self._caches)
        try:
            flat, calls = self._run_flat(plan)
        except AttributeError:  # it asks more of the cache than the stand-in has
            plan.caches = False
            flat, calls = self._run_flat(plan)

        if len(calls) != len(expected):
            raise Unsafe("its number of attention calls depends on the batch's shape")
        for got, padded in zip(calls, expected):
            self._check_attention(plan, got, padded, masks)
        for ours, theirs in zip(leaves([flat]), leaves([result]), strict=True):
            self._check_equal(ours, theirs)
        if not (plan.packs or plan.repads):
            raise Unsafe("its attention needs the padded batch, and it does not hand keywords on")
        self._check_isolation(plan, state)
        if self._mixing is not None:
            raise Unsafe(self._mixing)
        return plan

    def _run_flat(self, plan: LayerPlan, poisoned: Path | None = None) -> tuple[Any, list[Attended]]:
        def change(path: Path, x: Any) -> Any:
            if is_cache(x):
                return PaddingCache(x) if plan.caches and poisoned is None else None
            if (axis := plan.axes[path]) is None:
                return x
            flat = self.batch.flatten(x, axis)
            return flat.index_fill(axis + 1, self._poisoned().to(x.device), torch.nan) if path == poisoned else flat

        args, kwargs = map_arguments(self.args, self.kwargs, change)
        if "**" in self._parameters:
            kwargs[UNPADDED] = self.batch.rows
        self._calls, mixing = [], Mixing(self.batch.total)
        with mixing:
            result = self.layer(*args, **kwargs)
        self._mixing = self._mixing or mixing.found
        stored = [x for cache in (*args, *kwargs.values()) if type(cache) is PaddingCache for x in cache.updates]
        plan.caches &= all(x.shape[:3:2] == (1, self.batch.total) for update in stored for x in update[:2])
        return result, self._calls

    def _check_attention(self, plan: LayerPlan, got: Attended, padded: Attended, masks: dict[int, Any]) -> None:
        crosses = got.k.shape[0] != 1
        if got.q.shape[:2] != (1, self.batch.total) or (not crosses and got.k.shape[1] != self.batch.total):
            raise Unsafe("its attention does not have one query and one key for each token")
        for ours, theirs in zip(got[:3], padded[:3]):
            self._check_equal(ours, theirs)
        if any(got.keywords.get(name) is not None for name in ("indices", "sinks")):
            raise Unsafe("it selects keys, or has a sink, for each token")
        path = next((path for path, x in self._tensors.items() if x is got.mask and len(path) == 1), None)
        bias = got.keywords.get("position_bias")
        for given, before in ((got.mask, padded.mask), (bias, padded.keywords.get("position_bias"))):
            if (given is None) != (before is None) or all(given is not x for x in (None, *self._tensors.values())):
                raise Unsafe("it builds a mask or a bias from the batch's shape")
        mask = masks.get(id(got.mask))
        is_own = mask is not None and mask.keep is not None and torch.equal(mask.keep.cpu(), self.batch.keep)
        plan.packs &= is_own and path is not None and not crosses and bias is None
        plan.repads &= UNPADDED in got.keywords
        plan.masks |= {path} if path is not None else set()

    def _check_equal(self, flat: Tensor, padded: Tensor) -> None:
        """Most tokens must agree: in half precision, rounding may send one to another expert."""
        if (axis := self.batch.flat_axis(flat)) is not None:
            flat, padded = [self._by_token(x, axis) for x in (self.batch.restore(flat, axis), padded)]
        if flat.shape != padded.shape:
            raise Unsafe("it returns something other than a value for each token")
        rows = flat.shape[0] if axis is not None else 1
        got, expected = flat.reshape(rows, -1).float(), padded.reshape(rows, -1).float()
        close = (got - expected).norm(dim=1) <= _tolerance(flat) * expected.norm(dim=1)
        if close.float().mean() < 0.8 and not torch.equal(got, expected):
            raise Unsafe("it mixes tokens outside attention, or depends on the batch's shape")

    def _by_token(self, padded: Tensor, axis: int) -> Tensor:
        rows = padded if axis < 0 else padded.movedim((axis, axis + 1), (0, 1)).flatten(0, 1)
        return rows[self.batch.rows.indices.to(rows.device)]

    def _check_isolation(self, plan: LayerPlan, state: Path) -> None:
        """NaN shows a path between tokens exactly, in any precision, and even through a weight that is still 0."""
        with training(self.layer):
            result, calls = self._run_flat(plan, poisoned=state)
        clean = torch.ones(self.batch.total, dtype=torch.bool).index_fill(0, self._poisoned(), False)
        for x in [*leaves([result]), *(x for call in calls for x in call[:3])]:
            if (axis := self.batch.flat_axis(x)) is not None and x.movedim(axis + 1, 0)[clean].isnan().any():
                raise Unsafe("it mixes tokens outside attention")

    def _poisoned(self) -> Tensor:
        return torch.tensor([0, 9, self.batch.total - 1], device="cpu")


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:160]


def _tolerance(x: Tensor) -> float:
    return 4e-2 if x.dtype.itemsize < 4 or torch.is_autocast_enabled(x.device.type) else 2e-3


def _is_value(x: Any) -> bool:
    return isinstance(x, (Tensor, str, tuple)) or is_cache(x)


def _copy_state(path: Path, x: Any, tensors: dict[Path, Tensor]) -> Any:
    """Some layers write to their input."""
    return x.clone() if path == next(iter(tensors), None) else x


def _parameters(layer: nn.Module) -> set[str]:
    """Of the layer within its wrappers, with "**" if that takes any keyword."""
    for module in walk(layer):
        if not type(module).__module__.startswith("torch.") or "FSDP" in type(module).__name__:
            found = inspect.signature(type(module).forward).parameters.values()
            return {"**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in found}
    return set()


@contextmanager
def training(root: nn.Module) -> Iterator[None]:
    """Capacity limits, batch statistics and auxiliary losses act only in training. Buffers are put back."""
    modules, buffers = walk(root), [(x, x.clone()) for x in root.buffers() if x.numel() < _LARGE and not x.is_meta]
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False
        for buffer, before in buffers:
            buffer.data.copy_(before)
