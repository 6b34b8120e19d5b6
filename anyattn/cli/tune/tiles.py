"""Searches the portable kernels' tiles, one pass at a time, for each row of their table."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import anyattn as aa
from anyattn.cli.bench.timing import device_ms
from anyattn.cli.bench.workloads import Workload
from anyattn.cli.tune.trial import MARGIN, Outcome, Step, Trial, half_precision, using
from anyattn.core import settings
from anyattn.core.profile import Profile
from anyattn.dispatch import routing

if TYPE_CHECKING:  # the kernels' modules import Triton
    from anyattn.kernels.portable.tables import Tiling

_THREE_PASSES = "forward", "query", "keys"


class Row(NamedTuple):
    head_bytes: int
    call_class: str  # as in `tables.CLASSES`, or "other"
    workload: Workload
    parts: tuple[str, ...] = _THREE_PASSES  # the fields of its Tiling to search


def _llm(layout: str, size: int = 128, **fields: Any) -> Workload:
    return Workload("", layout, 2048 // size, 4, size, True, **fields)


def _encoder(layout: str, **fields: Any) -> Workload:
    return Workload("", layout, 12, 12, 64, False, **fields)


ROWS = (
    Row(256, "other", _llm("packed", tokens=16384, median=800, seqlen=8192)),
    Row(256, "dense", _llm("dense", batch=4, seqlen=4096)),
    Row(128, "other", _encoder("packed", tokens=32768, median=96, seqlen=512), (*_THREE_PASSES, "short")),
    Row(128, "dense", _encoder("dense", batch=64, seqlen=500)),
    Row(128, "dense", _encoder("dense", batch=8, seqlen=4096, kv_seqlen=77), ("few_keys",)),
    Row(256, "listed", _llm("masked", batch=8, seqlen=2048, median=700)),
    Row(128, "listed", _encoder("masked", batch=64, seqlen=512, median=128)),
    Row(256, "ranges", _llm("grouped", batch=2, seqlen=2048, group=8, median=400)),
    Row(512, "other", _llm("packed", 256, tokens=16384, median=1500, seqlen=8192)),
    Row(512, "dense", _llm("dense", 256, batch=4, seqlen=4096)),
    Row(128, "bias", _encoder("dense", batch=16, seqlen=512, bias=True)),
)


class Compilers(contextlib.ExitStack):
    """Processes that fill Triton's cache on disk side by side. They start at first need."""

    def __init__(self, device: torch.device, jobs: int) -> None:
        super().__init__()
        self.device, self.jobs = device, jobs

    @functools.cached_property
    def pool(self) -> concurrent.futures.Executor:
        pool = concurrent.futures.ProcessPoolExecutor(
            self.jobs, multiprocessing.get_context("spawn"), _start, (self.device,)
        )
        self.callback(pool.shutdown, cancel_futures=True)
        concurrent.futures.wait([pool.submit(os.getpid) for _ in range(self.jobs)])
        return pool

    def survivors(self, row: Row, candidates: Sequence["Tiling"], deadline: float) -> list["Tiling"]:
        """Those that compile and run in time."""
        seconds = max(0, deadline - time.monotonic())  # the processes' start is not taken from these
        futures = [self.pool.submit(_runs, row, one, self.device) for one in candidates]
        concurrent.futures.wait(futures, seconds)
        # What has started is waited for, since it would share the device with the timings.
        started = [(one, future) for one, future in zip(candidates, futures) if not future.cancel()]
        if any([future.exception() for _, future in started]):  # a fault spoils a process's device for good
            self.pool.shutdown()
            del self.pool
        return [one for one, future in started if future.exception() is None and future.result()]


def _start(device: torch.device) -> None:
    """Some candidates do not compile, and Triton prints the whole of such a kernel."""
    sys.stdout = io.StringIO()
    settings.logger().disabled = True
    aa.current_platform().set_device(device)


