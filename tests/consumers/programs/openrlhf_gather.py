"""OpenRLHF slices a padded batch over two ranks and gathers the log-probabilities, against the whole batch on one."""

import importlib.util
import json
import multiprocessing
import os
import runpy
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from flash_attn.utils import distributed


def work(rank, store, done):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    group, package = dist.group.WORLD, Path(importlib.util.find_spec("openrlhf").origin).parent
    ring = runpy.run_path(package / "models" / "ring_attn_utils.py")  # the package's own import needs DeepSpeed
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20), torch.nn.LogSoftmax(-1))
    ids, real, grad = torch.randint(20, (2, 6)), torch.arange(6) < torch.tensor([[6], [3]]), torch.randn(2, 6)

    def log_probabilities(ids, targets):
        return model(ids).gather(-1, targets[..., None]).squeeze(-1)

    ring["set_ring_attn_group"](group)
    own, _, targets, padding, indices = ring["unpad_and_slice_tensor"](ids, real.long(), group)
    got = ring["gather_and_pad_tensor"](log_probabilities(own, targets), group, padding, indices, 2, 6)
    wanted = log_probabilities(ids, ids.roll(-1, 1)) * real
    torch.testing.assert_close(got, wanted)
    ours, plain = (torch.autograd.grad(x, model[1].weight, grad)[0] for x in (got, wanted))
    torch.testing.assert_close(distributed.all_reduce(ours, group) / 2, plain)

    x = torch.tensor([1.0, 2.0]).mul(1 + rank).requires_grad_()
    scattered, summed = distributed.reduce_scatter(x, group), distributed.all_reduce(x, group)
    assert scattered.tolist() == [3.0 * (1 + rank)] and summed.tolist() == [3.0, 6.0] and x[0] == 1 + rank
    assert torch.autograd.grad(scattered, x, torch.tensor([5.0 + rank]))[0].tolist() == [5.0, 6.0]
    assert torch.autograd.grad(summed, x, torch.tensor([7.0, 8.0]))[0].tolist() == [7.0, 8.0]
    done.wait()
    os._exit(0)  # destroying a gloo group just after a collective can deadlock inside torch


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        done = multiprocessing.get_context("fork").Barrier(2)
        torch.multiprocessing.start_processes(work, (f"{folder}/store", done), 2, start_method="fork")
    print(json.dumps(distributed.all_gather.__module__))
