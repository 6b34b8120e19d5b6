"""States of torch that change how a call may run. Most names are torch's own C functions, so they add no host time."""

import functools
from collections.abc import Hashable

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from anyattn.compat.scopes import constant_when_traced

dispatch_modes = _C._len_torch_dispatch_stack  # how many are active
is_deterministic = _C._get_deterministic_algorithms
is_jit_tracing = _C._is_tracing
_is_functorch_active = _C._are_functorch_transforms_active
_DEVICE_KEYS = _C.DispatchKey.CUDA, _C.DispatchKey.CPU


def _is_any_autocast_enabled_with_mps() -> bool:
    """Torch's function overlooks that one device."""
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")


is_any_autocast_enabled = (
    _is_any_autocast_enabled_with_mps if torch.backends.mps.is_built() else _C._is_any_autocast_enabled
)


@functools.cache
def _type_of(device: torch.device) -> str:
    """Torch formats `device.type` afresh each time."""
    return device.type


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device goes into a CUDA graph, which cannot sync and is replayed on other values."""
    return not is_compiling() and _type_of(device) == "cuda" and torch.cuda.is_current_stream_capturing()


def eager_stream(device: torch.device) -> Hashable | None:
    """What names the device's current stream, or None while that is captured in a CUDA graph."""
    kind = _type_of(device)
    if kind == "cuda":
        if _C._cuda_isCurrentStreamCapturing():
            return None
        return _C._cuda_getCurrentRawStream(-1 if (index := device.index) is None else index)
    return 0 if kind in ("cpu", "meta", "mps") else torch.accelerator.current_stream(device)


@constant_when_traced
def is_exporting() -> bool:
    """While compiling. In torch 2.7 the public function is true in every traced graph, and false beneath an export."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return torch.compiler.is_exporting() or getattr(tracer, "export", False)


def active_dispatch_modes() -> list[object]:
    return [_C._get_dispatch_stack_at(depth) for depth in range(dispatch_modes())]


def is_transformed() -> bool:
    """Whether vmap, `torch.func` or forward mode is active, which only plain torch operations follow."""
    return _is_functorch_active() or forward_ad._current_level >= 0


def is_eager() -> bool:
    """Whether operations just run: no compiler, tracer, dispatch mode or transform is watching them."""
    return not (
        is_compiling()
        or dispatch_modes()
        or is_jit_tracing()
        or _is_functorch_active()
        or forward_ad._current_level >= 0
    )


def is_plain(x: Tensor) -> bool:
    """Whether x's memory holds its values, and nothing is watching the operations on it."""
    return (
        is_eager()
        and (type(x) is Tensor or type(x) is torch.nn.Parameter)
        and _C._has_storage(x)
        and not (x.is_conj() or x.is_neg() or x.is_nested or x._is_zerotensor())
    )


def is_traced(x: Tensor) -> bool:
    """Whether something needs to see a call on x as one operator, or x has no values."""
    return is_compiling() or dispatch_modes() > 0 or x.is_meta or isinstance(x, torch._subclasses.FakeTensor)


def is_last_before_the_device(keys: _C.DispatchKeySet) -> bool:
    """For an operator's autograd kernel: whether no mode, subclass or wrapper comes after it."""
    return (keys & _C._after_autograd_keyset).highestPriorityTypeId() in _DEVICE_KEYS


def needs_graph(*grads: Tensor | None) -> bool:
    """Whether a backward is itself differentiated, or runs under vmap, as for a vectorised Jacobian."""
    if torch.is_grad_enabled() or _is_functorch_active():
        return True
    return any([grad is not None and _C._functorch.is_legacy_batchedtensor(grad) for grad in grads])
