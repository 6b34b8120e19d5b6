"""What `anyattn tune` measured on a device, and the JSON file that keeps it.

A file is read once, at a device's first call. One that is damaged, or made for another device or other versions, is
not used, and a warning says why.
"""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import os
import platform as host
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anyattn.core import settings
from anyattn.core.call import Traits
from anyattn.core.files import write_whole
from anyattn.core.version import __version__

FORMAT = 1
_MOST_BYTES = 2**20
_SHORT_KEYS = 512
_FEWEST_ROWS = 2**15  # queries times heads; an accelerator's smaller calls are bound by the host


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """Whatever it does not name keeps its built-in choice. It hashes by identity, so caches can be keyed on it."""

    routes: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # by `call_class`, fastest first
    wrong: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)  # backends that failed the check there
    tiles: Mapping[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # rows of the portable kernels' table
    thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of the `cpu` backend

    def updated(self, other: "Profile") -> "Profile":
        return Profile(**{part: {**vars(self)[part], **entries} for part, entries in vars(other).items()})


class Found(NamedTuple):
    path: Path | None  # None if profiles are switched off
    profile: Profile | None = None
    problem: str | None = None  # why a file is not used


BUILT_IN = Profile()
_active: dict[torch.device, Profile] = {}


def active(device: torch.device) -> Profile:
    if (profile := _active.get(device)) is None:
        found = find(device)
        profile = _active[device] = found.profile or BUILT_IN
        if found.problem:
            warnings.warn(f"anyattn does not use a profile: {found.problem}. Run `anyattn tune` again", stacklevel=2)
    return profile


@contextlib.contextmanager
def trying(device: torch.device, profile: Profile) -> Iterator[None]:
    """Puts a profile in the saved one's place. Routes and plans that are cached already do not follow."""
    before, _active[device] = _active.get(device), profile
    try:
        yield
    finally:
        del _active[device]
        if before is not None:
            _active[device] = before


def call_class(traits: Traits) -> str | None:
    """The calls for which one measurement stands, or None if the call has an option or a size that none covers."""
    size, dense = max(traits.head_size, traits.value_size), traits.layout == "dense"
    rare = traits.bias, traits.block_mask, traits.alibi_slopes, traits.softcap, traits.sinks, traits.lse_grad
    if any(rare) or traits.deterministic or traits.operation != "attention" or not traits.square or size > 256:
        return None
    rows = traits.q_length * traits.heads * (traits.sequences if dense else 1)
    if not (dense or traits.layout == "packed") or (rows < _FEWEST_ROWS and traits.device.type != "cpu"):
        return None
    words = [
        "half" if traits.dtype.itemsize == 2 else str(traits.dtype).removeprefix("torch."),
        f"head {64 if size <= 64 else 128 if size <= 128 else 256}",
        "packed" if not dense else "short" if traits.k_length <= _SHORT_KEYS else "long",
        *(option for option in ("causal", "window", "mask", "dropout") if getattr(traits, option)),
        "training" if traits.training else "inference",
    ]
    return ", ".join(words)


def find(device: torch.device) -> Found:
    place = location()
    if place is None or not os.path.exists(place):  # most processes learn no more than this
        return Found(place)
    key = _key(device)
    path = _path(place, key)
    if not os.path.isfile(path):
        # One that was made before an upgrade has another name.
        older = sorted(path.parent.glob(f"{_slug(key['device'])}--*.json"))
        return Found(path, None, _read(older[-1], key).problem) if older else Found(path)
    return _read(path, key)


def passed_over(device: torch.device) -> list[str]:
    """Why none of the files in the folder serves. Machines may share one, so this is no cause for a warning."""
    place, key = location(), _key(device)
    paths = filter(os.path.isfile, sorted(place.glob("*.json"))) if place else ()
    others = (_read(path, key) for path in paths)
    return [one.problem or f"{one.path} has been renamed" for one in others if one.problem or one.profile]


def save(device: torch.device, profile: Profile) -> Path:
    if (place := location()) is None:
        raise ValueError(f"{settings.PROFILE_VARIABLE} is off, so there is nowhere to save a profile")
    key = _key(device)
    path, content = _path(place, key), {"format": FORMAT, "key": key, **vars(profile)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps({**content, "checksum": _checksum(content)}, indent=1))
    return path


def location() -> Path | None:
    """A folder of profiles, or one file."""
    named = os.environ.get(settings.PROFILE_VARIABLE, "").strip()
    if settings.normalize(named) in settings.OFF:
        return None
    named = "" if settings.normalize(named) in settings.ON else named
    cache = os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache"  # as torch's own, on every system
    return Path(os.path.expanduser(named or os.path.join(cache, "anyattn")))


def _path(place: Path, key: dict[str, Any]) -> Path:
    if os.path.isfile(place) or (place.suffix.lower() == ".json" and not os.path.isdir(place)):
        return place
    return place / f"{_slug(key['device'])}--{_slug(' '.join(filter(None, key['versions'].values())))}.json"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")


def _read(path: Path, key: dict[str, Any]) -> Found:
    try:
        with open(path, "rb") as file:
            content = _parse(file.read(_MOST_BYTES))
        if content["format"] != FORMAT:
            return Found(path, None, f"{path} has format {content['format']!r}, and this version reads {FORMAT}")
        if content.pop("checksum") != _checksum(content):
            return Found(path, None, f"{path} is damaged or was edited: its checksum does not match")
        theirs = content["key"]
        if theirs["type"] != key["type"]:  # one file may be named for a process that has a GPU and a CPU
            return Found(path)
        if theirs["device"] != key["device"]:
            return Found(path, None, f"{path} was made for {theirs['device']}, and this is {key['device']}")
        for name, ours in key["versions"].items():
            if (version := theirs["versions"][name]) != ours:
                return Found(path, None, f"{path} is stale: it was made with {name} {version}, and this is {ours}")
        return Found(path, _checked(Profile(**{part: dict(content[part]) for part in vars(BUILT_IN)})))
    except OSError as error:
        return Found(path, None, f"{path} cannot be read: {error.strerror}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        return Found(path, None, f"{path} is damaged or is no profile ({type(error).__name__}: {error})")


def _checked(profile: Profile) -> Profile:
    for name, backends in (*profile.routes.items(), *profile.wrong.items()):
        if not isinstance(backends, list) or not all(isinstance(one, str) for one in backends):
            raise ValueError(f"{name!r} must list backends, got {backends!r}")
    for name, value in profile.thresholds.items():
        if not isinstance(value, (int, float)) or not 0 <= value < sys.maxsize:
            raise ValueError(f"{name!r} must be a number from 0 to {sys.maxsize:.0e}, got {value!r}")
    return profile


def _parse(text: str | bytes) -> Any:
    """Tools that rewrite JSON turn 5000.0 into 5000, or the reverse, so both are read as an int."""
    return json.loads(text, parse_float=lambda digits: int(x) if (x := float(digits)).is_integer() else x)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(_parse(json.dumps(content)), sort_keys=True).encode()).hexdigest()


def _key(device: torch.device) -> dict[str, Any]:
    versions = {"torch": str(torch.__version__), "triton": _triton_version(device), "anyattn": __version__}
    return {"type": device.type, "device": _device_name(device), "versions": versions}


def _triton_version(device: torch.device) -> str | None:
    if device.type != "cuda" or settings.triton_disabled():
        return None
    try:
        return importlib.import_module("triton").__version__
    except Exception:  # a broken binary package can raise anything
        return None


def _device_name(device: torch.device) -> str:
    if device.type != "cpu":
        name_of = getattr(getattr(torch, device.type, None), "get_device_name", None)
        return f"{_processor()} {device.type}" if name_of is None else name_of(device)
    return f"{_processor()} on {torch.get_num_threads()} threads"


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return host.processor() or host.machine()
