"""The attention workloads that the speed figures are stated on."""

import dataclasses
import math
import random
from dataclasses import dataclass

BLOCK = 128  # of the block-sparse workload, and of flex attention's masks


def draw_length(rng: random.Random, median: int, longest: int) -> int:
    """Log-normal, as the lengths of real text are."""
    return max(4, min(longest, round(rng.lognormvariate(math.log(median), 0.8))))


@dataclass(frozen=True)
class Workload:
    name: str
    layout: str  # dense, packed, masked, padded, grouped, tree, spans, diffusion, neighborhood or blocks
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    batch: int = 0  # rows; grouped: prompts
    seqlen: int = 0  # row length; packed: longest sequence; grouped: prompt length
    kv_seqlen: int = 0  # cross attention, dense or padded
    tokens: int = 0  # packed: total tokens
    median: int = 0  # of the log-normal sequence (grouped: response) lengths
    group: int = 0  # grouped: responses per prompt; tree: children of each segment
    depth: int = 0  # tree: segments on a path, of which the first has `seqlen` tokens
    span: int = 0  # spans: tokens in an image; diffusion: in a block
    value_dim: int = 0  # if not the head size
    window: int = 0  # keys that a query sees on each open side, itself included; 0 is unlimited
    additive: bool = False  # the mask is a float tensor
    alibi: bool = False
    softcap: float = 0.0
    sinks: bool = False
    bias: bool = False  # a learned [1, heads, seqlen, seqlen] bias that needs its gradient
    dropout: float = 0.0
    deterministic: bool = False
    grid: tuple[int, ...] = ()  # neighborhood: the token axes
    neighbors: tuple[int, ...] = ()  # neighborhood: the window on each axis
    density: float = 0.0  # blocks: the share of key blocks that a query block sees
    dtype: str = "bfloat16"  # on an accelerator

    @property
    def ragged(self) -> bool:
        """Whether the sequences share one token axis."""
        return self.layout in ("packed", "grouped", "tree", "spans")

    @property
    def sides(self) -> tuple[int, int] | None:
        """The window as `(left, right)`."""
        return (self.window - 1, 0 if self.causal else self.window - 1) if self.window else None

    def lengths(self, seed: int = 0) -> list[int]:
        """One batch. Another seed gives another of the same kind, so that nothing can be tuned to one draw."""
        rng = random.Random(f"{self.name}/{seed}")

        def draw() -> int:
            return draw_length(rng, self.median, self.kv_seqlen or self.seqlen)

        if self.layout == "masked":
            return [self.seqlen] + [draw() for _ in range(self.batch - 1)]
        if self.layout == "padded":  # the keys' lengths
            return [draw() for _ in range(self.batch)]
        if self.layout == "grouped":
            return [draw() for _ in range(self.batch * self.group)]
        if self.layout == "tree":
            drawn = [draw() for _ in self.parents()[1:]]
            return [self.seqlen, *(max(1, length * (self.tokens - self.seqlen) // sum(drawn)) for length in drawn)]
        if self.layout not in ("packed", "spans"):
            return [math.prod(self.grid) if self.grid else self.seqlen] * self.batch
        lengths: list[int] = []
        while sum(lengths) < self.tokens:
            lengths.append(min(draw(), self.tokens - sum(lengths)))
        return lengths

    def parents(self) -> list[int]:
        """Of a tree's segments, in depth-first order."""
        parents: list[int] = []

        def grow(parent: int, depth: int) -> None:
            own = len(parents)
            parents.append(parent)
            for _ in range(self.group if depth > 1 else 0):
                grow(own, depth - 1)

        grow(-1, self.depth)
        return parents

    def shrunk(self, tokens: int) -> "Workload":
        """The same kind of batch at about `tokens`; large models also lose three quarters of their heads."""
        large = (self.head_dim >= 128 or self.heads != self.kv_heads) and self.kv_heads % 4 == 0
        small = dataclasses.replace(self, heads=self.heads // 4, kv_heads=self.kv_heads // 4) if large else self
        if self.layout in ("packed", "spans"):
            return dataclasses.replace(small, tokens=tokens)
        if self.layout == "tree":
            return dataclasses.replace(small, tokens=tokens, seqlen=tokens // 8)
        if self.layout == "grouped":
            return dataclasses.replace(small, batch=1, seqlen=tokens // 2, median=max(4, tokens // 20))
        if self.grid:
            grid = list(self.grid)
            while math.prod(grid) > tokens:
                grid[grid.index(max(grid))] //= 2
            neighbors = tuple(map(min, self.neighbors, grid))
            return dataclasses.replace(small, batch=1, grid=tuple(grid), neighbors=neighbors)
        seqlen = min(self.seqlen, tokens // 2 if self.layout in ("masked", "padded") else tokens)
        median = self.median if self.kv_seqlen else max(1, self.median * seqlen // self.seqlen)
        return dataclasses.replace(small, batch=tokens // seqlen, seqlen=seqlen, median=median)


# fmt: off
HEADLINE = [
    Workload("llm-dense", "dense", 32, 8, 128, True, batch=2, seqlen=8192),
    Workload("dit-dense", "dense", 24, 24, 128, False, batch=2, seqlen=4608),
    Workload("vit-dense", "dense", 12, 12, 64, False, batch=256, seqlen=197),
    Workload("unet-cross", "dense", 10, 10, 64, False, batch=16, seqlen=4096, kv_seqlen=77),
    Workload("t5-bias", "dense", 12, 12, 64, False, batch=32, seqlen=512, bias=True),
    Workload("sft-packed", "packed", 32, 8, 128, True, tokens=32768, median=500, seqlen=8192),
    Workload("rl-packed", "packed", 28, 4, 128, True, tokens=32768, median=3000, seqlen=16384),
    Workload("sft-deterministic", "packed", 32, 8, 128, True, tokens=32768, median=500, seqlen=8192,
             deterministic=True),
    Workload("encoder-short", "packed", 12, 12, 64, False, tokens=65536, median=32, seqlen=512),
    Workload("encoder-dropout", "packed", 12, 12, 64, False, tokens=65536, median=128, seqlen=512, dropout=0.1),
    Workload("window-sinks", "packed", 64, 8, 64, True, tokens=32768, median=2000, seqlen=16384, window=128,
             sinks=True),
    Workload("softcap-256", "packed", 16, 8, 256, True, tokens=16384, median=2000, seqlen=8192, window=4096,
             softcap=50.0),
    # A [batch, 1, seqlen, seqlen] bool mask: causal, left-padded.
    Workload("llm-masked", "masked", 32, 8, 128, True, batch=16, seqlen=2048, median=700),
    # A [batch, 1, 1, seqlen] bool mask: keys right-padded, every query row computed.
    Workload("encoder-masked", "masked", 12, 12, 64, False, batch=128, seqlen=512, median=128),
    # Each response attends to its own prompt and, causally, to itself.
    Workload("grpo-prefix", "grouped", 28, 4, 128, True, batch=2, seqlen=4096, group=8, median=400),
]
STRUCTURED = [
    Workload("neighborhood-2d", "neighborhood", 16, 16, 64, False, batch=8, grid=(64, 64), neighbors=(13, 13)),
    Workload("neighborhood-3d", "neighborhood", 16, 16, 64, False, batch=2, grid=(16, 32, 32), neighbors=(5, 9, 9)),
    Workload("block-sparse", "blocks", 12, 12, 128, False, batch=1, seqlen=32768, density=0.25),
    # Gemma 3 27B: causal, but each image's tokens see each other. Every other run of 256 tokens is an image.
    Workload("image-spans", "spans", 32, 16, 128, False, tokens=32768, median=2000, seqlen=8192, span=256),
    Workload("rollout-tree", "tree", 28, 4, 128, True, tokens=32768, median=400, seqlen=4096, group=4, depth=4),
    # A noisy and a clean copy of 4,096 tokens.
    Workload("block-diffusion", "diffusion", 32, 8, 128, False, batch=4, seqlen=8192, span=32),
]
# fmt: on


def _sweep_point(length: int, head_dim: int, causal: bool, half: str) -> Workload:
    sequences = max(1, min(2**18 // length, 2**31 // length**2))  # enough to fill a GPU, and no more
    heads = min(sequences, 12)
    name = f"s{length}-d{head_dim}-{half}-{'causal' if causal else 'full'}"
    return Workload(name, "dense", heads, heads, head_dim, causal, batch=sequences // heads, seqlen=length, dtype=half)


SWEEP = [
    _sweep_point(length, head_dim, (i + j) % 2 == 1, "float16" if i % 2 else "bfloat16")
    for i, length in enumerate((128, 333, 1000, 3072, 12000, 65536))
    for j, head_dim in enumerate((40, 64, 80, 96, 128, 192, 256))
]
