"""Any other accelerator that torch drives, through `torch.accelerator` and torch's own operators."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.scopes import constant_when_traced
from anyattn.dispatch.sdpa.arguments import call_torch
from anyattn.platforms.base import Platform
from anyattn.platforms.devices import Device, DeviceProperties, Memory

_OF_OTHER_PLATFORMS = ("cuda", "npu", "mps", "xpu")


class Accelerator(Platform):
    """A device on which none of our kernels run. Its own torch module may be missing or partial."""

    backend_names = ("torch_sdpa", "reference")

    @property
    def communication_backend(self) -> str:  # type: ignore[override]
        return torch.distributed.Backend.default_device_backend_map.get(self.device_type, "gloo")

    def missing(self) -> str | None:
        if built_for() != self.device_type:
            return f"torch {torch.__version__} is not built for {self.device_type} devices"
        return None

    def absent(self) -> str | None:
        return self.missing() or (None if self.device_count() else f"torch sees no {self.device_type} device")

    def when_started(self, callback: Callable[[], object]) -> None:
        """With no patches to apply early, the choice can wait for the first call."""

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
        """Torch's own function, which nothing of ours is known to beat here."""
        return call_torch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    def device_count(self) -> int:
        return torch.accelerator.device_count()

    def properties(self, device: Device = None) -> DeviceProperties:
        self.device_index(device)
        return DeviceProperties(self.device_type, self.device_type, None, None, None, None, False)

    def new_stream(self, device: Device = None) -> torch.Stream:
        return torch.Stream(torch.device(self.device_type, self.device_index(device)))

    def current_stream(self, device: Device = None) -> torch.Stream:
        return torch.accelerator.current_stream(self.device_index(device))

    def use_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return stream

    def raw_stream(self, device: Device = None) -> int:
        raise NotImplementedError(f"torch gives no handle of a stream on {self.device_type} devices")

    def new_event(self) -> torch.Event:
        return torch.Event(self.device, enable_timing=True)

    def memory(self, device: Device = None) -> Memory | None:
        return super().memory(device) if self._has("mem_get_info") else None

    def reset_peak_memory(self, device: Device = None) -> None:
        if self._has("reset_peak_memory_stats"):
            super().reset_peak_memory(device)

    def empty_cache(self) -> None:
        if self._has("empty_cache"):
            super().empty_cache()

    def _has(self, service: str) -> bool:
        return hasattr(getattr(torch, self.device_type, None), service)


class Generic(Accelerator):
    name = "generic"

    @property
    def device_type(self) -> str:  # type: ignore[override]
        return built_for() or "cpu"

    def missing(self) -> str | None:
        return "torch has no other accelerator" if built_for() in (None, *_OF_OTHER_PLATFORMS) else super().missing()


@constant_when_traced
def built_for() -> str | None:
    """The type of the accelerator that torch was built or extended for. Asking starts no device."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


platform = Generic()
pad, unpad, sdpa = platform.pad, platform.unpad, platform.sdpa