def _runs(row: Row, tiling: "Tiling", device: torch.device) -> bool:
    """No length is compiled into a kernel, so a small call builds those of any. Four rows can share a bias."""
    small = dataclasses.replace(row.workload, batch=min(row.workload.batch, 4), tokens=min(row.workload.tokens, 4096))
    trial = Trial(small, device, half_precision())
    with _using(row, tiling, device), contextlib.suppress(aa.BackendError):
        trial.both()
        aa.current_platform().synchronize()
        return True
    return False


def _using(row: Row, tiling: "Tiling", device: torch.device) -> contextlib.AbstractContextManager[None]:
    return using(device, _profile(row, tiling), "triton")


def _profile(row: Row, tiling: "Tiling") -> Profile:
    from anyattn.kernels.portable import tables

    return Profile(tiles={tables.row_name(row.head_bytes, row.call_class): tables.to_json(tiling)})


def steps(device: torch.device, compilers: Compilers) -> Iterator[Step]:
    if device.type != "cuda" or routing.active_filter("attention").excludes("triton"):
        return
    for row in ROWS:
        probe = torch.empty(1, 1, 1, row.head_bytes // 2, dtype=torch.float16, device=device)
        if aa.explain(probe, probe, probe, backend="triton").backend:
            name = f"tiles: head {row.head_bytes // 2}, {row.parts[0] if len(row.parts) == 1 else row.call_class}"
            yield Step(name, functools.partial(search, row, device, compilers), weight=4 * len(row.parts))


def search(row: Row, device: torch.device, compilers: Compilers, measured: Profile, deadline: float) -> Outcome:
    """Each pass is a kernel of its own, so their candidates are timed apart and the winners joined."""
    from anyattn.kernels.launch import target
    from anyattn.kernels.portable import candidates, tables

    trial, found, faults = Trial(row.workload, device, half_precision()), target(device), []

    @functools.cache
    def milliseconds(tiling: "Tiling", training: bool) -> float:
        with _using(row, tiling, device), contextlib.suppress(aa.BackendError):
            return trial.time(device_ms, training)
        return math.inf

    @functools.cache
    def is_right(tiling: "Tiling") -> bool:
        with _using(row, tiling, device), contextlib.suppress(aa.BackendError):
            if fault := trial.fault():
                faults.append(f"{_described(tiling, row)} is disqualified: {fault}")
            return not fault
        return False

    def improved(base: "Tiling", values: dict[str, list[Any]], until: float) -> "Tiling":
        # The passes take turns, so that each gets some candidates if time runs out.
        order = sorted(((n, part) for part, own in values.items() for n in range(len(own))), key=lambda x: x[0])
        parts = {base._replace(**{part: values[part][n]}): part for n, part in order}
        survivors, winners = compilers.survivors(row, [one for one in parts if one != base], until), {}
        for part in values:
            training = part != "forward"
            own = sorted((one for one in survivors if parts[one] == part), key=lambda one: milliseconds(one, training))
            least = milliseconds(base, training) / math.sqrt(MARGIN) if is_right(base) else math.inf
            if best := next((one for one in own if milliseconds(one, training) < least and is_right(one)), None):
                winners[part] = getattr(best, part)
        joined = base._replace(**winners)
        return joined if is_right(joined) else base

    start = tables.tiling(found, row.head_bytes, row.call_class, measured)
    first = {part: [*candidates.first_round(found, row.head_bytes, part)] for part in row.parts}
    best = improved(start, first, (time.monotonic() + deadline) / 2)
    second = {part: [*candidates.second_round(found, row.head_bytes, best, part)] for part in row.parts}
    best = improved(best, second, deadline)
    before, after = (milliseconds(one, True) if is_right(one) else None for one in (start, best))
    if after is None or (before is not None and before < after * MARGIN):
        return Outcome(Profile(), before, before, "unchanged", tuple(faults))
    return Outcome(_profile(row, best), before, after, _described(best, row), tuple(faults))


def _described(tiling: "Tiling", row: Row) -> str:
    tiles = {part: tiling.keys[0] if part == "keys" else getattr(tiling, part) for part in row.parts}
    return ", ".join(f"{part} {tile.m}x{tile.n}" for part, tile in tiles.items() if tile)
