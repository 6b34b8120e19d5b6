"""Makes a CPU build of torch look like a CUDA, ROCm or ZLUDA one, as far as anyattn's platforms read it."""

import contextlib
import importlib
from types import SimpleNamespace

import pytest
import torch

from anyattn.platforms import selection


class Properties(SimpleNamespace):
    def __setattr__(self, name, value):
        raise AttributeError("torch's own are read-only")


def properties(name, **fields):
    defaults = {"total_memory": 2**34, "multi_processor_count": 48, "warp_size": 32, "regs_per_multiprocessor": 65536}
    return Properties(**defaults | {"name": name, "gcnArchName": name, "major": 8, "minor": 8} | fields)


H100 = properties("NVIDIA H100", major=9, minor=0, shared_memory_per_block_optin=232448)
MI300 = properties("AMD Instinct MI300X", gcnArchName="gfx942:sramecc+:xnack-", warp_size=64, major=9, minor=4)
RADEON = properties("AMD Radeon RX 7900 XT [ZLUDA]", regs_per_multiprocessor=0)


@contextlib.contextmanager
def unchosen():
    """Yields a MonkeyPatch. No platform is chosen on entry, and none of this one's patches outlives it."""
    selection.deactivate()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ANYATTN_PLATFORM", raising=False)
        try:
            yield patch
        finally:
            selection.deactivate()
    selection.platforms.cache_clear()


def pretend(patch, device, cuda=None, hip=None, count=1):
    """Returns the machine's state: whether the device has `started`, and its current `stream` handle."""
    importlib.import_module("torch._dynamo.device_interface")  # imported later, it would keep the fakes
    state = SimpleNamespace(started=False, stream=0, queued=[])

    def start():
        if not state.started:
            state.started = True
            patch.setattr(torch.cuda, "_get_device_properties", lambda index: device, raising=False)
            for callback in state.queued:
                callback()

    patch.setattr(torch.version, "cuda", cuda)
    patch.setattr(torch.version, "hip", hip)
    patch.setattr(torch.cuda, "device_count", lambda: count)
    patch.setattr(torch.cuda, "_lazy_init", start)
    patch.setattr(torch.cuda, "_lazy_call", lambda call: call() if state.started else state.queued.append(call))
    patch.setattr(torch.cuda, "current_stream", lambda index=None: SimpleNamespace(cuda_stream=state.stream))
    patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: state.stream, raising=False)
    return state
