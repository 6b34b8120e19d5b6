"""A model's layers make one call on different memory: the first runs, the second is recorded, the rest replay."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from anyattn.backends.base import Backend
from anyattn.compat.modes import is_capturing
from anyattn.core.block_mask import BlockMask
from anyattn.core.call import Call
from anyattn.core.describe import autocast_dtype
from anyattn.core.memo import epoch
from anyattn.core.neighborhood import Neighborhood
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


def table(
    packing: Packing | None, neighborhood: Neighborhood | None = None, device: torch.device | None = None
) -> dict[Hashable, Any]:
    """Where to keep what is prepared for a call. A packing has one for each stream.

    Programs hold a packing's or a neighbourhood's tensors, which a captured graph may outlive: it gets a new table.
    """
    if neighborhood is not None and device is not None:
        entries = {} if is_capturing(device) else _neighborhood_table(neighborhood)
    else:
        entries = _dense if packing is None else packing.cached("prepared", dict)
    if len(entries) > _MOST_ENTRIES:
        entries.clear()
    return entries


@functools.lru_cache(16)
def _neighborhood_table(neighborhood: Neighborhood) -> dict[Hashable, Any]:
    return {}


def is_current(x: Tensor) -> bool:
    """Whether x is on the current GPU, where programs allocate and launch."""
    return x.is_cuda and x.get_device() == torch._C._cuda_getDevice()


def find(backend: Backend, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Recording | None:
    """The recording of a pass, whose first argument is a placed call. It lists the arguments' `tensors`."""
    call = arguments[0]
    if not (backend.replayable and is_current(call.q)) or torch._C._len_torch_dispatch_stack():
        return None
    keys, queries = call.kv_packing, call.packing
    # As for tile lists, the entry lives on the keys' packing and is named by a token that the other renews.
    other = None if queries is None or queries is keys else queries.cached("token", object)
    device = call.q.device
    return look_up(table(keys, call.neighborhood, device), arguments, tensors, backend, epoch(), other, device)


def look_up(
    entries: dict[Hashable, Any], arguments: tuple[Any, ...], tensors: list[Tensor], *rest: Hashable
) -> Recording | None:
    """The recording for the arguments' signature and the `rest` of its key, if they have one. It lists `tensors`."""
    try:
        key = _signature(arguments, tensors), rest
    except _Foreign:
        return None
    return entries.get(key) or entries.setdefault(key, Recording())


def holds(call: Call) -> bool:
    """Whether a program of this call may keep tensors, as it then lives in the table of their owner."""
    return call.kv_packing is not None or call.neighborhood is not None


def repeat(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which is torch operations and launches without autograd. The first is a plain tensor.

    A replay skips the function's checks too, so those on the host must read only what is in a signature.
    """
    if not is_current(arguments[0]):
        return function(*arguments)
    device = arguments[0].device
    autocast = autocast_dtype(device) if torch._C._is_any_autocast_enabled() else None
    rest = function, epoch(), device, autocast, torch._C._get_deterministic_algorithms()
    tensors: list[Tensor] = []
    recording = look_up(table(None), arguments, tensors, *rest)
    if recording is None or any([x.device != device for x in tensors]):
        return function(*arguments)
    return run(recording, function, arguments) if recording.program is None else recording.program(*tensors)


def run(recording: Recording, function: Callable[..., Any], arguments: tuple[Any, ...], may_hold: bool = False) -> Any:
    """A pass that has no program yet. The first run fills the packing's cache, so the second shows what recurs."""
    recording.runs += 1
    if recording.runs != 2:
        return function(*arguments)
    tensors: list[Tensor] = []
    _signature(arguments, tensors)
    tensors = [x.detach() for x in tensors]  # q may be k in this call, and not in the next
    distinct = _replaced(arguments, iter(tensors))
    results, recording.program = record(lambda: function(*distinct), tensors, may_hold)
    return results


class _Foreign(Exception):
    """An argument whose meaning is not all in its signature, such as a subclass of Tensor."""


def _signature(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    signed: list[Any] = []
    for x in values:
        kind = type(x)
        if kind is Tensor or kind is Parameter:
            tensors.append(x)
            signed.append((x.shape, x.stride(), x.dtype, x.data_ptr() % 16))
        elif kind in SCALARS or kind is Neighborhood:
            signed.append(x)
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
