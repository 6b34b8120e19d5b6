"""Errors for what cannot be served. Bad arguments raise ValueError or TypeError instead."""

from collections.abc import Mapping


class UnavailableError(RuntimeError):
    """Nothing can serve the request. `reasons` maps each candidate to why not."""

    def __init__(self, summary: str, reasons: Mapping[str, str] | None = None) -> None:
        self.reasons = dict(reasons or {})
        super().__init__(summary + "".join(f"\n  {name}: {reason}" for name, reason in self.reasons.items()))


class PlatformError(UnavailableError):
    """The platform is unknown or absent, or does not own the tensor's device."""


class KernelError(RuntimeError):
    """One of our kernels does not compile or load here. Whoever meets it turns to another implementation."""


class BackendError(UnavailableError):
    """No allowed backend accepts the call."""
