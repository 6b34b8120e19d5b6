"""Run in a new process. Prints the milliseconds of the import and of the first packed call, as JSON."""

import json
import os
import random
import sys
import time

import torch

BATCHES = 200


def main() -> None:
    sys.stdin.read()  # waits for its turn
    start = time.perf_counter()
    import anyattn as aa

    figures: dict[str, object] = {"import": 1e3 * (time.perf_counter() - start), "batches": BATCHES}
    device = aa.current_platform().device
    synchronize = torch.get_device_module(device).synchronize
    dtype, longest = (torch.float32, 16) if device.type == "cpu" else (torch.bfloat16, 2000)

    def batch() -> tuple[list[int], torch.Tensor]:
        lengths = [random.randint(1, longest) for _ in range(random.randint(1, 20))]
        return lengths, torch.randn(sum(lengths), 8, 128, dtype=dtype, device=device, requires_grad=True)

    def attend(lengths: list[int], x: torch.Tensor) -> torch.Tensor:
        return aa.attention(x, x, x, packing=aa.Packing.from_lengths(lengths), causal=True)

    random.seed(0)
    lengths, x = batch()
    x.square().sum().backward()  # the device and autograd start up outside the timing
    synchronize()
    start = time.perf_counter()
    out = attend(lengths, x)
    synchronize()
    figures["forward"] = 1e3 * (time.perf_counter() - start)
    out.square().sum().backward()
    synchronize()
    figures["both"] = 1e3 * (time.perf_counter() - start)
    figures["backend"] = aa.explain(x, x, x, packing=aa.Packing.from_lengths(lengths), causal=True).backend

    known = len(os.listdir(os.environ["TRITON_CACHE_DIR"]))
    for _ in range(BATCHES):
        attend(*batch()).square().sum().backward()
    figures["compiled"] = len(os.listdir(os.environ["TRITON_CACHE_DIR"])) - known
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
