"""The ANYATTN_* variables. Letter case and spaces do not matter, and an empty value is unset."""

import functools
import logging
import os
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

FILTER_VARIABLES = {
    "attention": "ANYATTN_BACKENDS",
    "neighborhood": "ANYATTN_BACKENDS_MULTIDIM",
    "merge": "ANYATTN_BACKENDS_MERGE",
}
PROFILE_VARIABLE = "ANYATTN_PROFILE"  # a path, so its letter case is kept
VARIABLES = ("ANYATTN_PLATFORM", *FILTER_VARIABLES.values(), "ANYATTN_DISABLE_TRITON", "ANYATTN_LOG", PROFILE_VARIABLE)
ON, OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def normalize(text: str) -> str:
    return "".join(text.split()).lower()


def read(variable: str) -> str | None:
    return normalize(os.environ.get(variable, "")) or None


def triton_disabled() -> bool:
    value = read("ANYATTN_DISABLE_TRITON") or "0"
    if value not in ON + OFF:
        raise ValueError(f"ANYATTN_DISABLE_TRITON is {value!r}; it must be one of {', '.join(ON + OFF)}")
    return value in ON


def triton_interpreted() -> bool:
    return read("TRITON_INTERPRET") == "1"


@functools.cache
def logger() -> logging.Logger:
    """The package's logger, which prints to standard error once ANYATTN_LOG names a level."""
    log = logging.getLogger("anyattn")
    if value := read("ANYATTN_LOG"):
        level = int(value) if value.isdecimal() else logging.getLevelName(value.upper())
        if not isinstance(level, int):
            raise ValueError(f"ANYATTN_LOG is {value!r}; it must be debug, info, warning, error, critical or a number")
        log.setLevel(level)
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("anyattn: %(message)s"))
            log.addHandler(handler)
    return log


class BackendFilter(NamedTuple):
    """`a,b` allows only those backends; `-a,-b` bans them."""

    source: str
    allowed: frozenset[str] = frozenset()
    banned: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, names: str | Iterable[str], source: str, known: Collection[str]) -> "BackendFilter":
        if not isinstance(names, Iterable):
            raise TypeError(f"{source} needs backend names, such as 'triton,reference', got {names!r}")
        text = names if isinstance(names, str) else ",".join(names)
        items = frozenset(normalize(text).split(",")) - {""}
        banned = frozenset(item[1:] for item in items if item.startswith("-"))
        allowed = frozenset(item for item in items if not item.startswith("-"))
        if allowed and banned:
            raise ValueError(f"{source} is {text!r}; it must either allow backends (a,b) or ban them (-a,-b), not both")
        if unknown := sorted((allowed | banned).difference(known)):
            message = f"{source} names unknown backends {unknown}; the known ones are {', '.join(sorted(known))}"
            if allowed:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        return cls(source, allowed, banned)

    def excludes(self, name: str) -> str | None:
        if name in self.banned:
            return f"banned by {self.source}"
        if self.allowed and name not in self.allowed:
            return f"not allowed by {self.source}"
        return None
