"""Measures where the `cpu` backend's paths overtake each other: each threshold on sizes to both sides of it."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from anyattn.backends.cpu import onednn
from anyattn.backends.cpu.thresholds import Thresholds
from anyattn.cli.bench.timing import wall_ms
from anyattn.cli.bench.workloads import Workload
from anyattn.cli.tune.trial import MARGIN, Outcome, Step, Trial, using
from anyattn.core.profile import Profile

_FACTORS = 0.25, 4, 0.5, 2  # of the default


class Ladder(NamedTuple):
    workloads: list[Workload]
    values: tuple[float, ...] = ()  # to try, if not multiples of the default
    dtype: torch.dtype | None = None


def _dense(lengths: tuple[int, ...], causal: bool, heads: int = 4, kv_heads: int = 4) -> list[Workload]:
    return [Workload("", "dense", heads, kv_heads, 64, causal, batch=1, seqlen=length) for length in lengths]


def _packed(medians: tuple[int, ...], causal: bool, heads: int) -> list[Workload]:
    return [Workload("", "packed", heads, heads, 64, causal, tokens=12 * n, median=n, seqlen=3 * n) for n in medians]


def _ladders() -> dict[str, Ladder]:
    heads, has_onednn = max(4, torch.get_num_threads()), torch.backends.mkldnn.is_available()
    large = _dense((1024,), False, heads, heads) + _dense((2048,), True, heads, heads)
    products = {
        "onednn": Ladder(large, (0, 1)),
        "onednn_threads": Ladder(large, (1, 2, max(2, torch.get_num_threads()))),
        "onednn_work": Ladder(_dense((256, 384, 512, 768), False, heads, heads)),
    }
    return (products if has_onednn else {}) | {
        "long_causal": Ladder(_dense((512, 1024, 2048, 3072), True, heads, heads)),
        "strip_elements": Ladder([one for n in (1, heads // 2, heads) for one in _dense((200, 400), True, n, n)]),
        "cutting_work": Ladder(_packed((96, 192, 384), True, heads)),
        "folding_work": Ladder(
            [Workload("", "dense", 8, 2, 64, False, batch=1, seqlen=n, kv_seqlen=256) for n in (2, 8, 24)]
        ),
        "part_work": Ladder([one for n in (2, 12) for one in _packed((8, 24, 64), False, n)]),
        "bfloat16_keys": Ladder(_dense((128, 256, 512, 1024), False, heads, heads), dtype=torch.bfloat16),
    }


def steps(device: torch.device) -> Iterator[Step]:
    for name, ladder in _ladders().items() if device.type == "cpu" else ():
        yield Step(f"thresholds: {name}", functools.partial(_measure, name, ladder, device), weight=4)


def _measure(name: str, ladder: Ladder, device: torch.device, measured: Profile, deadline: float) -> Outcome:
    trials = [Trial(workload, device, ladder.dtype) for workload in ladder.workloads]
    default = int(onednn.suits_processor()) if name == "onednn" else Thresholds._field_defaults[name]
    in_use = measured.thresholds.get(name, default)  # first, so that it stays if time runs out
    values = dict.fromkeys([in_use, default, *(ladder.values or (factor * default for factor in _FACTORS))])
    times: dict[float, list[list[float]]] = {}
    faults = {}
    # Each value keeps its best of three rounds, so that a busy moment decides nothing.
    for round_number in range(3):
        for value in values:
            if value in faults or (time.monotonic() > deadline and (times or round_number)):
                continue
            with using(device, Profile(thresholds={**measured.thresholds, name: value}), "cpu"):
                if not round_number and (fault := next(filter(None, (one.fault() for one in trials)), None)):
                    faults[value] = fault
                else:
                    times.setdefault(value, []).append([one.time(wall_ms) for one in trials])
    rounds = min(map(len, times.values()), default=0)
    means = {value: statistics.geometric_mean(map(min, zip(*own[:rounds]))) for value, own in times.items()}
    best = min(means, key=lambda value: means[value] / (MARGIN if value == in_use else 1), default=default)
    rejected = tuple(f"{value:.0f} is disqualified: {fault}" for value, fault in faults.items())
    return Outcome(Profile(thresholds={name: best}), means.get(in_use), means.get(best), f"{best:.0f}", rejected)
