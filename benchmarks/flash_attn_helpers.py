"""Times padding, rotary and cross-entropy beside flash_attn's own, which need no build.

usage: python benchmarks/flash_attn_helpers.py CHECKOUT      (Dao-AILab/flash-attention at v2.8.3)

Wall microseconds, syncs included. Rows are between an eighth and the whole of the padded length.
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from anyattn.cli.bench.timing import peak_megabytes, wall_ms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PADDED = {
    "cuda": [
        (torch.int64, (64, 4096, 1)),
        (torch.bfloat16, (128, 512, 768)),
        (torch.bfloat16, (16, 4096, 4096)),
        (torch.bfloat16, (4, 2048, 151936)),
    ],
    "cpu": [
        (torch.float32, (8, 128, 256)),
        (torch.float32, (8, 512, 768)),
        (torch.float32, (32, 512, 768)),
        (torch.bfloat16, (8, 1024, 2048)),
    ],
}
Steps = Iterator[tuple[str, Callable[[], Any]]]


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(dtype.is_floating_point)


def padding(package: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Steps:
    module, (batch, length, _) = importlib.import_module(f"{package}.bert_padding"), shape
    mask = (torch.arange(length) < torch.randint(length // 8, length + 1, (batch, 1))).long().to(DEVICE)
    x = randn(*shape, dtype=dtype)
    plain = x.detach()
    tokens, indices, *_ = module.unpad_input(plain, mask)
    other = indices.clone()
    if package == "flash_attn":
        print(f"  {len(indices) / mask.numel():.0%} of the tokens are real")

    def round_trip() -> None:
        tokens, indices, *_ = module.unpad_input(x, mask)
        torch.autograd.grad(module.pad_input(tokens, indices, batch, length), x, plain)

    yield "unpad", lambda: module.unpad_input(plain, mask)
    yield "pad", lambda: module.pad_input(tokens, indices, batch, length)
    yield "pad, copied indices", lambda: module.pad_input(tokens, other, batch, length)
    if x.requires_grad:
        yield "round trip", round_trip


def passes(function: Callable[[], torch.Tensor], x: torch.Tensor) -> Steps:
    grad = torch.randn_like(function())
    yield "forward", function
    yield "both", lambda: torch.autograd.grad(function(), x, grad)


def rotary(package: str, interleaved: bool, shape: tuple[int, ...]) -> Steps:
    apply = importlib.import_module(f"{package}.layers.rotary").apply_rotary_emb
    x, (cos, sin) = randn(*shape), randn(2, shape[1], shape[-1] // 2).detach()
    return passes(lambda: apply(x, cos, sin, interleaved), x)


def cross_entropy(package: str, shape: tuple[int, int]) -> Steps:
    loss = importlib.import_module(f"{package}.ops.triton.cross_entropy").cross_entropy_loss
    logits, labels = randn(*shape), torch.randint(shape[1], shape[:1], device=DEVICE)
    return passes(lambda: loss(logits, labels, inplace_backward=True)[0], logits)


def main() -> None:
    sys.modules["flash_attn"] = theirs = types.ModuleType("flash_attn")  # its own __init__ needs the compiled part
    theirs.__path__ = [str(Path(sys.argv[1], "flash_attn"))]
    rows: list[tuple[Any, ...]] = [(padding, *case) for case in PADDED[DEVICE.type]]
    if DEVICE.type == "cuda":
        rows += [
            (rotary, False, (4, 4096, 32, 128)),
            (rotary, True, (4, 4096, 32, 128)),
            (rotary, False, (2, 256, 32, 128)),
        ]
        rows += [(cross_entropy, (8192, 151936)), (cross_entropy, (4096, 50257))]
    for steps, *case in rows:
        print(steps.__name__, *case)
        both = []
        for package in ("anyattn.shims.flash_attn", "flash_attn"):
            torch.manual_seed(0)
            both.append(dict(steps(package, *case)))
        for name in both[0]:
            ours, peer = measure([one[name] for one in both])
            print(f"  {name:20} anyattn {ours:22} flash_attn {peer}", flush=True)


def measure(steps: list[Callable[[], Any]]) -> list[str]:
    """The best of five medians, taken in turn: handing a backward to autograd's thread takes a varying time."""
    times = [min(own) for own in zip(*([wall_ms(step, DEVICE) for step in steps] for _ in range(5)))]
    memory = [f"{peak_megabytes(step, DEVICE):6.0f} MB" if DEVICE.type == "cuda" else "" for step in steps]
    return [f"{time * 1000:7.0f} us {peak}" for time, peak in zip(times, memory)]


if __name__ == "__main__":
    main()
