"""The handle that reversible changes return."""

from collections.abc import Callable
from typing import TypeVar

_Self = TypeVar("_Self", bound="Undo")


class Undo:
    """A change that is already in force. `undo()`, or leaving a `with` block, reverts it once."""

    def __init__(self, revert: Callable[[], object]) -> None:
        self._revert: Callable[[], object] | None = revert

    def undo(self) -> None:
        revert, self._revert = self._revert, None
        if revert is not None:
            revert()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
