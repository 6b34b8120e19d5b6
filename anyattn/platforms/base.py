"""What every platform has in common."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType

from torch import Tensor

from anyattn.backends import registry
from anyattn.backends.base import Backend
from anyattn.core.packing import Packing
from anyattn.dispatch import padding
from anyattn.dispatch.attention import attend
from anyattn.dispatch.sdpa.serve import serve
from anyattn.platforms.devices import Devices
from anyattn.platforms.patches import Patch


class Platform(Devices):
    """One kind of hardware: how to detect it, its facts, its patches and its backends."""

    name: str
    backend_names: tuple[str, ...] = ("reference",)
    variables: Mapping[str, str] = MappingProxyType({})  # set with the patches, unless the user has set them
    patches: tuple[Patch, ...] = ()

    def missing(self) -> str | None:
        """Why this machine cannot have it, as far as that shows without starting a device."""
        raise NotImplementedError

    def absent(self) -> str | None:
        """Why this machine does not have it. It may start the device, and must if a patch needs it started."""
        return self.missing()

    def when_started(self, callback: Callable[[], object]) -> None:
        """Calls back once torch has started the device, or now if it has or there is nothing to wait for."""
        callback()

    @functools.cached_property
    def backends(self) -> tuple[Backend, ...]:
        """Its own and the plugins that join it, highest priority first."""
        everyone = registry.backends().values()
        return tuple(one for one in everyone if one.name in self.backend_names or self.name in one.platforms)

    attention = attend  # `anyattn.attention`'s output and LSE. A method around it would add to every call's host time.

    def pad(self, x: Tensor, packing: Packing) -> Tensor:
        """`anyattn.pad`: `[T, ...]` -> `[B, S, ...]`."""
        return padding.pad(x, packing)

    def unpad(self, x: Tensor, packing: Packing) -> Tensor:
        """`anyattn.unpad`: `[B, S, ...]` -> `[T, ...]`."""
        return padding.unpad(x, packing)

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """`anyattn.sdpa`: `[..., H, Sq, D]`, `[..., Hk, Sk, D]` and `[..., Hk, Sk, Dv]` -> `[..., H, Sq, Dv]`."""
        return serve(self, (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))[0]

    def overrides(self, method: str) -> bool:
        """Whether it has its own `pad`, `unpad` or `sdpa`, which the other interfaces to them must then reach too."""
        return getattr(getattr(self, method), "__func__", None) is not _DEFAULTS[method]

    def __repr__(self) -> str:
        return f"<anyattn platform {self.name}>"


_DEFAULTS = {name: getattr(Platform, name) for name in ("pad", "unpad", "sdpa")}
