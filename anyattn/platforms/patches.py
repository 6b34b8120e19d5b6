"""Changes to other libraries' state: named, applied together or not at all, and undone exactly."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from anyattn.core.errors import PlatformError


class Patch(NamedTuple):
    """`apply` pushes the way back from each of its changes on the stack that it is given."""

    name: str
    purpose: str
    apply: Callable[[ExitStack], None]


def apply_all(patches: Iterable[Patch]) -> ExitStack:
    """Closing the result undoes them, last first. If one fails, none stays."""
    with ExitStack() as undo:
        for patch in patches:
            try:
                patch.apply(undo)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                raise PlatformError("a patch failed, so all were rolled back", {patch.name: reason}) from error
        return undo.pop_all()


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of a module, class or instance."""
    # vars() keeps a staticmethod wrapped, and tells an own attribute from an inherited one.
    had, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    undo.callback(lambda: setattr(owner, name, before) if had else delattr(owner, name))


def switch(undo: ExitStack, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    """Changes a setting that has a getter and a setter."""
    before = read()
    write(value)
    undo.callback(write, before)


def unset(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that the user has given no value."""
    return {name: value for name, value in variables.items() if not os.environ.get(name, "").strip()}


def environment(variables: Mapping[str, str]) -> Patch:
    def restore(name: str, before: str | None) -> None:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before

    def apply(undo: ExitStack) -> None:
        for name, value in unset(variables).items():
            undo.callback(restore, name, os.environ.get(name))
            os.environ[name] = value

    settings = ", ".join(f"{name}={value}" for name, value in variables.items())
    return Patch("variables", f"sets {settings}, unless already set", apply)
