"""Where torch keeps a device's streams, properties and switches, and the copies that its compiler makes of them."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

# The public `torch.backends.cudnn.enabled` raises once torch's test utilities have been imported.
cudnn_enabled, enable_cudnn = torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled

# Starting the device creates this attribute of `torch.cuda`. Every public getter looks it up on each call.
PROPERTIES_GETTER = "_get_device_properties"


def when_started(module: Any, callback: Callable[[], object]) -> None:
    """`module` is `torch.cuda` or `torch.npu`."""
    module._lazy_call(callback)


def gpu_stream_getter() -> Callable[[int], int]:
    return torch._C._cuda_getCurrentRawStream


def npu_stream(index: int) -> int:
    """This drains the host-side queue, so that work sent on the handle cannot overtake earlier operators."""
    return sys.modules["torch_npu"]._C._npu_getCurrentRawStream(index)


def stream_getter_holders() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """Each owner and name that was bound to `gpu_stream_getter()` at import, and how its value is wrapped."""
    yield torch._C, "_cuda_getCurrentRawStream", lambda function: function
    if interface := sys.modules.get("torch._dynamo.device_interface"):
        yield interface, "get_cuda_stream", lambda function: function
        yield interface.CudaInterface, "get_raw_stream", staticmethod


def forget_cached_properties() -> None:
    if interface := sys.modules.get("torch._dynamo.device_interface"):
        interface.caching_worker_device_properties.pop("cuda", None)
    if hints := sys.modules.get("torch._inductor.runtime.hints"):
        hints.DeviceProperties.create.cache_clear()


def static_launcher_setting() -> Any:
    """The entry of Inductor's configuration, if that is imported and has one."""
    return getattr(sys.modules.get("torch._inductor.config"), "_config", {}).get("use_static_cuda_launcher")


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)
