"""anyattn as a contender: the public functions, with default settings unless a backend is named."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import anyattn as aa
from anyattn.cli.bench import peers
from anyattn.cli.bench.problem import Contender, Problem, unchanged
from anyattn.cli.bench.workloads import BLOCK
from anyattn.core import settings
from anyattn.dispatch import cache


def build_packing(problem: Problem) -> aa.Packing:
    if problem.workload.layout == "grouped":
        packing = aa.Packing.from_groups([problem.workload.seqlen] * len(problem.responses), problem.responses)
    elif problem.workload.layout == "tree":
        packing = aa.Packing.from_tree(problem.lengths, problem.workload.parents())
    else:
        packing = aa.Packing.from_lengths(problem.lengths)
    return packing.to(problem.device)


def range_mask(problem: Problem) -> aa.RangeMask | None:
    workload = problem.workload
    if workload.layout == "diffusion":
        return aa.RangeMask.block_diffusion(problem.q_length // 2, workload.span).to(problem.device)
    return aa.RangeMask.from_blocks(problem.image_ids) if workload.layout == "spans" else None


def attention(
    problem: Problem, packing: aa.Packing | None, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor, mask: Any = None
) -> Tensor:
    workload = problem.workload
    return aa.attention(
        q,
        k,
        v,
        packing=packing,
        causal=workload.causal,
        window=workload.sides,
        mask=mask,
        bias=learned[0] if workload.bias else None,
        alibi_slopes=problem.slopes,
        softcap=workload.softcap or None,
        sinks=learned[0] if workload.sinks else None,
        dropout=workload.dropout,
        deterministic=workload.deterministic,
    )


def contender(problem: Problem) -> Contender:
    workload = problem.workload
    if workload.ragged:
        packing = build_packing(problem)
        return Contender(
            functools.partial(attention, problem, packing, mask=range_mask(problem)), lambda x: x[0], lambda x: x[None]
        )
    if workload.layout == "neighborhood":
        return Contender(
            lambda q, k, v: aa.neighborhood_attention(q, k, v, workload.neighbors),
            lambda x: x.unflatten(1, workload.grid),
            lambda x: x.flatten(1, -3),
        )
    if workload.layout == "diffusion":
        return Contender(functools.partial(attention, problem, None, mask=range_mask(problem)), unchanged, unchanged)
    if workload.layout == "blocks":
        blocks = aa.BlockMask(problem.block_grid[None, None], BLOCK)
        return Contender(lambda q, k, v: aa.attention(q, k, v, block_mask=blocks), unchanged, unchanged)
    mask = None if workload.layout == "dense" else problem.mask()
    if workload.window or workload.softcap or workload.sinks or workload.alibi or (workload.bias and mask is not None):
        return Contender(functools.partial(attention, problem, None, mask=mask), unchanged, unchanged)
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
    cache.clear()
    log.setLevel(logging.DEBUG)
    log.addFilter(note)
    try:
        yield names
    finally:
        log.removeFilter(note)
        log.setLevel(level)
