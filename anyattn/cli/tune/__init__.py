"""`anyattn tune`: checks and times the choices that this device has, and saves the best for later processes."""

import argparse
import contextlib
import itertools
import math
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tqdm import tqdm

import anyattn as aa
from anyattn.cli.tune import routes, thresholds, tiles
from anyattn.cli.tune.trial import Outcome, Step, using
from anyattn.core import profile, settings
from anyattn.core.profile import Profile
from anyattn.dispatch import routing

_CANNOT_SAVE = f"cannot save a profile ({settings.PROFILE_VARIABLE} can name another folder)"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="anyattn tune", description=__doc__.partition(": ")[2])
    parser.add_argument("--minutes", type=_positive(float), default=5, help="about how long to take (default: 5)")
    parser.add_argument("--device", help="an index or a name, such as 1 or cpu (default: the current device)")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="only the steps whose names hold this, such as tiles")
    jobs = min(12, max(1, (os.cpu_count() or 1) - 2))
    parser.add_argument("--jobs", type=_positive(int), default=jobs, help="processes that compile tiles")
    options = parser.parse_args(arguments)
    with contextlib.ExitStack() as stack:
        try:
            device = _device(options.device)
            compilers = stack.enter_context(tiles.Compilers(device, options.jobs))
            steps = _steps(device, compilers, " ".join(options.only or ()))
            path = _make_room(device)
        except (ValueError, RuntimeError) as error:
            parser.exit(2, f"{parser.prog}: {error}\n")
        except OSError as error:
            parser.exit(2, f"{parser.prog}: {_CANNOT_SAVE}: {error}\n")
        try:
            outcomes = list(_run(steps, device, 60 * options.minutes))
        except OSError as error:
            parser.exit(2, f"{parser.prog}: {error}. The finished steps are saved in {path}\n")
        except KeyboardInterrupt:
            print(f"\nInterrupted. The finished steps are saved in {path}", file=sys.stderr)
            return 128 + signal.SIGINT
    if gains := [one.before / one.after for one in outcomes if one.before and one.after]:
        print(f"\nGain: {statistics.geometric_mean(gains):.2f}x on average over {len(gains)} kinds of call.")
    print(f"Saved {path}")
    return 0


def _steps(device: torch.device, compilers: tiles.Compilers, only: str) -> list[Step]:
    settings.logger(), settings.triton_disabled(), routing.active_filter("attention")  # these raise for a bad variable
    steps = [*tiles.steps(device, compilers), *thresholds.steps(device), *routes.steps(device)]
    if chosen := [step for step in steps if settings.normalize(only) in settings.normalize(step.name)]:
        return chosen
    raise ValueError("\n  ".join([f"no step's name holds {only!r}; the steps are", *(step.name for step in steps)]))


def _make_room(device: torch.device) -> Path:
    """Saves at once, so that a bad place shows before the work. No other file is ever overwritten."""
    path, found, problem = profile.find(device)
    if found is None and path is not None and path.is_file():
        if problem is None or path.suffix.lower() != ".json":
            problem = problem or f"{path} is the profile of another kind of device"
            raise ValueError(f"{problem}. Set {settings.PROFILE_VARIABLE} to a folder, or to another .json file")
        names = (f"{path}{f'.{count}' if count else ''}.old" for count in itertools.count())
        print(f"{problem}. Moved it to {path.rename(next(itertools.filterfalse(os.path.lexists, names)))}")
    return profile.save(device, found or Profile())


def _run(steps: list[Step], device: torch.device, seconds: float) -> Iterator[Outcome]:
    """Each step gets its share of the time that is left, and is saved as it ends."""

    def with_saved(own: Profile) -> Profile:
        """The file is read each time, since another run may be adding to it."""
        return (profile.find(device).profile or Profile()).updated(own)

    end, own = time.monotonic() + seconds, Profile()
    for at, step in enumerate(progress := tqdm(steps, unit="step", leave=False)):
        if (now := time.monotonic()) > end:
            progress.write(f"Out of time, with {len(steps) - at} steps left: give more --minutes.")
            return
        progress.set_description(step.name)
        share = (end - now) * step.weight / sum(later.weight for later in steps[at:])
        try:
            with using(device, measured := with_saved(own)):
                outcome = step.run(measured, now + share)
        except torch.OutOfMemoryError:
            progress.write(f"{step.name:<52} does not fit this device's memory")
            continue
        profile.save(device, with_saved(own := own.updated(outcome.profile)))
        progress.write(_line(step, outcome))
        yield outcome


def _line(step: Step, outcome: Outcome) -> str:
    before, after = outcome.before, outcome.after
    figures = f"{before:8.3f} -> {after:8.3f} ms  {before / after:4.2f}x" if before and after else ""
    return "\n    ".join([f"{step.name:<52}{figures}  {outcome.choice}", *outcome.rejected])


def _device(name: str | None) -> torch.device:
    name = settings.normalize(name or "")
    kind = name.partition(":")[0]
    if kind == "cpu":
        return torch.device("cpu")
    platform = aa.current_platform()
    if (kind.isalpha() and kind != platform.device_type) or (platform.device_type == "cpu" and kind not in ("", "0")):
        raise ValueError(f"--device is {name!r}, but the {platform.name} platform was chosen: see `anyattn doctor`")
    platform.set_device(name or None)
    return torch.empty(0, device=platform.device).device


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number above 0, got {text!r}")

    return positive
