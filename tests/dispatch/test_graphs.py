"""On a GPU: no host sync, no recompilation, CUDA graphs, and offsets that are checked on the device."""

import gc
import random
import subprocess
import sys
import time

import pytest
import torch

import anyattn as aa
from tests.harness import DEVICE, inputs

pytestmark = pytest.mark.gpu


def step(tensors, packing, **options):
    out = aa.attention(*tensors, packing=packing, causal=True, **options)
    return out, *torch.autograd.grad(out, tensors, out)


def leaves(tokens, size):
    return [x.requires_grad_() for x in inputs(DEVICE, (tokens,), heads=16, kv_heads=4, size=size)]


def capture(function):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("source", ["lengths", "offsets", "mask"])
def test_a_packed_step_makes_no_sync(source, size):
    tensors = leaves(4300, size)
    offsets = torch.tensor([0, 4000, 4300], device=DEVICE)
    mask = torch.arange(4000, device=DEVICE) < offsets.diff()[:, None]
    make = {
        "lengths": lambda: aa.Packing.from_lengths([4000, 300]),
        "offsets": lambda: aa.Packing.from_cu_seqlens(offsets),
        "mask": lambda: aa.Packing.from_mask(mask, capacity=4300),
    }[source]
    expected = step(tensors, make())
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(tensors, make())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, expected, atol=3e-2, rtol=3e-2)


def test_dense_batches_that_change_backends_compile_nothing(monkeypatch, rehearsals):
    from anyattn.kernels import launch

    def batch(*tokens):
        q, k, v = (torch.randn(*tokens, 12, 64, device="cuda").bfloat16().requires_grad_() for _ in range(3))
        aa.attention(q, k, v).backward(q.detach())

    batch(32, 100)
    compiled = []
    monkeypatch.setattr(launch.Variant, "compile", lambda one: compiled.append(one.name))
    for tokens in ((32, 300), (3, 17), (8, 3000)):
        batch(*tokens)
    assert compiled == []


@pytest.mark.parametrize("size", [64, 128])
def test_new_lengths_compile_nothing_and_keep_no_memory(size, monkeypatch, rehearsals):
    from anyattn.kernels import launch

    rng, compiled = random.Random(0), []

    def batch():
        lengths = [rng.randint(0, rng.choice([20, 300, 3000])) for _ in range(rng.randint(1, 24))] + [1]
        step(leaves(sum(lengths), size), aa.Packing.from_lengths(lengths))

    def allocated():
        time.sleep(0.5)  # autograd's thread lets go of the last graph after `grad` has returned
        return torch.cuda.memory_allocated()

    batch()
    compile_kernel = launch.Variant.compile
    monkeypatch.setattr(launch.Variant, "compile", lambda one: compiled.append(one.name) or compile_kernel(one))
    held = allocated()
    gc.disable()  # or it would hide a cycle
    try:
        for _ in range(200):
            batch()
        assert allocated() <= held
    finally:
        gc.enable()
    assert compiled == []


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("built", ["inside", "outside"])
def test_a_graph_replays_with_new_lengths(built, size):
    tensors = leaves(4300, size)
    lengths = torch.tensor([4000, 300, 0], device=DEVICE)
    columns, outside = torch.arange(4000, device=DEVICE), aa.Packing.from_lengths([4000, 300, 0]).to(DEVICE)

    def run():
        inside = aa.Packing.from_mask(columns < lengths[:, None], capacity=4300)
        return step(tensors, inside if built == "inside" else outside)

    graph, results = capture(run)
    for new in ([10, 2000, 77], [0, 0, 0], [1500, 1500, 1300]):
        packing = aa.Packing.from_lengths(new)
        lengths.copy_(packing.lengths)
        outside.cu_seqlens.copy_(packing.cu_seqlens)
        graph.replay()
        torch.testing.assert_close(results, step(tensors, packing), atol=3e-2, rtol=3e-2)


def test_each_replay_drops_other_weights():
    tensors, packing = leaves(300, 64), aa.Packing.from_lengths([300]).to(DEVICE)
    graph, results = capture(lambda: step(tensors, packing, dropout=0.5))
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert not torch.equal(first, results[0])


@pytest.mark.parametrize("offsets", [[0, 7, 3], [1, 4, 9], [0, 4, 10**6]], ids=str)
def test_bad_offsets_on_the_device_stop_it_with_a_message(offsets):
    program = f"""
import torch, anyattn as aa
x = torch.randn(9, 2, 64, device="cuda", dtype=torch.bfloat16)
aa.attention(x, x, x, packing=aa.Packing.from_cu_seqlens(torch.tensor({offsets}, device="cuda"))).cpu()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode != 0
    assert "cu_seqlens must start at 0" in done.stdout + done.stderr
