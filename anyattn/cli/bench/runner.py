"""Checks and times rows, in this process or in several. A contender's failure is a result like any other."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import anyattn as aa
from anyattn.cli.bench import timing
from anyattn.cli.bench.rows import OURS, Row

Figures = dict[str, Any]


def run(
    rows: Sequence[Row], backend: str | None, jobs: int, timeout: float
) -> Iterator[tuple[Row, dict[str, Figures]]]:
    """Each row with its contenders' figures, as soon as it is timed.

    With several jobs, worker processes first check, and so compile, everything side by side. Then each contender is
    timed alone, by the worker that compiled it: cuDNN and Dynamo keep much of their work only in memory.
    """
    if jobs == 1:
        _checked.cache_clear()
        for row in rows:
            yield row, {contender: _measure(row, contender, backend) for contender in row.contenders}
        return
    tasks: dict[tuple[str, str], list[Row]] = {}  # the seeds of one row share their compiled kernels
    for row in rows:
        for contender in row.contenders:
            tasks.setdefault((row.name, contender), []).append(row)
    workers = [_Worker(timeout) for _ in range(min(jobs, len(tasks)))]
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def warm(task: tuple[str, str]) -> tuple[_Worker, Figures]:
        worker = idle.get()
        outcome = worker.call(_warm, tasks[task], task[1], backend)
        idle.put(worker)
        return worker, outcome

    slowest_first = sorted(tasks, key=lambda task: {"flex": 0, "fa4": 1, OURS: 2}.get(task[1], 3))
    try:
        with concurrent.futures.ThreadPoolExecutor(len(workers)) as threads:
            warmed = dict(zip(slowest_first, threads.map(warm, slowest_first)))
        for row in rows:
            results = {}
            for contender in row.contenders:
                worker, failure = warmed[row.name, contender]
                results[contender] = failure or worker.call(_measure, row, contender, backend)
            yield row, results
        for worker in workers:
            worker.finish()
    finally:
        for worker in workers:
            worker.kill()


class _Worker:
    """A process, which is replaced once it crashes, hangs or loses its device."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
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
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@functools.cache
def _checked(row: Row, contender: str, device: torch.device) -> Figures:
    try:
        return row.check(contender, device)
    except torch.OutOfMemoryError:
        raise  # and so is not remembered: other workers may have held the memory
    except Exception as error:
        return _failure(error)


def _warm(rows: list[Row], contender: str, backend: str | None) -> Figures:
    for row in rows:
        with _device(backend) as device, contextlib.suppress(torch.OutOfMemoryError):
            _checked(row, contender, device)
    return {}


def _measure(row: Row, contender: str, backend: str | None) -> Figures:
    with _device(backend) as device:
        try:
            figures = _checked(row, contender, device)
            return figures if "error" in figures else figures | row.time(contender, device)
        except Exception as error:
            return _failure(error)
