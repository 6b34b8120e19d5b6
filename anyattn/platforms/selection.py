"""Chooses the platform at first use, and applies its patches."""

import functools
import importlib.metadata
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch

from anyattn.compat.scopes import constant_when_traced
from anyattn.core import autoload, settings
from anyattn.core.errors import PlatformError
from anyattn.core.undo import Undo
from anyattn.dispatch import cache
from anyattn.platforms import cpu, cuda, generic, mps, npu, patches, rocm, xpu, zluda
from anyattn.platforms.base import Platform

# torch-npu can make `torch.cuda` answer for the NPU, and ZLUDA passes for both ROCm and CUDA.
BUILT_IN = tuple(module.platform for module in (npu, zluda, rocm, cuda, xpu, mps, generic, cpu))

_lock = threading.RLock()
_current: Platform | None = None
_patched = ExitStack()
_by_device: dict[torch.device, Platform] = {}


def current_platform() -> Platform:
    """The first present of the plugins, the accelerators and the CPU, or the one that ANYATTN_PLATFORM names.

    The first call chooses it, which starts the device, and applies its patches.
    """
    _activate()
    return _current  # type: ignore[return-value]


def init() -> Undo:
    """Chooses and patches now. ZLUDA needs that before the program's first convolution.

    Undoing restores the state before this call, so it does nothing if the platform had been chosen already.
    """
    return Undo(deactivate if _activate() else lambda: None)


def platform_for(device: torch.device) -> Platform:
    """The platform that serves tensors on `device`. A CPU tensor starts no accelerator."""
    if torch.compiler.is_compiling():
        return _owner(device)
    platform = _by_device.get(device)
    if platform is None:
        platform = _by_device[device] = _owner(device)
    return platform


def launch_environment() -> dict[str, str]:
    """The variables to give a program that is about to start. This starts no device.

    Where that leaves the platform open, as between CUDA and ZLUDA, the rest are set when the device starts.
    """
    first, *others = _possible()
    rivals = [other for other in others if other.device_type == first.device_type]
    agreed = {name: value for name, value in first.variables.items() if all(name in one.variables for one in rivals)}
    # A torch-npu that cannot load would make the program's own `import torch` raise.
    return patches.unset(agreed) | ({autoload.SWITCH: "0"} if npu.platform.load_failure() else {})


def init_when_device_starts() -> None:
    """Runs `init` as soon as the program starts the device, so that it can still fork or pick its devices first."""
    if (platform := _possible()[0]) is not cpu.platform:  # the program may yet import another device's extension
        platform.when_started(_activate)


def deactivate() -> None:
    """Undoes the patches and forgets the choice, which the next use makes again."""
    global _current
    with _lock:
        _current = None
        _by_device.clear()
        cache.clear()
        _patched.close()


def patches_of(platform: Platform) -> tuple[patches.Patch, ...]:
    return ((patches.environment(platform.variables),) if platform.variables else ()) + platform.patches


def absence(probe: Callable[[], str | None]) -> str | None:
    """What a platform's `missing` or `absent` says. A probe that fails must not take the other platforms down."""
    try:
        return probe()
    except Exception as error:
        reason = f"its detection failed: {type(error).__name__}: {error}"
        warnings.warn(f"anyattn passes over {getattr(probe, '__self__', probe)}: {reason}", stacklevel=2)
        return reason


@functools.cache
def platforms() -> dict[str, Platform]:
    """Every platform by name, in the order in which they are tried."""
    plugins = map(_load_plugin, importlib.metadata.entry_points(group="anyattn.platforms"))
    by_name: dict[str, Platform] = {}
    for platform in (*plugins, *BUILT_IN):
        name = settings.normalize(platform.name)
        if name in by_name:
            raise PlatformError(f"the platform name {name!r} is registered twice")
        by_name[name] = platform
    return by_name


class _BrokenPlugin(Platform):
    device_type = "cpu"

    def __init__(self, name: str, error: Exception) -> None:
        self.name, self.error = name, error

    def missing(self) -> str:
        raise self.error


def _load_plugin(entry: importlib.metadata.EntryPoint) -> Platform:
    try:
        plugin = entry.load()
        if not isinstance(plugin, Platform):
            raise TypeError(f"{entry.value} must be an instance of anyattn.platforms.base.Platform")
    except Exception as error:
        return _BrokenPlugin(entry.name, error)
    return plugin


def _forced() -> Platform | None:
    name = settings.read("ANYATTN_PLATFORM")
    if name is None:
        return None
    if name not in platforms():
        raise PlatformError(f"ANYATTN_PLATFORM is {name!r}; it must be one of {', '.join(platforms())}")
    platform = platforms()[name]
    _require(platform, platform.missing)
    return platform


def _require(platform: Platform, probe: Callable[[], str | None]) -> None:
    if reason := absence(probe):
        raise PlatformError("ANYATTN_PLATFORM names a platform that is absent", {platform.name: reason})


def _possible() -> list[Platform]:
    forced = _forced()
    return [forced] if forced else [one for one in platforms().values() if not absence(one.missing)]


def _choose() -> Platform:
    if forced := _forced():
        _require(forced, forced.absent)
        return forced
    plugins = [one for one in platforms().values() if one not in BUILT_IN and not absence(one.absent)]
    if len(plugins) > 1:
        names = ", ".join(one.name for one in plugins)
        raise PlatformError(f"several plugin platforms are present ({names}): choose one with ANYATTN_PLATFORM")
    return plugins[0] if plugins else next(one for one in BUILT_IN if not absence(one.absent))


@constant_when_traced
def _activate(for_accelerator: bool = False) -> bool:
    """Whether this call made the choice. The CPU, which has no patches, gives way to a device that came after it."""
    global _current, _patched
    unchosen = None, cpu.platform if for_accelerator else None
    if _current not in unchosen:
        return False
    # Outside the lock: starting a device takes torch's own, under which another thread may be calling back here.
    platform = _choose()
    with _lock:
        if _current not in unchosen:
            return False
        _patched = patches.apply_all(patches_of(platform))
        _current = platform
    return True


@constant_when_traced
def _check_forced() -> bool:
    return _forced() is not None


def _owner(device: torch.device) -> Platform:
    if device.type in ("cpu", "meta"):
        _check_forced()
        return cpu.platform
    _activate(True)
    platform = current_platform()
    if device.type != platform.device_type:
        raise PlatformError(
            f"the tensor is on {device}, but the {platform.name} platform serves {platform.device_type} tensors; "
            f"`anyattn doctor` says why it was chosen"
        )
    return platform
