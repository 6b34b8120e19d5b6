"""The one cache of routes and plans. It only saves time: emptying it changes no result."""

from collections.abc import Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")

MOST_ENTRIES = 2048

entries: dict[Hashable, Any] = {}
# Part of the key of every plan, since those of one batch are kept on its packing, out of `clear`'s reach.
epoch = 0


def keep(key: Hashable, value: _Value, table: dict[Hashable, Any] = entries) -> _Value:
    if len(table) >= MOST_ENTRIES:
        table.clear()
    table[key] = value
    return value


def clear() -> None:
    """For when anything that chooses a route or a kernel has changed: a filter, a platform, a table."""
    global epoch
    epoch += 1
    entries.clear()
