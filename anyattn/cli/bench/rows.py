"""A row of results: one task, done by anyattn and by its peers."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from anyattn.cli.bench import ours, timing
from anyattn.cli.bench.check import check
from anyattn.cli.bench.peers import PEERS
from anyattn.cli.bench.problem import Contender, Problem
from anyattn.cli.bench.workloads import Workload

OURS = "anyattn"


class Row(Hashable, Protocol):
    """Rows pickle, so that a worker process can take one."""

    @property
    def name(self) -> str: ...

    @property
    def seed(self) -> int: ...

    @property
    def contenders(self) -> tuple[str, ...]: ...

    @property
    def counts_host(self) -> bool:
        """Whether its times include the host's."""

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        """Runs it, which also compiles it, and raises if the result is wrong. Returns what it learned on the way."""

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        """Its figures. Nothing else uses the device meanwhile."""


@dataclass(frozen=True)
class WorkloadRow:
    workload: Workload
    seed: int
    contenders: tuple[str, ...]
    label: str = ""
    timer: timing.Timer = timing.device_ms

    @property
    def name(self) -> str:
        return self.label or self.workload.name

    @property
    def counts_host(self) -> bool:
        return self.timer is not timing.device_ms

    def check(self, contender: str, device: torch.device) -> dict[str, Any]:
        with ours.served_by() as backends:
            check(*self._build(contender, device))
        # No backend is chosen when `sdpa` leaves a call to torch's own function.
        return {"backend": "+".join(backends) or "torch"} if contender == OURS else {}

    def time(self, contender: str, device: torch.device) -> dict[str, Any]:
        problem, built = self._build(contender, device)
        inputs = [*map(built.arrange, (problem.q, problem.k, problem.v)), *problem.learned]
        inputs = [x.detach().requires_grad_() for x in inputs]
        figures = timing.time_passes(built.attend, inputs, self.timer)
        if contender == OURS and self.workload.ragged:
            figures["packing"] = _packing_ms(problem, built, inputs)
        return figures

    def _build(self, contender: str, device: torch.device) -> tuple[Problem, Contender]:
        problem = Problem(self.workload, self.seed, device)
        return problem, (ours.contender if contender == OURS else PEERS[contender].build)(problem)


def _packing_ms(problem: Problem, shared: Contender, inputs: list[torch.Tensor]) -> float:
    """What a batch pays once: building its Packing, and what the first layer's passes derive from it."""
    if problem.device.type == "cpu":  # the difference below would drown in the noise of the attention itself
        return timing.wall_ms(functools.partial(ours.build_packing, problem), problem.device)

    def fresh(*inputs: torch.Tensor) -> torch.Tensor:
        return ours.attention(problem, ours.build_packing(problem), *inputs, mask=ours.range_mask(problem))

    first, later = (
        timing.wall_ms(functools.partial(_both_passes, attend, inputs), problem.device)
        for attend in (fresh, shared.attend)
    )
    return max(0.0, first - later)


def _both_passes(attend: Any, inputs: list[torch.Tensor]) -> object:
    out = attend(*inputs)
    return torch.autograd.grad(out, inputs, out.detach())
