"""Brings what one forward needs to know about its batch to the host, in one transfer."""

from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_capturing, is_transformed
from anyattn.compat.tensors import is_fake


def must_not_sync(x: Tensor) -> bool:
    """Whether the values of `x` are out of reach: it is being traced, captured or mapped over, or has none."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return traced or x.is_meta or (type(x) is not Tensor and is_fake(x)) or is_capturing(x.device) or is_transformed()


class Host:
    """Host copies of integer and bool tensors. Each is made once."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # holds each original, so that its id stays taken

    def read(self, *tensors: Tensor | None) -> list[Any]:
        """The copies, with None for None. Tensors whose values are out of reach stay where they are."""
        if any([x is not None and must_not_sync(x) for x in tensors]):
            return list(tensors)
        missing = {id(x): x for x in tensors if x is not None and not x.is_cpu and id(x) not in self._copies}
        if missing:
            device = next(iter(missing.values())).device
            joined = torch.cat([x.flatten().to(device) for x in missing.values()]).cpu()
            for x, part in zip(missing.values(), joined.split([x.numel() for x in missing.values()])):
                self._copies[id(x)] = x, part.view(x.shape).to(x.dtype)
        return [x if x is None or x.is_cpu else self._copies[id(x)][1] for x in tensors]
