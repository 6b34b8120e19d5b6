"""The portable kernels on Ampere's and Ada's tiles and instructions, against the FlashAttention-2 inside torch.

    python benchmarks/ampere_proxy.py [sm80 sm89]

It needs a Hopper GPU, on which Triton is told to use `mma.sync`, as FlashAttention-2 does. Each result is checked, and
each kernel must fit the target's shared memory.
"""

import dataclasses
import os
import statistics
import sys
from unittest import mock

import torch

import anyattn as aa
from anyattn.cli.bench import check, ours, peers, timing
from anyattn.cli.bench.problem import Contender, Problem
from anyattn.cli.bench.workloads import HEADLINE
from anyattn.dispatch import policy
from anyattn.kernels import launch
from anyattn.kernels.portable import configs, tables

ROWS = "llm-dense dit-dense rl-packed sft-packed encoder-dropout vit-dense unet-cross window-sinks encoder-short"


def milliseconds(problem: Problem, contender: Contender) -> float:
    check.check(problem, contender)
    tensors = *map(contender.arrange, (problem.q, problem.k, problem.v)), *problem.learned
    leaves, grad = [x.detach().requires_grad_() for x in tensors], torch.randn_like(tensors[0])
    return timing.device_ms(lambda: torch.autograd.grad(contender.attend(*leaves), leaves, grad), problem.device)


def as_target(target: str, problem: Problem, backends: str) -> float:
    configs._passes.cache_clear()
    with (
        mock.patch.dict(tables.TARGETS, sm90=tables.TARGETS[target]),
        mock.patch.object(policy, "policy_for", lambda device: policy.POLICIES.get(target, policy.OTHER_GPUS)),
        mock.patch.dict(launch._variants, clear=True),
        aa.use_backends(backends),
    ):
        taken = milliseconds(problem, ours.contender(problem))
        shared = max((one.compile().metadata.shared for one in launch._variants.values()), default=0)
    if shared > tables.TARGETS[target][1]:
        raise SystemExit(f"{problem.workload.name} needs {shared} bytes of shared memory, which {target} lacks")
    return taken


def main() -> None:
    os.environ.update(DISABLE_MMA_V3="1", ANYATTN_PROFILE="off")
    device, workloads = torch.device("cuda", torch.cuda.current_device()), {one.name: one for one in HEADLINE}
    ways = {"kernels": "triton", "default": "-hopper"}
    columns = [(target, way) for target in sys.argv[1:] or ("sm80", "sm89") for way in ways]
    print(torch.cuda.get_device_name(device))
    print(f"{'Forward and backward':<22}{'FA2, ms':>8}", *(f"{target} {way}".rjust(13) for target, way in columns))
    table = []
    for name in ROWS.split():
        plain = Problem(dataclasses.replace(workloads[name], sinks=False), 0, device)  # FlashAttention-2 has none
        theirs, problem = (
            milliseconds(plain, peers.PEERS["torch-fa2"].build(plain)),
            Problem(workloads[name], 0, device),
        )
        table.append([theirs / as_target(target, problem, ways[way]) for target, way in columns])
        print(f"{name:<22}{theirs:8.2f}", *(f"{ratio:12.2f}x" for ratio in table[-1]))
    print(f"{'Geometric mean':<30}", *(f"{statistics.geometric_mean(ratios):12.2f}x" for ratios in zip(*table)))


if __name__ == "__main__":
    main()
