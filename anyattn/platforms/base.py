"""What every platform has in common."""

import functools

import torch
from torch import Tensor

from anyattn.backends import autograd, registry
from anyattn.backends.base import Backend
from anyattn.core.call import Call
from anyattn.platforms import routing


class Platform:
    """One kind of hardware: how to detect it, its facts, its patches and its backends."""

    name: str
    device_type: str
    backend_names: tuple[str, ...]

    def absent(self) -> str | None:
        """Why this machine does not have it."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type)

    @functools.cached_property
    def backends(self) -> tuple[Backend, ...]:
        """Its own and the plugins that join it, highest priority first."""
        everyone = registry.backends().values()
        return tuple(one for one in everyone if one.name in self.backend_names or self.name in one.platforms)

    def route(self, call: Call, name: str | None = None) -> Backend:
        key = call.traits(), name
        backend = routing.decisions.get(key)
        if backend is None:
            route = routing.explain(self.backends, *key)
            backend = routing.resolve(route, key[0], name is None and self.device_type != "cpu")
            routing.decisions[key] = backend
        return backend

    def attend(self, call: Call, name: str | None = None) -> tuple[Tensor, Tensor]:
        """Output and LSE, with gradients."""
        return autograd.run(self.route(call, name), call)
