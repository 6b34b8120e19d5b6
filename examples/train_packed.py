"""Trains one small Llama-shaped model twice on the same batches: padded on plain torch, then packed through anyattn.

The text is the docstrings of Python's standard library, one byte a token. The runs differ only in `packed_losses`,
which unpads the batch, attends with its Packing, and pads the losses again.
"""

import argparse
import ast
import copy
import random
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import anyattn as aa

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
IGNORED = -100  # the target at padding


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    kv_heads: int
    batch: int
    longest: int
    steps: int
    learning_rate: float


CPU = Size(width=128, layers=2, heads=4, kv_heads=2, batch=16, longest=512, steps=60, learning_rate=3e-3)
ACCELERATOR = Size(width=1024, layers=4, heads=8, kv_heads=4, batch=128, longest=1024, steps=30, learning_rate=2e-4)


class Batch(NamedTuple):
    """Right-padded to its own longest text; all `[B, S]`."""

    ids: Tensor
    targets: Tensor
    mask: Tensor


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, self.head_size = [size.heads, size.kv_heads, size.kv_heads], size.width // size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width, 1e-5), nn.RMSNorm(size.width, 1e-5)
        self.qkv = nn.Linear(size.width, sum(self.heads) * self.head_size, bias=False)
        self.out = nn.Linear(size.width, size.width, bias=False)
        self.gate_and_up = nn.Linear(size.width, 6 * size.width, bias=False)
        self.down = nn.Linear(3 * size.width, size.width, bias=False)

    def forward(self, x: Tensor, angles: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size)).split(self.heads, -2)
        x = x + self.out(attend(rotate(q, angles), rotate(k, angles), v).flatten(-2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    """Its token axes are `[B, S]` or `[T]`: only `attend` needs to know which."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, size.width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
        self.head = nn.Sequential(nn.RMSNorm(size.width, 1e-5), nn.Linear(size.width, 256, bias=False))
        head_size = size.width // size.heads
        self.register_buffer("frequencies", 10000 ** -(torch.arange(0, head_size, 2) / head_size))

    def forward(self, ids: Tensor, targets: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Each token's loss."""
        x, angles = self.embedding(ids), positions[:, None, None] * self.frequencies
        for layer in self.layers:
            x = layer(x, angles, attend)
        logits = self.head(x).flatten(0, -2).float()
        return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none").view_as(targets)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def padded_losses(model: Model, batch: Batch) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Right-padded causal attention needs no mask, so torch takes its fastest kernel.
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    return model(batch.ids, batch.targets, torch.arange(batch.ids.shape[1], device=batch.ids.device), attend)


def packed_losses(model: Model, batch: Batch) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return aa.attention(q, k, v, packing=packing, causal=True)

    packing = aa.Packing.from_mask(batch.mask)
    losses = model(aa.unpad(batch.ids, packing), aa.unpad(batch.targets, packing), packing.position_ids, attend)
    return aa.pad(losses, packing)


def docstrings() -> list[bytes]:
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            for owner in [node, *node.body] if isinstance(node, ast.ClassDef) else [node]:
                if (
                    isinstance(owner, ast.ClassDef | ast.FunctionDef)
                    and len(text := ast.get_docstring(owner) or "") > 1
                ):
                    texts.append(text.encode(errors="replace"))
    return texts


def batches(size: Size, device: torch.device) -> list[Batch]:
    texts, rng, result = docstrings(), random.Random(0), []
    for _ in range(size.steps):
        rows = [torch.tensor(list(text[: size.longest + 1])) for text in rng.sample(texts, size.batch)]
        ids = nn.utils.rnn.pad_sequence([row[:-1] for row in rows], batch_first=True).to(device)
        targets = nn.utils.rnn.pad_sequence([row[1:] for row in rows], True, IGNORED).to(device)
        result.append(Batch(ids, targets, targets != IGNORED))
    return result


def train(
    name: str, model: Model, losses_of: Callable[[Model, Batch], Tensor], data: list[Batch], learning_rate: float
) -> tuple[list[float], float]:
    """Each step's loss, and the seconds that they took. Kernels compile beforehand, on a copy of the model."""
    device = data[0].ids.device

    def steps(model: Model, data: list[Batch], shown: bool) -> list[float]:
        optimizer, curve = torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95)), []
        for batch in tqdm(data, name, disable=not shown):
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
                loss = losses_of(model, batch).sum() / batch.mask.sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curve.append(loss.detach())
        return torch.stack(curve).tolist()  # waits for the device

    one_of_each_width = list({batch.ids.shape[1]: batch for batch in data}.values())  # cuDNN plans for each
    steps(copy.deepcopy(model), data[:1] if device.type == "cpu" else data[:2] + one_of_each_width, shown=False)
    trained = copy.deepcopy(model)
    start = time.perf_counter()
    curve = steps(trained, data, shown=True)
    return curve, time.perf_counter() - start


def serving_backend(size: Size, batch: Batch) -> str | None:
    packing, device = aa.Packing.from_mask(batch.mask), batch.ids.device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    q, k = (
        torch.empty(packing.total, heads, size.width // size.heads, dtype=dtype, device=device, requires_grad=True)
        for heads in (size.heads, size.kv_heads)
    )
    return aa.explain(q, k, k, packing=packing, causal=True).backend


def fit(size: Size, free_bytes: int) -> Size:
    """The padded run needs about a third of a gibibyte a row."""
    return size._replace(batch=max(2, min(size.batch, 2 * (free_bytes >> 30) - 4)))


def main() -> None:
    platform = aa.current_platform()
    device, memory = platform.device, platform.memory()
    size = CPU if memory is None else fit(ACCELERATOR, memory.free)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=size.steps)
    size = size._replace(steps=parser.parse_args().steps)
    if size.steps < 1:
        parser.error(f"--steps must be at least 1, got {size.steps}")

    torch.manual_seed(0)
    model, data = Model(size).to(device), batches(size, device)
    tokens, places = sum(int(batch.mask.sum()) for batch in data), sum(batch.mask.numel() for batch in data)
    print(f"platform {platform.name}, backend {serving_backend(size, data[0])}")
    print(f"{sum(weight.numel() for weight in model.parameters()):,} parameters, {size.steps} batches of {size.batch}")
    print(f"{tokens:,} real tokens; {1 - tokens / places:.0%} of the padded batches is padding", flush=True)

    padded, padded_seconds = train("padded ", model, padded_losses, data, size.learning_rate)
    packed, packed_seconds = train("anyattn", model, packed_losses, data, size.learning_rate)
    print(f"\n{'step':>8} {'padded':>10} {'anyattn':>10}")
    for step in sorted({*range(0, size.steps, 10), size.steps - 1}):
        print(f"{step + 1:8} {padded[step]:10.4f} {packed[step]:10.4f}")
    print(f"tokens/s {tokens / padded_seconds:10,.0f} {tokens / packed_seconds:10,.0f}")
    gap = (torch.tensor(packed) / torch.tensor(padded) - 1).abs().max().item()
    print(f"\nanyattn trained {padded_seconds / packed_seconds:.2f}x as fast.")
    print(f"The largest relative difference between the losses is {gap:.1e}.")
    if not gap < 0.02:
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
