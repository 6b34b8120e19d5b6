"""The group that shares a sequence, and the check that its ranks make the same call."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from anyattn.compat.scopes import never_traced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Ranks(NamedTuple):
    group: Any
    rank: int
    size: int

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        """group: a process group, a device mesh with one dimension, or None for every process."""
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("anyattn.distributed needs torch.distributed.init_process_group to have been called")
        if group is None:
            group = dist.group.WORLD
        elif isinstance(group, dist.DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"group must be one dimension of a mesh, such as mesh['cp'], got {group.ndim} of them")
            group = group.get_group()
        elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group must include this process, rank {dist.get_rank()}")
        elif not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group, a device mesh or None, got {type(group).__name__}")
        return cls(group, group.rank(), group.size())

    def peer(self, offset: int) -> int:
        """The global rank `offset` places on in the group."""
        return dist.get_global_rank(self.group, (self.rank + offset) % self.size)


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """As `torch.compiler.disable`, but an eager call does not import the compiler, nor Triton with it."""
    disabled = never_traced(function)

    @functools.wraps(function)
    def choose(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **options)

    return choose


def digest(value: Any) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")


@contextlib.contextmanager
def agreement(ranks: Ranks, check: bool) -> Iterator[dict[str, Any]]:
    """Runs a block that checks arguments and records facts. Every rank raises if one's block does or facts differ."""
    facts: dict[str, Any] = {}
    if not check or ranks.size == 1:
        yield facts
        return
    try:
        yield facts
    except Exception as error:
        _compare(ranks, f"{type(error).__name__}: {error}")
        raise
    if reports := _compare(ranks, facts):
        raise ValueError(_disagreement(reports))


def _compare(ranks: Ranks, report: dict[str, Any] | str) -> list[Any]:
    """Every rank's facts or error, or nothing if they are all the same."""
    devices = [entry.split(":")[0] for entry in dist.get_backend_config(ranks.group).split(",")]
    own = torch.tensor([digest(report)], device="cpu" if "cpu" in devices else devices[0])
    everyone = own.new_empty((ranks.size, 1))
    dist.all_gather(list(everyone), own, ranks.group)
    if len(set(everyone.flatten().tolist())) == 1:
        return []
    reports = [None] * ranks.size
    dist.all_gather_object(reports, report, ranks.group)
    return reports


def _disagreement(reports: list[Any]) -> str:
    if failed := [f"\n  rank {rank}: {report}" for rank, report in enumerate(reports) if isinstance(report, str)]:
        return "another rank of the group cannot make this call:" + "".join(failed)
    lines = []
    for name in reports[0]:
        holders: dict[str, list[int]] = {}
        for rank, facts in enumerate(reports):
            holders.setdefault(str(facts.get(name)), []).append(rank)
        if len(holders) > 1:
            lines.append(f"\n  {name}: " + ", ".join(f"{value} on ranks {who}" for value, who in holders.items()))
    return "the ranks of the group must make the same call, but they differ in" + "".join(lines)
