"""Ranks the backends for each class of call."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

import anyattn as aa
from anyattn.cli.bench import ours
from anyattn.cli.bench.timing import wall_ms
from anyattn.cli.bench.workloads import Workload
from anyattn.cli.tune.trial import MARGIN, Outcome, Step, Trial, half_precision, using
from anyattn.core.describe import describe
from anyattn.core.profile import Profile, call_class
from anyattn.dispatch import routing
from anyattn.platforms.selection import platform_for


def steps(device: torch.device) -> Iterator[Step]:
    for workload in _workloads(device):
        yield Step(f"routes: {workload.name}", functools.partial(_rank, workload, device))


def _workloads(device: torch.device) -> Iterator[Workload]:
    """One for each common class. A GPU's take about a millisecond on a fast one, and fit 4 GB."""
    tokens, long = (1024, 1024) if device.type == "cpu" else (16384, 4096)
    kinds: dict[str, tuple[str, bool, dict[str, Any]]] = {
        "long": ("dense", False, {"batch": tokens // long, "seqlen": long}),
        "long, causal": ("dense", True, {"batch": tokens // long, "seqlen": long}),
        "short": ("dense", False, {"batch": tokens // 256, "seqlen": 256}),
        "short, causal": ("dense", True, {"batch": tokens // 256, "seqlen": 256}),
        "packed": ("packed", False, {"tokens": tokens, "median": 128, "seqlen": 512}),
        "packed, causal": ("packed", True, {"tokens": tokens, "median": long // 8, "seqlen": long}),
        "packed, dropout": ("packed", False, {"tokens": tokens, "median": 128, "seqlen": 512, "dropout": 0.1}),
        "packed, window": (
            "packed",
            True,
            {"tokens": tokens, "median": long // 2, "seqlen": long, "window": long // 4},
        ),
        "short, mask": ("masked", False, {"batch": tokens // 512, "seqlen": 512, "median": 128}),
        "long, mask": ("masked", False, {"batch": tokens // long, "seqlen": long, "median": long // 3}),
    }
    for size in (64, 128, 256):
        heads = max(2, torch.get_num_threads() // 2 * 2) if device.type == "cpu" else 1024 // size
        for name, (layout, causal, fields) in kinds.items():
            if size < 256 or causal:
                kv_heads = heads // 2 if causal and size > 64 else heads
                yield Workload(f"head {size}, {name}", layout, heads, kv_heads, size, causal, **fields)


def _rank(workload: Workload, device: torch.device, measured: Profile, deadline: float) -> Outcome:
    trial = Trial(workload, device, None if device.type == "cpu" else half_precision())
    (q, k, v), options = trial.leaves, _options(trial)
    classes = {}
    for training in (False, True):
        with torch.set_grad_enabled(training):
            classes[training] = call_class(describe(q, k, v, **options).traits()) or ""
    unrouted = Profile(tiles=measured.tiles, thresholds=measured.thresholds)
    with using(device, unrouted):
        usual = aa.explain(q, k, v, **options).backend

    times: dict[bool, dict[str, float]] = {False: {}, True: {}}
    faults, winners = {}, {name for one in classes.values() for name in measured.routes.get(one, [])[:1]}
    for name in sorted(_backends(device), key=lambda name: name != usual):
        # Plain torch is slow, and is wanted only where nothing else is right or where it may well be the fastest.
        is_late = name not in winners and time.monotonic() > deadline
        if times[True] and name == "reference" and (device.type == "cuda" or is_late):
            continue
        with using(device, unrouted, name):
            if aa.explain(q, k, v, **options).backend is None:
                continue
            try:
                if fault := trial.fault():
                    faults[name] = fault
                    continue
            except aa.BackendError:  # its kernels do not compile
                continue
            for training, own in times.items():
                own[name] = trial.time(wall_ms, training)
    routes = {classes[training]: _ranking(own, usual) for training, own in times.items() if own}
    # Only a right result clears a backend: a filter may have kept it from this run.
    wrong = {one: sorted({*faults, *measured.wrong.get(one, ())} - times[True].keys()) for one in classes.values()}
    best = routes[classes[True]][0] if routes else "no backend serves it"
    return Outcome(
        Profile(routes=routes, wrong=wrong),
        times[True].get(usual or ""),
        times[True].get(best),
        best,
        tuple(f"{name} is disqualified: {fault}" for name, fault in faults.items()),
    )


def _options(trial: Trial) -> dict[str, Any]:
    workload = trial.problem.workload
    packing = ours.build_packing(trial.problem) if workload.ragged else None
    band = {"causal": workload.causal, "window": workload.sides}
    return {"packing": packing, "mask": trial.mask, "dropout": workload.dropout, **band}


def _backends(device: torch.device) -> list[str]:
    allowed = routing.active_filter("attention")
    return [
        backend.name
        for backend in platform_for(device).backends
        if "attention" in backend.operations and not (allowed.excludes(backend.name) or backend.by_name_only(device))
    ]


def _ranking(times: dict[str, float], usual: str | None) -> list[str]:
    return sorted(times, key=lambda name: times[name] / (MARGIN if name == usual else 1))
