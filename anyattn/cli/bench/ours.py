"""anyattn as a contender: the public functions, with default settings unless a backend is named."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import anyattn as aa
from anyattn.cli.bench import peers
from anyattn.cli.bench.problem import Contender, Problem, unchanged
from anyattn.cli.bench.workloads import BLOCK
from anyattn.core import settings
from anyattn.dispatch import routing


def build_packing(problem: Problem) -> aa.Packing:
    if problem.workload.layout == "grouped":
        packing = aa.Packing.from_groups([problem.workload.seqlen] * len(problem.responses), problem.responses)
    else:
        packing = aa.Packing.from_lengths(problem.lengths)
    return packing.to(problem.device)


def packed_attention(problem: Problem, packing: aa.Packing, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
    workload = problem.workload
    return aa.attention(
        q,
        k,
        v,
        packing=packing,
        causal=workload.causal,
        window=(workload.window - 1, 0) if workload.window else None,
        softcap=workload.softcap or None,
        sinks=sinks[0] if sinks else None,
        dropout=workload.dropout,
        deterministic=workload.deterministic,
    )


def contender(problem: Problem) -> Contender:
    workload = problem.workload
    if workload.ragged:
        packing = build_packing(problem)
        return Contender(lambda *inputs: packed_attention(problem, packing, *inputs), lambda x: x[0], lambda x: x[None])
    if workload.layout == "neighborhood":
        return Contender(
            lambda q, k, v: aa.neighborhood_attention(q, k, v, workload.neighbors),
            lambda x: x.unflatten(1, workload.grid),
            lambda x: x.flatten(1, -3),
        )
    if workload.layout == "blocks":
        blocks = aa.BlockMask(problem.block_grid[None, None], BLOCK)
        return Contender(lambda q, k, v: aa.attention(q, k, v, block_mask=blocks), unchanged, unchanged)
    return peers.through_sdpa(problem, aa.sdpa)


@contextlib.contextmanager
def served_by() -> Iterator[list[str]]:
    """Collects the names of the backends that serve the calls made inside, from the routing log."""
    names: list[str] = []

    def note(record: Any) -> bool:
        if record.msg.startswith("%s serves") and record.args[0] not in names:
            names.append(record.args[0])
        return record.levelno >= shown

    log = settings.logger()
    level, shown = log.level, log.getEffectiveLevel()
    routing.decisions.clear()
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield names
    finally:
        log.removeFilter(note)
        log.setLevel(level)
