"""Extra memory grows linearly with length."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import anyattn as aa
from anyattn.backends import registry
from anyattn.core.describe import describe
from anyattn.dispatch.placement import placed
from tests.harness import BACKENDS, HALF, device_for, inputs, require


class PeakBytes(TorchDispatchMode):
    """The most bytes held at once by the tensors that operators return."""

    def __init__(self, given):
        super().__init__()
        self.sizes, self.held, self.peak = {x.untyped_storage().data_ptr(): 0 for x in given}, 0, 0

    def release(self, address):
        self.held -= self.sizes.pop(address)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(results) if isinstance(x, torch.Tensor)):
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                self.held += storage.nbytes()
                weakref.finalize(storage, self.release, storage.data_ptr())
        self.peak = max(self.peak, self.held)
        return results


def peak(backend, tokens, case):
    """Bytes beyond the inputs in a forward and a backward. On a CPU the cases keep the arithmetic small."""
    device = device_for(backend)
    gpu = device.type == "cuda"
    if backend == "triton" and not gpu:
        pytest.skip("too slow in the interpreter")
    shape = (tokens,) if case == "packed" else (1, tokens)
    tensors = inputs(device, shape, heads=2, kv_heads=1, size=64 if gpu else 8, dtype=HALF if gpu else torch.float32)
    options = {"causal": True, "window": None if gpu else (256, 0)}
    if case == "packed":
        options["packing"] = aa.Packing.from_lengths([tokens - 1024] + [1] * 1024)
    if case == "masked":
        options["mask"] = torch.rand(tokens, device=device) < 0.9
    call = placed(describe(*(x.requires_grad_() for x in tensors), **options))
    serving = registry.backends()[backend]
    require(backend, *tensors, **options)
    with torch.no_grad(), PeakBytes(tensors) as memory:
        attended = serving.forward(call)
        serving.backward(call, attended, attended.out, None)
    return memory.peak


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["dense", "packed", "masked"])
def test_ten_times_the_tokens(backend, case):
    small, large = peak(backend, 8_000, case), peak(backend, 80_000, case)
    assert 0 < large <= 14 * small
