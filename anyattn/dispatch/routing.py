"""Chooses the backend for a class of call, and remembers the choice."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anyattn.backends import registry
from anyattn.backends.base import Backend
from anyattn.core import settings
from anyattn.core.call import Traits
from anyattn.core.errors import BackendError
from anyattn.core.settings import BackendFilter
from anyattn.core.undo import Undo
from anyattn.dispatch import cache, policy


class Platform(Protocol):
    """What routing needs of one."""

    @property
    def backends(self) -> Sequence[Backend]:
        """Highest priority first."""


class Route(NamedTuple):
    """The name of the backend that serves a call, or None, and why each one that was passed over does not."""

    backend: str | None
    refusals: dict[str, str]


_overrides: list[BackendFilter] = []
_warned: set[str] = set()
_failures: dict[tuple[str, Traits], str] = {}  # why a backend's kernels for a class of call did not compile or load


def use_backends(names: str | Iterable[str]) -> Undo:
    """Filters backends as ANYATTN_BACKENDS does (`"a,b"` or `"-a,-b"`), in every thread, until undone.

    An operation that none of the allowed backends serves keeps the filter that it had.
    """
    override = BackendFilter.parse(names, "use_backends", registry.backends())

    def revert() -> None:
        _overrides[:] = [other for other in _overrides if other is not override]
        cache.clear()

    _overrides.append(override)
    cache.clear()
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
    rules: Iterable[policy.Rule] = (),
    name: str | None = None,
    exhaustive: bool = False,
) -> Route:
    """The first candidate that the filter allows and that does not refuse, unless one of `rules` passes the call on.

    `name` bypasses the filter and the rules. `exhaustive` goes on to ask the rest, which imports their packages.
    """
    settings.triton_disabled()  # a bad value is an error on every platform
    if name is not None:
        backend = _named(name)
        reason = refusal(backend) if backend in candidates else "is not a backend of this tensor's platform"
        return Route(None, {backend.name: reason}) if reason else Route(backend.name, {})
    allowed = active_filter(operation)
    serving = {backend.name: backend for backend in candidates if operation in backend.operations}
    reasons: dict[str, str | None] = {}

    def serves(name: str) -> bool:
        if name in serving and name not in reasons:
            backend = serving[name]
            by_name = None if name in allowed.allowed else backend.by_name_only(device)
            reasons[name] = allowed.excludes(name) or by_name or refusal(backend)
        return name in serving and not reasons[name]

    chosen = next(filter(serves, serving), None)
    for rule in rules:
        if rule.backend == chosen and (other := next(filter(serves, rule.to), None)):
            reasons[rule.backend], chosen = rule.reason, other
    for other in serving if exhaustive else ():
        serves(other)
    return Route(chosen, {other: reason for other in serving if (reason := reasons.get(other))})


def explain(platform: Platform, traits: Traits, name: str | None, exhaustive: bool = False) -> Route:
    def refusal(backend: Backend) -> str | None:
        fault = None if name else policy.measured_fault(backend.name, traits)
        return _failures.get((backend.name, traits)) or fault or backend.refusal(traits)

    return choose(
        platform.backends, traits.device, traits.operation, refusal, policy.rules_for(traits), name, exhaustive
    )


def route(platform: Platform, traits: Traits, name: str | None) -> Backend:
    if (backend := cache.entries.get((traits, name))) is None:
        unasked = name is None and traits.device.type not in ("cpu", "meta")
        backend = cache.keep((traits, name), resolve(explain(platform, traits, name), traits, unasked))
    return backend


def for_other_sizes(platform: Platform, traits: Traits, name: str | None) -> list[Backend]:
    """Once for each class of training call, the backends that its shortest batches and somewhat larger ones get."""
    if name is not None or not traits.training or (key := (for_other_sizes, traits.without_sizes())) in cache.entries:
        return []
    cache.keep(key, True)
    shortest = traits._replace(sequences=1, q_length=2, whole_tiles=False)
    larger = traits._replace(sequences=2 * traits.sequences, q_length=4 * traits.q_length, whole_tiles=False)
    names = [explain(platform, other, None).backend for other in (shortest, larger)]
    return [backend for backend in platform.backends if backend.name in names]


def refuse(backend: Backend, traits: Traits, reason: str) -> None:
    """From now on, that backend refuses this class of call."""
    _failures[backend.name, traits] = reason
    cache.clear()


def start_afresh() -> None:
    """For when the tiles have changed, so that kernels which did not compile may now."""
    _failures.clear()
    cache.clear()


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
