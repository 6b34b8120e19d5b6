"""The models and batches that whole steps are timed on. Weights are random, so nothing is downloaded."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyattn.cli.bench.workloads import draw_length

IGNORED = -100
Batch = dict[str, Any]


@dataclass(frozen=True)
class Training:
    name: str
    model_type: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    rows: int
    median: int  # of the log-normal row lengths
    longest: int
    steps: int

    @property
    def causal(self) -> bool:
        return self.model_type != "bert"

    def shrunk(self, tokens: int) -> "Training":
        """Two narrow layers, on a batch that is as much padding and has at most `tokens` slots."""
        rows = min(self.rows, 8)
        longest = min(self.longest, tokens // rows)
        sizes = {name: getattr(self, name) // 4 for name in ("width", "mlp_width", "heads", "kv_heads")}
        sizes |= {"rows": rows, "longest": longest, "median": max(4, self.median * longest // self.longest)}
        return dataclasses.replace(self, layers=2, vocabulary=self.vocabulary // 32, steps=3, **sizes)

    def model(self, device: torch.device, dtype: torch.dtype) -> Any:
        """On `sdpa`, in training mode, with the same weights every time."""
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

        grouped = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_dim} if self.causal else {}
        config = AutoConfig.for_model(
            self.model_type,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_attention_heads=self.heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=True,
            use_cache=False,
            **grouped,
        )
        torch.manual_seed(0)
        with device:
            auto = AutoModelForCausalLM if self.causal else AutoModelForMaskedLM
            return auto.from_config(config, attn_implementation="sdpa", dtype=dtype).train()

    def batches(self, seed: int) -> list[Batch]:
        """One for each step, on the host, right-padded to its longest row."""
        rng, generator = random.Random(f"{self.name}/{seed}"), torch.Generator().manual_seed(seed)
        drawn = ([draw_length(rng, self.median, self.longest) for _ in range(self.rows)] for _ in range(self.steps))
        return [self._batch(torch.tensor(lengths)[:, None], generator) for lengths in drawn]

    def _batch(self, lengths: Tensor, generator: torch.Generator) -> Batch:
        positions = torch.arange(int(lengths.max()))
        real = positions < lengths
        ids = torch.randint(1, self.vocabulary, real.shape, generator=generator) * real
        if self.causal:
            labelled = positions >= 0.4 * lengths
        else:
            labelled = (torch.rand(real.shape, generator=generator) < 0.15) | (positions == 1)  # never none
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~(labelled & real), IGNORED)}


# fmt: off
TRAININGS = [
    Training("qwen3-0.6b", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, rows=8, median=600, longest=2048, steps=8),
    Training("llama-3.2-1b", "llama", 16, 2048, 8192, 32, 8, 64, 128256, rows=8, median=600, longest=2048, steps=8),
    Training("bert-base", "bert", 12, 768, 3072, 12, 12, 64, 30522, rows=128, median=120, longest=512, steps=8),
    Training("bert-base-small", "bert", 12, 768, 3072, 12, 12, 64, 30522, rows=32, median=60, longest=256, steps=16),
]
# fmt: on
