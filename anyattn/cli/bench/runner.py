"""Checks and times rows, in this process or in several. A contender's failure is a result like any other."""

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import queue
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import anyattn as aa
from anyattn.cli.bench import timing
from anyattn.cli.bench.rows import OURS, Row

Figures = dict[str, Any]
Heat = tuple[str, ...]  # contenders that one process times

_MOST_ROUNDS, _ROUNDS_SECONDS = 9, 0.7
_COMPILE_ORDER = {"flex": 0, "flex-flash": 0, "ffpa": 0, "ffpa-cute": 0, "fa4": 1, OURS: 2}


def run(
    rows: Sequence[Row], backend: str | None, jobs: int, timeout: float
) -> Iterator[tuple[Row, dict[str, Figures]]]:
    """Each row with its contenders' figures, as soon as it is timed.

    With several jobs, worker processes first check, and so compile, everything side by side. Then each heat is
    timed alone, by the worker that compiled it: cuDNN and Dynamo keep much of their work only in memory.
    """
    if jobs == 1:
        _checked.cache_clear()
        for row in rows:
            yield row, {name: one for heat in _heats(row) for name, one in _measure(row, heat, backend).items()}
        return
    tasks: dict[tuple[str, Heat], list[Row]] = {}  # the seeds of one row share their compiled kernels
    for row in rows:
        for heat in _heats(row):
            tasks.setdefault((row.name, heat), []).append(row)
    workers = [_Worker(timeout) for _ in range(min(jobs, len(tasks)))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm(task: tuple[str, Heat]) -> tuple[_Worker, Figures]:
        worker = idle.get()
        outcome = worker.call(_warm, tasks[task], task[1], backend)
        idle.put(worker)
        return worker, outcome

    slowest_first = sorted(tasks, key=lambda task: _COMPILE_ORDER.get(task[1][0], 3))
    try:
        with concurrent.futures.ThreadPoolExecutor(len(workers)) as threads:
            warmed = dict(zip(slowest_first, threads.map(warm, slowest_first)))
        for row in rows:
            results: dict[str, Figures] = {}
            for heat in _heats(row):
                worker, failure = warmed[row.name, heat]
                outcome = failure or worker.call(_measure, row, heat, backend)
                results |= dict.fromkeys(heat, outcome) if "error" in outcome else outcome
            yield row, results
        for worker in workers:
            worker.finish()
    finally:
        for worker in workers:
            worker.kill()


def _heats(row: Row) -> list[Heat]:
    """Host time drifts, and differs between processes by more than between contenders, so those take turns in one."""
    return [row.contenders] if row.counts_host else [(contender,) for contender in row.contenders]


class _Worker:
    """A process, which is replaced once it crashes, hangs or loses its device."""

    def __init__(self, timeout: float) -> None:
        self.timeout = min(timeout, threading.TIMEOUT_MAX)
        self.process: tuple[concurrent.futures.ProcessPoolExecutor, int] | None = None

    def call(self, function: Callable[..., Figures], *arguments: Any) -> Figures:
        try:
            if self.process is None:
                pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self.process = pool, pool.submit(_start_worker).result()
            return self.process[0].submit(function, *arguments).result(self.timeout)
        except concurrent.futures.TimeoutError:
            failure = {"error": f"no result within {self.timeout:g} s"}
        except Exception as error:
            failure = _failure(error)
        self.kill()
        return failure

    def finish(self) -> None:
        if self.process is not None:
            self.process[0].shutdown(wait=False)
            self.process = None

    def kill(self) -> None:
        for child in multiprocessing.active_children():
            if self.process is not None and child.pid == self.process[1]:
                child.terminate()
        self.finish()


def _start_worker() -> int:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers are the parallelism
    return os.getpid()


def _failure(error: Exception) -> Figures:
    return {"error": f"{type(error).__name__}: {str(error).strip()[:2000]}"}


@contextlib.contextmanager
def _device(backend: str | None) -> Iterator[torch.device]:
    device = aa.current_platform().device
    with aa.use_backends(backend) if backend else contextlib.nullcontext():
        yield device
    timing.synchronize(device)  # raises if a kernel has broken this process's device
    aa.current_platform().empty_cache()


@functools.cache
def _checked(row: Row, contender: str, device: torch.device) -> Figures:
    try:
        return row.check(contender, device)
    except torch.OutOfMemoryError:
        raise  # and so is not remembered: other workers may have held the memory
    except Exception as error:
        return _failure(error)


def _warm(rows: list[Row], heat: Heat, backend: str | None) -> Figures:
    for row, contender in itertools.product(rows, heat):
        with _device(backend) as device, contextlib.suppress(torch.OutOfMemoryError):
            _checked(row, contender, device)
    return {}


def _measure(row: Row, heat: Heat, backend: str | None) -> dict[str, Figures]:
    rounds: list[list[Figures]] = []
    _warm([row], heat, backend)
    with _device(backend) as device:
        began = time.monotonic()
        for _ in range(_MOST_ROUNDS if len(heat) > 1 else 1):
            rounds.append([_time(row, contender, device) for contender in heat])
            if time.monotonic() - began > _ROUNDS_SECONDS:
                break
    return {contender: _medians(own) for contender, own in zip(heat, zip(*rounds))}


def _time(row: Row, contender: str, device: torch.device) -> Figures:
    try:
        figures = _checked(row, contender, device)
        return figures if "error" in figures else figures | row.time(contender, device)
    except Exception as error:
        return _failure(error)


def _medians(rounds: Sequence[Figures]) -> Figures:
    if failed := [one for one in rounds if "error" in one]:
        return failed[0]
    return {
        name: statistics.median(one[name] for one in rounds) if isinstance(first, float) else first
        for name, first in rounds[0].items()
    }
