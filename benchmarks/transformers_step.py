"""Times a training step of a transformers Llama (1.04B parameters, random weights) on three attention implementations.

    python benchmarks/transformers_step.py            # needs an 80 GB GPU
    python benchmarks/transformers_step.py --tiny     # checks the script anywhere

Each variant has a process of its own. They compile their kernels side by side, on a thin one-layer model with
the same attention shapes, and take turns on the device to be timed.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

IMPLEMENTATIONS = ("anyattn", "sdpa", "flex_attention")
LENGTHS = {
    "padded": (4096, 3584, 3072, 2560, 2048, 1536),
    "packed": (3100, 410, 1250, 4096, 220, 2300, 760, 1540, 130, 1890, 688),
}


def make_batch(kind: str, shrink: int, vocabulary: int, device: Any) -> dict[str, Any]:
    import torch

    lengths = [length // shrink for length in LENGTHS[kind]]
    shape = (len(lengths), max(lengths)) if kind == "padded" else (1, sum(lengths))
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    if kind == "padded":
        scored = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
        batch = {"attention_mask": scored.long()}
    else:
        batch = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}
        scored = batch["position_ids"] > 0
    batch |= {"input_ids": ids, "labels": ids.masked_fill(~scored, -100)}
    return {name: x.to(device) for name, x in batch.items()}


def prebuild_flex_masks() -> None:
    """Every step has the same batch, so flex attention's block mask is built once, outside the timing.

    It is built uncompiled: for the packed batch, torch 2.11 has not finished compiling that after four minutes.
    """
    from torch.nn.attention.flex_attention import create_block_mask
    from transformers import masking_utils

    built: list[Any] = []

    def build_once(_compile: bool, **arguments: Any) -> Any:
        if not built:
            built.append(create_block_mask(**arguments))
        return built[0]

    masking_utils.create_block_mask = build_once


def train(implementation: str, kind: str, steps: int, thin: bool, short: bool) -> tuple[list[float], float, float]:
    """Each step's seconds, the first step's loss, and the peak memory in GiB."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    import anyattn as aa
    from anyattn.shims.transformers import register

    register()
    prebuild_flex_masks()
    device, shrink = aa.current_platform().device, 64 if thin else 1
    config = LlamaConfig(
        vocab_size=32000 // shrink,
        hidden_size=2048 // shrink,
        intermediate_size=8192 // shrink,
        num_hidden_layers=1 if thin else 16,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64,
        tie_word_embeddings=True,
        use_cache=False,  # with a cache, sdpa and flex_attention would let packed documents see each other
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batch, seconds, losses = make_batch(kind, 64 if short else 1, config.vocab_size, device), [], []
    module = torch.get_device_module(device)
    for _ in range(steps):
        module.synchronize()
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        module.synchronize()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return seconds, losses[0], module.max_memory_allocated() / 2**30 if device.type != "cpu" else float("nan")


def release_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def measure(implementation: str, kind: str, steps: int, tiny: bool, turn: Any) -> None:
    start = time.perf_counter()
    (compiling,), _, _ = train(implementation, kind, 1, thin=True, short=tiny)
    release_memory()
    waited = time.perf_counter() - start
    print(f"({implementation}, {kind}: ready after {waited:.0f} s, {compiling:.0f} s of it compiling)", file=sys.stderr)
    if steps == 0:
        return
    with turn:
        try:
            seconds, loss, memory = train(implementation, kind, 1 + steps, thin=tiny, short=tiny)
        finally:
            release_memory()
        timed = [1000 * x for x in seconds[1:]]
        print(
            f"{kind}  {implementation:<14}  {statistics.median(timed):7.1f} ms  ({min(timed):.1f} to {max(timed):.1f})"
            f"  peak {memory:.1f} GiB  first loss {loss:.4f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is not; 0 only compiles")
    parser.add_argument("--implementations", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument("--tiny", action="store_true", help="a small model and batch")
    args = parser.parse_args()
    if args.steps < 0:
        parser.error(f"--steps must be at least 0, got {args.steps}")
    variants = [(implementation, kind) for kind in LENGTHS for implementation in args.implementations]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(variants), context) as pool:
        shared = args.steps, args.tiny, manager.Lock()
        for future in [pool.submit(measure, *variant, *shared) for variant in variants]:
            future.result()


if __name__ == "__main__":
    main()
