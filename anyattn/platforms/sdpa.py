"""Serves the arguments of `scaled_dot_product_attention` on a platform, by torch's own function where that is best.

A route is a backend's name, or `"torch:" + name` when torch's function ran the same operator with no Python around it.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from anyattn.backends import autograd
from anyattn.backends.base import Backend
from anyattn.backends.fused.base import FusedBackend
from anyattn.backends.fused.gpu import GRID_LIMIT
from anyattn.backends.reference import backend as reference
from anyattn.core.call import FAINT_LSE, Call
from anyattn.core.describe import autocast
from anyattn.core.sdpa import Arguments, call_torch, only_torch_serves, restore, translate
from anyattn.platforms import routing

if TYPE_CHECKING:
    from anyattn.platforms.base import Platform

# A call that an H100 finishes within our own host time is faster through torch, whatever the kernel.
_HOST_SECONDS, _FLOPS, _BYTES_PER_SECOND = 40e-6, 400e12, 2.5e12
_MATH_SCORES = 2**22  # up to here torch's unfused formula keeps up with an unfused route, in little memory
_READ_MASK_SCORES = 2**20  # from here a CPU call is planned afresh each time, from the values of its mask
_MOST_PLANS = 4096


def run(platform: "Platform", *arguments: Any) -> Tensor:
    """`arguments` are torch's eight, all by position."""
    return call_torch(*arguments) if only_torch_serves(*arguments[:4]) else serve(platform, arguments)[0]


def serve(platform: "Platform", arguments: Arguments) -> tuple[Tensor, str]:
    """The output and the route, for an eager call on plain tensors."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
        arguments = query, key, value, mask, dropout_p, is_causal, scale, enable_gqa
    training = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    signature = (
        *(query.shape, key.shape, value.shape, query.dtype, key.dtype, value.dtype, query.device, training),
        None if mask is None else _mask_signature(mask),
        *(dropout_p, is_causal, scale is None or bool(scale > 0), enable_gqa),
        torch._C._get_deterministic_algorithms(),
    )
    plans = routing.decisions.get(serve)
    if plans is None or len(plans) > _MOST_PLANS:
        plans = routing.decisions[serve] = {}
    translated = None
    if (kernels := plans.get(signature)) is None:
        translated = translate(*arguments)
        call = translated[0]
        kernels = _torch_kernels(platform, call, arguments)
        if not (call.mask is not None and call.q.is_cpu and _scores(call) >= _READ_MASK_SCORES):
            plans[signature] = kernels
    if kernels and forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
        # Torch's choice also depends on strides and on `sdpa_kernel`, so it is asked every time.
        choice = torch._fused_sdp_choice(query, key, value, mask, dropout_p, is_causal, enable_gqa=enable_gqa)
        route = kernels.get(choice)
        if route and not (training and mask is not None and _has_faint_row(mask)):
            return call_torch(*arguments), route
    call, leading = translated or translate(*arguments)
    backend = platform.route(call)
    return restore(autograd.run(backend, call)[0], leading), backend.name


def _mask_signature(mask: Tensor) -> Any:
    if type(mask) is not Tensor:
        return type(mask)
    return mask.shape, mask.dtype, mask.requires_grad, torch._C._is_any_autocast_enabled()


def _has_faint_row(mask: Tensor) -> bool:
    """Torch's CPU operator gets the gradients of a row wrong when a huge finite bias hides all of it."""
    return mask.dtype != torch.bool and mask.is_cpu and mask.amax(-1).min().item() < FAINT_LSE


def _torch_kernels(platform: "Platform", call: Call, arguments: Arguments) -> dict[int, str]:
    """The routes of the kernels with which torch's function serves this call rightly, and no slower than we would."""
    mask = arguments[3]
    if call.q.device.type not in ("cpu", "cuda") or (mask is not None and (type(mask) is not Tensor or mask.dim() < 2)):
        return {}
    if call.dropout > 0:  # a checkpointed pass runs first without gradients, and both must drop the same weights
        call = call._replace(training=True)
    name = routing.explain(platform.backends, call.traits(), None).backend
    ours = next((backend for backend in platform.backends if backend.name == name), reference)
    if not _torch_keeps_up(ours, call):
        return {}
    allowed = routing.active_filter("attention")
    kernels = {
        int(backend.kernel): f"torch:{backend.name}"
        for backend in platform.backends
        if isinstance(backend, FusedBackend) and backend.kernel is not None and not allowed.excludes(backend.name)
        if _is_exact(backend.kernel, call, arguments)
    }
    small = _scores(call) <= (_MATH_SCORES if ours is reference or call.bias_grad else _MATH_SCORES // 16)
    raises = mask is not None and call.right == 0
    if small and not raises and (call.q.is_cpu or ours is reference) and not allowed.excludes(reference.name):
        kernels[int(SDPBackend.MATH)] = "torch:math"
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
    flops = 4 * call.q.numel() * call.k.shape[1]
    moved = 2 * (call.q.numel() + call.k.numel()) * call.q.element_size()
    return max(flops / _FLOPS, moved / _BYTES_PER_SECOND) < _HOST_SECONDS


def _is_exact(kernel: SDPBackend, call: Call, arguments: Arguments) -> bool:
    """Whether the fused kernel, should torch choose it, gives what torch's formula does."""
    query, key, value, mask = arguments[:4]
    if call.scale <= 0 or call.dropout == 1 or query.dim() != 4 or key.shape[:-1] != value.shape[:-1]:
        return False
    if not query.is_cpu and max(query.shape[:2]) > GRID_LIMIT:
        return False
    if mask is None:
        return True
    if mask.shape[-1] != key.shape[-2] or kernel == SDPBackend.CUDNN_ATTENTION:
        return False
    if call.bias is None:
        return True
    if query.is_cpu:
        return call.right is None and call.bias.dtype == query.dtype
    return call.bias.dtype == query.dtype == torch.float16  # a wider `finfo.min` overflows in the GPU kernels
