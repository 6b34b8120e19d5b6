"""A row in which every contender takes the same inputs, and anyattn's result is checked against its peer's."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.cli.bench import ours, timing
from anyattn.cli.bench.check import TOLERANCE, require_close
from anyattn.cli.bench.rows import OURS


class Task(NamedTuple):
    """Both functions map `inputs` to one tensor. Inputs that require a gradient get it."""

    inputs: list[Tensor]
    ours: Callable[..., Tensor]
    peer: Callable[..., Tensor]
    context: Callable[[], Any] = contextlib.nullcontext  # in force while `ours` runs
    slack: float = 1  # the factor on the tolerance, where the peer rounds more than a fused kernel does


@dataclass(frozen=True)
class Case:
    name: str
    seed: int
    peer: str
    build: Callable[..., Task]  # takes the device, then `arguments`
    arguments: tuple[Any, ...]
    counts_host = True

    @property
    def contenders(self) -> tuple[str, ...]:
        return OURS, self.peer

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        task = self._task(device)
        expected = self._results(task.peer, task.inputs)
        if contender != OURS:
            return {}
        with task.context(), ours.served_by() as backends:
            results = self._results(task.ours, task.inputs)
        for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            tolerance = task.slack * max(TOLERANCE.get(x.dtype, 0) for x in (wanted, *task.inputs))
            exact = not wanted.is_floating_point()
            require_close(f"gradient {index}" if index else "the result", got, wanted, 0 if exact else tolerance)
        return {"backend": "+".join(backends)}

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        task = self._task(device)
        with task.context() if contender == OURS else contextlib.nullcontext():
            return timing.time_passes(task.ours if contender == OURS else task.peer, task.inputs, timing.wall_ms)

    def _task(self, device: torch.device) -> Task:
        torch.manual_seed(self.seed)
        return self.build(device, *self.arguments)

    def _results(self, function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        out, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
        if not leaves:
            return [out]
        torch.manual_seed(self.seed + 1)
        grad = torch.randn(out.shape, dtype=out.dtype, device=out.device)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def random(device: torch.device, *shape: int, grad: bool = True) -> Tensor:
    """In the dtype that the device trains in."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=grad)


def padding_mask(device: torch.device, rows: int, length: int) -> Tensor:
    """int64 `[rows, length]`, right-padded, with lengths uniform between an eighth and the whole."""
    lengths = torch.randint(length // 8, length + 1, (rows, 1))
    return (torch.arange(length) < lengths).long().to(device)


def heads_first(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """A function on `[B, H, S, D]`, as one on `[B, S, H, D]`."""
    bound = functools.partial(function, **options)
    return lambda q, k, v, *rest: bound(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *rest).transpose(1, 2)
