"""Chooses the backend for a class of call, and remembers the choice."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from anyattn.backends import registry
from anyattn.backends.base import Backend
from anyattn.core import settings
from anyattn.core.call import Traits
from anyattn.core.errors import BackendError
from anyattn.core.memo import decisions as decisions
from anyattn.core.settings import BackendFilter
from anyattn.core.undo import Undo


class Route(NamedTuple):
    """The name of the backend that serves a call, or None, and why each one that was passed over does not."""

    backend: str | None
    refusals: dict[str, str]


_overrides: list[BackendFilter] = []
_warned: set[str] = set()


def use_backends(names: str | Iterable[str]) -> Undo:
    """Filters backends as ANYATTN_BACKENDS does (`"a,b"` or `"-a,-b"`), in every thread, until undone.

    An operation that none of the allowed backends serves keeps the filter that it had.
    """
    override = BackendFilter.parse(names, "use_backends", registry.backends())

    def revert() -> None:
        _overrides[:] = [other for other in _overrides if other is not override]
        decisions.clear()

    _overrides.append(override)
    decisions.clear()
    return Undo(revert)


def active_filter(operation: str) -> BackendFilter:
    known = registry.backends()
    for override in reversed(_overrides):
        if not override.allowed or any(operation in known[name].operations for name in override.allowed):
            return override
    variable = settings.FILTER_VARIABLES[operation]
    return BackendFilter.parse(settings.read(variable) or "", variable, known)


def choose(
    candidates: Sequence[Backend],
    device: torch.device,
    operation: str,
    refusal: Callable[[Backend], str | None],
    defers: Callable[[Backend], str | None] = lambda backend: None,
    name: str | None = None,
    exhaustive: bool = False,
) -> Route:
    """The first candidate that the filter allows and that does not refuse; `name` bypasses the filter.

    `exhaustive` goes on to ask the rest, which imports their packages.
    """
    settings.triton_disabled()  # a bad value is an error on every platform
    if name is not None:
        backend = _named(name)
        reason = refusal(backend) if backend in candidates else "is not a backend of this tensor's platform"
        return Route(None, {backend.name: reason}) if reason else Route(backend.name, {})
    allowed = active_filter(operation)
    refusals: dict[str, str] = {}
    chosen = deferred = None
    for backend in candidates:
        if operation not in backend.operations:
            continue
        reason = allowed.excludes(backend.name)
        if not reason and backend.name not in allowed.allowed:
            reason = backend.by_name_only(device)
        if reason := reason or refusal(backend):
            refusals[backend.name] = reason
        elif chosen is None and (reason := defers(backend)):
            refusals[backend.name], deferred = reason, deferred or backend.name
        elif chosen is None and not (deferred and backend.name == "reference"):
            chosen = backend.name
            if not exhaustive:
                break
    chosen = chosen or deferred
    return Route(chosen, {other: reason for other, reason in refusals.items() if other != chosen})


def explain(candidates: Sequence[Backend], traits: Traits, name: str | None, exhaustive: bool = False) -> Route:
    return choose(
        candidates,
        traits.device,
        traits.operation,
        lambda backend: backend.refusal(traits),
        lambda backend: backend.defers(traits),
        name,
        exhaustive,
    )


def resolve(route: Route, subject: Any, unasked_on_accelerator: bool) -> Backend:
    """Logs a new route and gives its backend, or raises with every reason."""
    if route.backend is None:
        raise BackendError(f"no backend serves this call: {subject}", route.refusals)
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in route.refusals.items())
    settings.logger().debug("%s serves %s%s", route.backend, subject, reasons)
    if route.backend == "reference" and unasked_on_accelerator and not _warned:
        _warned.add(route.backend)
        warnings.warn(f"anyattn is using its slow reference backend on an accelerator:{reasons}", stacklevel=2)
    return registry.backends()[route.backend]


def _named(name: str) -> Backend:
    if not isinstance(name, str):
        raise TypeError(f"backend must be a name, got {type(name).__name__}")
    known = registry.backends()
    if settings.normalize(name) not in known:
        raise ValueError(f"backend must be one of {', '.join(known)}, got {name!r}")
    return known[settings.normalize(name)]
