"""A workload's tensors and visibility rule, which every contender and the check share."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyattn.cli.bench.workloads import BLOCK, Workload

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]
Layout = Callable[[Tensor], Tensor]


class Contender(NamedTuple):
    """One implementation of a problem. Only `attend` is timed."""

    attend: Callable[..., Tensor]  # takes arranged q, k and v, then the problem's learned tensors
    arrange: Layout  # from [B, S, H, D] to its own layout
    restore: Layout  # and back


def unchanged(x: Tensor) -> Tensor:
    return x


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


class Problem:
    """q, k and v are `[B, S, H, D]`; a ragged batch is one row. `learned` holds the bias or the sinks."""

    def __init__(self, workload: Workload, seed: int, device: torch.device) -> None:
        self.workload, self.seed, self.device = workload, seed, device
        self.dtype = torch.float32 if device.type == "cpu" else getattr(torch, workload.dtype)
        self.lengths = workload.lengths(seed)
        if workload.layout == "grouped":
            size = workload.group
            self.responses = [self.lengths[start : start + size] for start in range(0, len(self.lengths), size)]
            self.lengths = [length for group in self.responses for length in (workload.seqlen, *group)]
        row_length = workload.seqlen or self.lengths[0]
        self.rows, self.q_length = (1, sum(self.lengths)) if workload.ragged else (workload.batch, row_length)
        self.k_length = workload.kv_seqlen or self.q_length

        torch.manual_seed(seed)
        randn = functools.partial(torch.randn, device=device, dtype=self.dtype)
        self.q = randn(self.rows, self.q_length, workload.heads, workload.head_dim)
        self.k = randn(self.rows, self.k_length, workload.kv_heads, workload.head_dim)
        self.v = randn(*self.k.shape[:-1], workload.value_dim or workload.head_dim)
        self.slopes = 2 ** (-8 * self.arange(1, workload.heads + 1) / workload.heads) if workload.alibi else None
        self.learned = [randn(1, workload.heads, self.q_length, self.k_length)] if workload.bias else []
        self.learned += [randn(workload.heads, dtype=torch.float32)] if workload.sinks else []

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def offsets(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)

    @functools.cached_property
    def block_grid(self) -> Tensor:
        """bool `[blocks, blocks]`: each query block keeps its own key block and a random few."""
        count = math.ceil(self.q_length / BLOCK)
        scores = torch.rand(count, count, generator=torch.Generator().manual_seed(self.seed)).fill_diagonal_(1)
        kept = scores.topk(math.ceil(count * self.workload.density)).indices
        return torch.zeros(count, count, dtype=torch.bool).scatter(1, kept, True).to(self.device)

    @functools.cached_property
    def image_ids(self) -> Tensor:
        """int32 `[T]`: each token's image, or -1 for text. Images start off the tiles' edges, as real ones do."""
        runs = torch.cat([(torch.arange(length) + 100) // self.workload.span for length in self.lengths])
        return torch.where(runs % 2 == 1, runs, -1).to(self.device, torch.int32)

    @functools.cached_property
    def rule(self) -> Rule | None:
        """`(row, query, key) -> visible` on index tensors that broadcast, or None if every key is."""
        workload = self.workload
        if workload.ragged:
            return self._ragged_rule()
        if workload.layout == "neighborhood":
            return neighborhood_rule(workload.grid, workload.neighbors)
        if workload.layout == "blocks":
            grid = self.block_grid
            return lambda row, query, key: grid[query // BLOCK, key // BLOCK]
        if workload.layout == "diffusion":
            return diffusion_rule(self.q_length // 2, workload.span)
        if workload.layout == "dense":
            band = band_rule(workload)
            return (lambda row, query, key: band(query, key)) if workload.causal or workload.window else None
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=self.device)
        padding = self.k_length - lengths
        if workload.causal:
            return lambda row, query, key: (key >= padding[row]) & (key <= query)
        return lambda row, query, key: key < lengths[row]

    def mask(self, queries: Tensor | None = None) -> Tensor | None:
        """The rule as bool `[B or 1, 1, queries or 1, Sk]`, for all queries or for those `[B or 1, queries]`."""
        if self.rule is None:
            return None
        queries = self.arange(self.q_length)[None] if queries is None else queries
        return self.rule(
            self.arange(self.rows).view(-1, 1, 1, 1), queries[:, None, :, None], self.arange(self.k_length)
        )

    def _ragged_rule(self) -> Rule:
        workload, band = self.workload, band_rule(self.workload)
        sequence = torch.repeat_interleave(torch.tensor(self.lengths)).to(self.device, torch.int32)
        if workload.layout == "grouped":
            prompt = sequence - sequence % (workload.group + 1)
            return lambda row, query, key: (
                (key <= query) & ((sequence[key] == sequence[query]) | (sequence[key] == prompt[query]))
            )
        if workload.layout == "tree":
            sees = torch.eye(len(self.lengths), dtype=torch.bool)
            for segment, parent in enumerate(workload.parents()[1:], 1):
                sees[segment] |= sees[parent]
            # In depth-first order, a segment's descendants follow it.
            last = (torch.arange(len(sees)) + sees.sum(0) - 1).to(self.device, torch.int32)[sequence]
            return lambda row, query, key: (key <= query) & (sequence[query] <= last[key])
        if workload.layout == "spans":
            image = self.image_ids
            return lambda row, query, key: (
                (sequence[query] == sequence[key])
                & ((key <= query) | ((image[key] >= 0) & (image[key] == image[query])))
            )
        if workload.causal or workload.window:
            return lambda row, query, key: (sequence[query] == sequence[key]) & band(query, key)
        return lambda row, query, key: sequence[query] == sequence[key]


def band_rule(workload: Workload) -> Callable[[Tensor, Tensor], Tensor]:
    """`(query, key) -> visible` for a workload that is causal, has a window, or both."""
    if workload.sides is None:
        return lambda query, key: key <= query
    left, right = workload.sides
    return lambda query, key: (key >= query - left) & (key <= query + right)


def diffusion_rule(length: int, block: int) -> Rule:
    def rule(row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        own, other = query % length // block, key % length // block
        is_clean, same_copy = key >= length, (query >= length) == (key >= length)
        return (is_clean & (other < own)) | (same_copy & (other == own))

    return rule


def alibi_bias(slopes: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return -slopes * (query - key).abs()


def neighborhood_rule(grid: tuple[int, ...], neighbors: tuple[int, ...]) -> Rule:
    axes = tuple((math.prod(grid[axis + 1 :]), grid[axis], neighbors[axis]) for axis in range(len(grid)))

    def rule(row: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = query >= 0
        for step, size, window in axes:
            start = (query // step % size - window // 2).clamp(0, size - window)
            place = key // step % size
            visible = visible & (place >= start) & (place < start + window)
        return visible

    return rule
