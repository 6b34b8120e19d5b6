"""Reaches a model's layers from outside whatever wraps them.

Checkpointing, sharding, compilation and hooks all see an ordinary call on one row, so a recomputation needs nothing
from `unpad_model`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from anyattn.shims.transformers.calls import running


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
