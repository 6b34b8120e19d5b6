"""One candidate on one workload: checked against the formula, then timed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyattn as aa
from anyattn.cli.bench import ours
from anyattn.cli.bench.check import check
from anyattn.cli.bench.problem import Contender, Problem, unchanged
from anyattn.cli.bench.timing import Timer
from anyattn.cli.bench.workloads import Workload
from anyattn.core import profile
from anyattn.core.profile import Profile
from anyattn.dispatch import routing

MARGIN = 1.03  # a smaller gain may be noise, and changes nothing


class Outcome(NamedTuple):
    profile: Profile  # the entries that the step decides
    before: float | None  # milliseconds for a forward and a backward
    after: float | None
    choice: str
    rejected: tuple[str, ...] = ()  # each candidate that was wrong, and how


class Step(NamedTuple):
    name: str
    run: Callable[[Profile, float], Outcome]  # takes the profile so far, and a deadline by `time.monotonic`
    weight: float = 1  # its share of the time


@contextlib.contextmanager
def using(device: torch.device, candidate: Profile, backend: str | None = None) -> Iterator[None]:
    """With `backend`, no other serves."""
    with profile.trying(device, candidate), aa.use_backends(backend) if backend else contextlib.nullcontext():
        routing.start_afresh()
        try:
            yield
        finally:
            routing.start_afresh()


class Trial:
    def __init__(self, workload: Workload, device: torch.device, dtype: torch.dtype | None = None) -> None:
        self.problem = problem = Problem(workload, 0, device)
        if dtype is not None:
            problem.dtype, problem.q, problem.k, problem.v = (
                dtype,
                *(x.to(dtype) for x in (problem.q, problem.k, problem.v)),
            )
        self.mask = problem.mask() if workload.layout == "masked" else None
        self.contender = ours.contender(problem)
        if workload.layout in ("dense", "masked"):  # through `attention`, since `sdpa` may hand a call to torch
            self.contender = Contender(
                functools.partial(ours.attention, problem, None, mask=self.mask), unchanged, unchanged
            )
        tensors = *map(self.contender.arrange, (problem.q, problem.k, problem.v)), *problem.learned
        self.leaves = [x.detach().requires_grad_() for x in tensors]
        self.grad = torch.randn_like(self.leaves[0])

    def fault(self) -> str | None:
        """How the results are wrong, if they are. A refusal is raised."""
        try:
            check(self.problem, self.contender)
        except (aa.BackendError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.contender.attend(*self.leaves)

    def both(self) -> Any:
        return torch.autograd.grad(self.contender.attend(*self.leaves), self.leaves, self.grad)

    def time(self, timer: Timer, training: bool = True) -> float:
        return timer(self.both if training else self.forward, self.problem.device)


def half_precision() -> torch.dtype:
    return torch.bfloat16 if aa.current_platform().properties().bfloat16 else torch.float16
