"""`anyattn tune`: checks and times the choices that this device has, and saves the best for later processes."""

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from tqdm import tqdm

import anyattn as aa
from anyattn.cli.tune import routes, thresholds, tiles
from anyattn.cli.tune.trial import Outcome, Step, using
from anyattn.core import profile, settings
from anyattn.core.profile import Profile

_INTERRUPTED = 130


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="anyattn tune", description=__doc__.partition(": ")[2])
    parser.add_argument("--minutes", type=_positive(float), default=5, help="about how long to take (default: 5)")
    parser.add_argument("--device", help="an index or a name, such as 1 or cpu (default: the current device)")
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="only the steps whose names hold this, such as tiles"
    )
    jobs = min(12, max(1, (os.cpu_count() or 1) - 2))
    parser.add_argument("--jobs", type=_positive(int), default=jobs, help="processes that compile tiles")
    options = parser.parse_args(arguments)
    try:
        device = _device(options.device)
        found = profile.find(device)
        if found.profile is None and found.path is not None and found.path.is_file():
            print(f"Moved a file that is of no use here to {found.path.replace(f'{found.path}.old')}")
        path = profile.save(device, found.profile or Profile())  # so that a bad place shows before the work
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    with tiles.Compilers(device, options.jobs) as compilers:
        steps = [*tiles.steps(device, compilers), *thresholds.steps(device), *routes.steps(device)]
        steps = [step for step in steps if settings.normalize(options.only) in settings.normalize(step.name)]
        if not steps:
            parser.exit(2, f"{parser.prog}: no step's name holds {options.only!r}\n")
        try:
            outcomes = list(_run(steps, device, found.profile or Profile(), 60 * options.minutes))
        except KeyboardInterrupt:
            print(f"\nInterrupted. The finished steps are saved in {path}", file=sys.stderr)
            return _INTERRUPTED
    if gains := [one.before / one.after for one in outcomes if one.before and one.after]:
        print(f"\nGain: {statistics.geometric_mean(gains):.2f}x on average over {len(gains)} kinds of call.")
    print(f"Saved {path}")
    return 0


def _run(steps: list[Step], device: torch.device, measured: Profile, seconds: float) -> Iterator[Outcome]:
    """Each step gets its share of the time that is left, and is saved as it ends."""
    end = time.monotonic() + seconds
    for at, step in enumerate(progress := tqdm(steps, unit="step", leave=False)):
        if (now := time.monotonic()) > end:
            progress.write(f"Out of time, with {len(steps) - at} steps left: give more --minutes.")
            return
        progress.set_description(step.name)
        share = (end - now) * step.weight / sum(later.weight for later in steps[at:])
        try:
            with using(device, measured):
                outcome = step.run(measured, now + share)
        except torch.OutOfMemoryError:
            progress.write(f"{step.name:<52} does not fit this device's memory")
            continue
        profile.save(device, measured := measured.updated(outcome.profile))
        progress.write(_line(step, outcome))
        yield outcome


def _line(step: Step, outcome: Outcome) -> str:
    before, after = outcome.before, outcome.after
    figures = f"{before:8.3f} -> {after:8.3f} ms  {before / after:4.2f}x" if before and after else ""
    return "\n    ".join([f"{step.name:<52}{figures}  {outcome.choice}", *outcome.rejected])


def _device(name: str | None) -> torch.device:
    kind = settings.normalize(name or "").partition(":")[0]
    if kind == "cpu":
        return torch.device("cpu")
    platform = aa.current_platform()
    if kind.isalpha() and kind != platform.device_type:
        raise ValueError(f"--device is {name!r}, but the {platform.name} platform was chosen: see `anyattn doctor`")
    platform.set_device(name)
    return torch.empty(0, device=platform.device).device


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    return positive
