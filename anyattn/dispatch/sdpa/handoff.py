"""Serves the arguments of `scaled_dot_product_attention` on a platform, by torch's own function where that is best.

A route is a backend's name, or `"torch:" + name` when torch's function ran the same operator with no Python around it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend

from anyattn.backends.base import Backend
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.torch_gpu import GRID_LIMIT
from anyattn.backends.cudnn import DECODING_QUERIES
from anyattn.backends.reference import backend as reference
from anyattn.core.call import FAINT_LSE, Call
from anyattn.core.describe import autocast, autocast_dtype
from anyattn.core.memo import decisions
from anyattn.dispatch import autograd, replay, routing
from anyattn.dispatch.prepared import HeadsFirst
from anyattn.dispatch.sdpa.arguments import (
    TORCH_SDPA,
    Arguments,
    call_torch,
    compact,
    only_torch_serves,
    restore,
    translate,
)

if TYPE_CHECKING:
    from anyattn.platforms.base import Platform

# A call that an H100 finishes this soon is bound by the host, where torch's C++ beats any Python. Scanning a mask
# costs us more launches.
_HOST_SECONDS, _MASKED_HOST_SECONDS = 60e-6, 150e-6
# cuDNN's forward is as fast as ours, so our host time shows for longer. So is its backward, but on short sequences.
_CUDNN_INFERENCE_SECONDS, _CUDNN_TRAINING_SECONDS = 600e-6, 150e-6
_FLOPS, _BYTES_PER_SECOND = 400e12, 2.5e12
_MATH_SCORES = 2**22  # up to here torch's unfused formula keeps up with an unfused route, in little memory
_READ_MASK_SCORES = 2**22  # from here a CPU call is planned afresh each time, from the values of its mask
_MOST_PLANS = 4096


def run(platform: "Platform", *arguments: Any) -> Tensor:
    """`arguments` are torch's eight, all by position."""
    return call_torch(*arguments) if only_torch_serves(*arguments[:4]) else serve(platform, arguments)[0]


def repeat(arguments: Arguments) -> tuple[Tensor, str] | None:
    """`serve`, of any arguments, if it has seen their like. Every microsecond here shows in small calls."""
    if is_compiling() or _C._len_torch_dispatch_stack() or _C._is_tracing():
        return None
    query, key, value, mask, dropout_p, is_causal, scale, gqa = arguments
    if not type(query) is type(key) is type(value) is Tensor:
        return None
    try:
        route = decisions[serve].get(_signature(query, key, value, mask, dropout_p, is_causal, scale, gqa))
    except (KeyError, RuntimeError, TypeError):  # nothing was served yet, a nested tensor, or a bad argument
        return None
    if mask is None and scale is None and gqa is False and type(route) is str and route:
        return TORCH_SDPA(query, key, value, None, dropout_p, is_causal), route
    return _follow(route, arguments) if route else None


def serve(platform: "Platform", arguments: Arguments) -> tuple[Tensor, str]:
    """The output and the route, for an eager call on plain tensors."""
    if _C._is_any_autocast_enabled():
        arguments = autocast(arguments[0]), autocast(arguments[1]), autocast(arguments[2]), *arguments[3:]
    signature, plans = _signature(*arguments), decisions.get(serve)
    if plans is None or len(plans) > _MOST_PLANS:
        plans = decisions[serve] = {}
    translated = None
    if (route := plans.get(signature)) is None:
        call, _ = translated = translate(*arguments)
        route = _torch_route(platform, call, arguments)
        if not (call.mask is not None and call.q.is_cpu and _scores(call) >= _READ_MASK_SCORES):
            route = plans[signature] = route or _direct_route(platform, call, arguments)
    if route and (served := _follow(route, arguments)):
        return served
    call, leading = translated or translate(*arguments)
    backend = platform.route(call)
    return restore(autograd.run(backend, call)[0], leading), backend.name


def _signature(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, is_causal: bool, scale: Any, gqa: bool
) -> tuple[Any, ...]:
    """All that torch's choice of kernel, or ours, depends on."""
    device = query.device
    # fmt: off
    return (
        query.shape, key.shape, value.shape, query.stride(), key.stride(), value.stride(),
        query.dtype, key.dtype, value.dtype, device, _C._is_any_autocast_enabled() and autocast_dtype(device),
        _C.is_grad_enabled(), query.requires_grad or key.requires_grad or value.requires_grad,
        (mask.shape, mask.stride(), mask.dtype, mask.requires_grad) if type(mask) is Tensor else type(mask),
        dropout_p, is_causal, scale is None or scale > 0, gqa,
        _C._get_deterministic_algorithms(), _C._are_functorch_transforms_active(), forward_ad._current_level,
        _C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled(), _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(), query.is_cpu or tuple(_C._get_sdp_priority_order()),
    )
    # fmt: on


def _follow(route: "str | _Direct", arguments: Arguments) -> tuple[Tensor, str] | None:
    if isinstance(route, _Direct):
        return route.serve(arguments)
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if mask is not None:
        if route == "torch:cpu" and _has_faint_row(mask, arguments):
            return None
        if route == "torch:cudnn" and mask.dtype == torch.bool:
            mask = mask.to(query.dtype).log_()  # torch would hide with a finite number, and then no row is empty
    return TORCH_SDPA(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa), route


