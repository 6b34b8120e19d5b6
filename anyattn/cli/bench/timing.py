"""Timers. Each returns the median milliseconds of one call."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.devices import keep_gpu_busy

Step = Callable[[], object]
Timer = Callable[[Step, torch.device], float]
REPEATS = 15


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def wall_clock(device: torch.device) -> Callable[[], float]:
    """On one thread, processor time is the same measure without other programs' interference."""
    return time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter


def wall_ms(step: Step, device: torch.device) -> float:
    """What the caller waits for, syncs included. Slow steps repeat 3 times, and quick ones up to 200."""
    clock, module = wall_clock(device), torch.get_device_module(device)
    times: list[float] = []
    step()
    while len(times) < 3 or (len(times) < REPEATS and sum(times) < 1) or (len(times) < 200 and sum(times) < 0.02):
        module.synchronize()
        start = clock()
        step()
        module.synchronize()
        times.append(clock() - start)
    return 1e3 * statistics.median(times)


def host_ms(step: Step, device: torch.device) -> float:
    """What the host spends on launching, without waiting for the device."""
    times = []
    for _ in range(REPEATS):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(10):
            step()
        times.append((time.perf_counter() - start) / 10)
    synchronize(device)
    return 1e3 * statistics.median(times)


def device_ms(step: Step, device: torch.device) -> float:
    """Between device events, with the launch queue kept full and the cache flushed before each call."""
    if device.type not in ("cuda", "npu"):
        return wall_ms(step, device)
    module = torch.get_device_module(device)
    flush = torch.empty(128 << 20, dtype=torch.int8, device=device)
    events = [[module.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    step()
    synchronize(device)
    began = time.perf_counter()
    step()
    launching = time.perf_counter() - began
    synchronize(device)
    if device.type == "cuda":  # the device idles, at about 2 GHz, while the host fills its queue
        keep_gpu_busy(int(2e9 * min(0.1, 0.01 + 1.5 * REPEATS * launching)))
    for start, end in events:
        flush.zero_()
        start.record()
        step()
        end.record()
    synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in events)


def keeps_peak_memory(device: torch.device) -> bool:
    """Torch does not on a CPU or on Apple's GPUs."""
    return hasattr(torch.get_device_module(device), "reset_peak_memory_stats")


def peak_megabytes(step: Step, device: torch.device) -> float:
    """The most accelerator memory that a call holds beyond what existed before it, its results included."""
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    step()
    return (module.max_memory_allocated() - before) / 2**20


def time_passes(function: Callable[..., Tensor], inputs: Sequence[Tensor], timer: Timer) -> dict[str, Any]:
    """`forward`; and `both`, which adds the backward to every input that requires a gradient."""
    device, leaves = inputs[0].device, [x for x in inputs if x.requires_grad]
    figures = {"forward": timer(lambda: function(*inputs), device)}
    if leaves:
        grad = torch.randn_like(function(*inputs))

        def both() -> object:
            return torch.autograd.grad(function(*inputs), leaves, grad)

        figures["both"] = timer(both, device)
        if keeps_peak_memory(device):
            figures["megabytes"] = peak_megabytes(both, device)
    return figures
