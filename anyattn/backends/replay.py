"""A model's layers make one call on different memory: the first runs, the second is recorded, the rest replay."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import Backend
from anyattn.core.block_mask import BlockMask
from anyattn.core.memo import epoch
from anyattn.core.packing import Packing
from anyattn.kernels.recording import SCALARS, record

_MOST_ENTRIES = 512  # for each packing, and for all dense calls
_dense: dict[Hashable, Any] = {}


class Recording:
    """One pass over one signature. Its `program` takes the tensors among the arguments, in order."""

    __slots__ = ("program", "runs")

    def __init__(self) -> None:
        self.program: Callable[..., Any] | None = None
        self.runs = 0


def table(packing: Packing | None) -> dict[Hashable, Any]:
    """Where to keep what is prepared for a call. A packing has one for each stream, and none in a captured graph."""
    entries = _dense if packing is None else packing.cached("prepared", dict)
    if len(entries) > _MOST_ENTRIES:
        entries.clear()
    return entries


def is_current(x: Tensor) -> bool:
    """Whether x is on the current GPU, where programs allocate and launch."""
    return x.is_cuda and x.get_device() == torch._C._cuda_getDevice()


def find(backend: Backend, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Recording | None:
    """The recording of a pass, whose first argument is a placed call. It lists the arguments' `tensors`."""
    call = arguments[0]
    if not (backend.replayable and is_current(call.q)) or torch._C._len_torch_dispatch_stack():
        return None
    keys, queries = call.kv_packing, call.packing
    if call.neighborhood is not None:
        return None  # its cells are in a cache of their own
    # As for tile lists, the entry lives on the keys' packing and is named by a token that the other renews.
    other = None if queries is None or queries is keys else queries.cached("token", object)
    try:
        key = backend, epoch(), other, call.q.device, _signature(arguments, tensors)
    except _Foreign:
        return None
    entries = table(keys)
    return entries.get(key) or entries.setdefault(key, Recording())


def run(recording: Recording, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A pass that has no program yet. The first run fills the packing's cache, so the second shows what recurs."""
    recording.runs += 1
    if recording.runs != 2:
        return function(*arguments)
    tensors: list[Tensor] = []
    _signature(arguments, tensors)
    tensors = [x.detach() for x in tensors]  # q may be k in this call, and not in the next
    distinct = _replaced(arguments, iter(tensors))
    results, recording.program = record(lambda: function(*distinct), tensors, arguments[0].kv_packing is not None)
    return results


class _Foreign(Exception):
    """An argument whose meaning is not all in its signature, such as a subclass of Tensor."""


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    signed = []
    for x in values:
        kind = type(x)
        if kind in SCALARS:
            signed.append(x)
        elif kind is Tensor or kind is torch.nn.Parameter:
            tensors.append(x)
            signed.append((x.shape, x.stride(), x.dtype, x.data_ptr() % 16))
        elif isinstance(x, (tuple, list)):
            signed.append((kind, _signature(x, tensors)))
        elif kind is Packing:
            signed.append(kind)
        elif kind is BlockMask:
            signed.append(_signature((x.grid, x.block_size), tensors))
        else:
            raise _Foreign
    return tuple(signed)


def _replaced(x: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(x, Tensor):
        return next(tensors)
    if isinstance(x, (tuple, list)):
        items = [item if type(item) in SCALARS else _replaced(item, tensors) for item in x]
        return getattr(x, "_make", type(x))(items)
    return BlockMask(next(tensors), x.block_size) if isinstance(x, BlockMask) else x
