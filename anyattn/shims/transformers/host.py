"""Brings what one forward needs to know about its batch to the host, in one transfer."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing

_latest = threading.local()


def must_not_sync(x: Tensor) -> bool:
    """Whether the values of `x` are out of reach: it is being traced or captured, or has none."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or x.is_meta
        or isinstance(x, torch._subclasses.FakeTensor)
        or is_capturing(x.device)
    )


class Host:
    """Shared by the masks that a model makes before its first layer runs, such as a full and a sliding one."""

    def __init__(self) -> None:
        self.open = True
        self.packings: dict[Any, Any] = {}
        self._expected: list[Tensor] = []
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original, so that its id stays taken

    @classmethod
    def expecting(cls, *tensors: Tensor | None) -> "Host":
        """The open host of this thread, or a new one. `tensors` will travel with its first read."""
        host = _latest.host() if hasattr(_latest, "host") else None
        if host is None or not host.open:
            host = cls()
            _latest.host = weakref.ref(host)
        host._expected += [x for x in tensors if x is not None]
        return host

    def read(self, device: torch.device, *tensors: Tensor | None) -> list[Any]:
        """Host copies of integer or bool tensors, with None for None."""
        wanted = [x for x in tensors if x is not None]
        if any(id(x) not in self._copies and not x.is_cpu for x in wanted):
            missing = {id(x): x for x in wanted + self._expected if id(x) not in self._copies and not x.is_cpu}
            joined = torch.cat([x.flatten().to(device, torch.int64) for x in missing.values()]).cpu()
            for x, part in zip(missing.values(), joined.split([x.numel() for x in missing.values()])):
                self._copies[id(x)] = x, part.view(x.shape).to(x.dtype)
        return [x if x is None or x.is_cpu else self._copies[id(x)][1] for x in tensors]


def read(host: Host | None, device: torch.device, *tensors: Tensor | None) -> list[Any]:
    """The tensors on the host, or on `device` if there is none to read them."""
    return [None if x is None else x.to(device) for x in tensors] if host is None else host.read(device, *tensors)