class _Direct:
    """Our route for a signature whose tensors are a Call's, but for the order of their axes."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def serve(self, arguments: Arguments) -> tuple[Tensor, str] | None:
        query, key, value, mask, dropout_p, _, scale, _ = arguments
        if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):  # it can change and stay the same key
            return None
        mask = None if mask is None else compact(mask)
        # fmt: off
        rest = (  # what the signature leaves open
            self, scale, key.device, value.device, query.data_ptr() % 16, key.data_ptr() % 16, value.data_ptr() % 16,
            None if mask is None else (mask.device, mask.dtype, mask.stride(), mask.data_ptr() % 16),
        )
        # fmt: on
        entries = replay.table(None)
        if (prepared := entries.get(rest)) is None:
            prepared = entries[rest] = HeadsFirst(self.backend, translate(*arguments)[0])
        return prepared.run(query, key, value, None, mask)[0], self.backend.name


def _direct_route(platform: "Platform", call: Call, arguments: Arguments) -> _Direct | str:
    query, key, value, mask = arguments[:4]
    if autograd.needs_formula(call) or not (mask is None or (type(mask) is Tensor and mask.dim() == 4)):
        return ""
    fits = all(x.dim() == 4 and x.transpose(1, 2).shape == y.shape for x, y in zip((query, key, value), call[:3]))
    return _Direct(platform.route(call)) if fits else ""


def _has_faint_row(mask: Tensor, arguments: Arguments) -> bool:
    """Torch's CPU operator gets the gradients of a row wrong when a huge finite bias hides all of it."""
    training = _C.is_grad_enabled() and (
        arguments[0].requires_grad or arguments[1].requires_grad or arguments[2].requires_grad
    )
    return training and mask.dtype != torch.bool and mask.amax(-1).min().item() < FAINT_LSE


def _torch_route(platform: "Platform", call: Call, arguments: Arguments) -> str:
    """The route if torch's function is to serve the call, or else an empty string."""
    kernels = {} if autograd.needs_formula(call) else _torch_kernels(platform, call, arguments)
    return kernels.get(torch._fused_sdp_choice(*arguments[:6], enable_gqa=arguments[7]), "") if kernels else ""


def _torch_kernels(platform: "Platform", call: Call, arguments: Arguments) -> dict[int, str]:
    """The routes of the kernels with which torch's function serves this call rightly, and no slower than we would."""
    mask = arguments[3]
    if call.q.device.type not in ("cpu", "cuda") or (mask is not None and (type(mask) is not Tensor or mask.dim() < 2)):
        return {}
    if call.dropout > 0:  # a checkpointed pass runs first without gradients, and both must drop the same weights
        call = call._replace(training=True)
    name = routing.explain(platform.backends, call.traits(), None).backend
    ours = next((backend for backend in platform.backends if backend.name == name), reference)
    every_kernel = _torch_keeps_up(ours, call)
    if not every_kernel and not _cudnn_keeps_up(ours, call):
        return {}
    allowed = routing.active_filter("attention")
    kernels = {
        backend.kernel.value: f"torch:{backend.name}"
        for backend in platform.backends
        if isinstance(backend, FusedBackend) and backend.kernel is not None and not allowed.excludes(backend.name)
        if (every_kernel or backend.kernel is SDPBackend.CUDNN_ATTENTION) and _fused_is_exact(call, arguments)
    }
    small = _scores(call) <= (_MATH_SCORES if ours is reference or call.bias_grad else _MATH_SCORES // 16)
    raises = mask is not None and call.right == 0
    unfused = call.q.is_cpu or ours is reference
    if small and unfused and not raises and not allowed.excludes(reference.name):
        kernels[SDPBackend.MATH.value] = "torch:math"
    return kernels


def _scores(call: Call) -> int:
    return call.q.shape[:3].numel() * call.k.shape[1]


def _torch_keeps_up(ours: Backend, call: Call) -> bool:
    if isinstance(ours, FusedBackend) and ours.kernel is not None:
        if call.mask is not None and _scores(call) < _READ_MASK_SCORES:
            call = call._replace(mask=None, right=None)
        return not ours.beats_torch(call)
    if ours is reference:
        return True
    if call.q.is_cpu or ours.by_name_only(call.q.device):
        return False
    return max(_seconds(call)) < (_HOST_SECONDS if call.mask is None else _MASKED_HOST_SECONDS)


def _cudnn_keeps_up(ours: Backend, call: Call) -> bool:
    if call.q.is_cpu or isinstance(ours, FusedBackend) or ours.by_name_only(call.q.device):
        return False
    if call.mask is not None or call.bias is not None or call.q.shape[1] < DECODING_QUERIES:
        return False
    computing, moving = _seconds(call)
    computing /= 2 if call.right == 0 else 1
    if call.training:
        return computing < _CUDNN_TRAINING_SECONDS and moving < _HOST_SECONDS
    return max(computing, moving) < _CUDNN_INFERENCE_SECONDS


def _seconds(call: Call) -> tuple[float, float]:
    """What an H100 needs for a forward's products, if no key is hidden, and for its memory."""
    moved = 2 * (call.q.numel() + call.k.numel()) * call.q.element_size()
    return 4 * call.q.numel() * call.k.shape[1] / _FLOPS, moved / _BYTES_PER_SECOND


def _fused_is_exact(call: Call, arguments: Arguments) -> bool:
    """Whether torch's fused kernels give what torch's formula does."""
    query, key, value, mask = arguments[:4]
    if call.scale <= 0 or call.dropout == 1 or query.dim() != 4 or key.shape[:-1] != value.shape[:-1]:
        return False
    if not query.is_cpu and max(query.shape[:2]) > GRID_LIMIT:
        return False
    if mask is None:
        return True
    if mask.shape[-1] != key.shape[-2]:
        return False
    if call.bias is None:
        return True
    if query.is_cpu:
        return call.right is None and call.bias.dtype == query.dtype
    # A wider `finfo.min` overflows in the GPU kernels. A bias's gradient changes the kernel, and so what is dropped.
    return call.bias.dtype == query.dtype == torch.float16 and call.dropout == 0
