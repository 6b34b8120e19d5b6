"""Hands an `sdpa` call to torch's C++, where that is right and no slower than our Python around the same operator.

The route of such a call is `"torch:"` and the name of the backend whose operator ran, or `"torch:math"`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from anyattn.backends.base import Backend
from anyattn.backends.common.fused import FusedBackend
from anyattn.backends.common.torch_gpu import GRID_LIMIT, efficient_bias
from anyattn.backends.reference import backend as reference
from anyattn.compat import sdpa
from anyattn.compat.sdpa import TORCH_SDPA
from anyattn.core.call import FAINT_LSE, Call
from anyattn.dispatch import policy, routing
from anyattn.dispatch.routing import Platform
from anyattn.dispatch.sdpa.arguments import Arguments, compact

# Gives the output and the route of any call with one key, or None if the values of its mask rule that out.
Way = Callable[[Arguments], tuple[Tensor, str] | None]

_MATH_SCORES = 2**22  # up to here torch's unfused formula keeps up with an unfused route, in little memory
_READ_MASK_SCORES = 2**22


def reads_mask(call: Call) -> bool:
    """Whether the route depends on the values of the call's mask, and so cannot be kept."""
    return _may_hide_keys(call) and call.q.is_cpu and _scores(call) >= _READ_MASK_SCORES


def _may_hide_keys(call: Call) -> bool:
    return call.mask is not None or (call.bias is not None and call.bias.shape[2] == 1)


def find(platform: Platform, call: Call, arguments: Arguments) -> Way | None:
    kernels = _acceptable_kernels(platform, call, arguments)
    query, key, value, mask, dropout_p, is_causal, _, gqa = arguments
    if not kernels or (is_causal and mask is not None):  # from 2.14, torch refuses the two together on every kernel
        return None
    if (chosen := sdpa.chosen_kernel(*arguments)) in kernels:
        return functools.partial(_by_function, kernels[chosen])
    if chosen != SDPBackend.CUDNN_ATTENTION.value:
        return None
    # Torch would take cuDNN, which this call must not meet. Its other operators can be called by name.
    given = cuda.SDPAParams(query, key, value, mask, dropout_p, is_causal, gqa)
    if SDPBackend.FLASH_ATTENTION.value in kernels and query.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(given):
        return _by_flash
    if SDPBackend.EFFICIENT_ATTENTION.value in kernels and not gqa and cuda.can_use_efficient_attention(given):
        return _by_efficient
    return None


def _by_function(route: str, arguments: Arguments) -> tuple[Tensor, str] | None:
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if mask is None:
        if scale is None and not enable_gqa:  # keywords cost torch's parser a microsecond
            return TORCH_SDPA(query, key, value, None, dropout_p, is_causal), route
    elif route == "torch:cpu" and _has_faint_row(mask, arguments):
        return None
    elif route == "torch:cudnn" and mask.dtype == torch.bool:
        # Torch would hide with a finite number, and then no row is empty.
        mask = torch.log(mask, out=torch.empty_like(mask, dtype=query.dtype))
    return TORCH_SDPA(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa), route


def _by_flash(arguments: Arguments) -> tuple[Tensor, str]:
    query, key, value, _, dropout_p, is_causal, scale, _ = arguments
    return sdpa.flash(query, key, value, dropout_p, is_causal, scale), "torch:torch_flash"


def _by_efficient(arguments: Arguments) -> tuple[Tensor, str]:
    query, key, value, mask, dropout_p, is_causal, scale, _ = arguments
    if mask is not None:
        mask = efficient_bias(compact(mask), query.dtype, (*query.shape[:3], key.shape[2]))
    return sdpa.efficient(query, key, value, mask, dropout_p, is_causal, scale), "torch:efficient"


def _has_faint_row(mask: Tensor, arguments: Arguments) -> bool:
    """Torch's CPU operator gets the gradients of a row wrong when a huge finite bias hides all of it."""
    training = torch.is_grad_enabled() and (
        arguments[0].requires_grad or arguments[1].requires_grad or arguments[2].requires_grad
    )
    return training and mask.dtype != torch.bool and mask.amax(-1).min().item() < FAINT_LSE


def _acceptable_kernels(platform: Platform, call: Call, arguments: Arguments) -> dict[int, str]:
    """The routes of the kernels with which torch serves this call rightly, and no slower than we would."""
    mask, device = arguments[3], call.q.device
    if device.type not in ("cpu", "cuda") or (mask is not None and (type(mask) is not Tensor or mask.dim() < 2)):
        return {}
    if call.dropout > 0:  # a checkpointed pass runs first without gradients, and both must drop the same weights
        call = call._replace(training=True)
    name, rules = routing.explain(platform, call.traits(), None).backend, policy.policy_for(device)
    ours = next((backend for backend in platform.backends if backend.name == name), reference)
    every_kernel, suits_cudnn = _torch_keeps_up(ours, call, rules), rules.suits_cudnn(call.traits())
    if not every_kernel and not (suits_cudnn and _is_our_kernel(ours, call) and rules.cudnn_keeps_up(call)):
        return {}
    allowed = routing.active_filter("attention")
    kernels = {
        backend.kernel.value: f"torch:{backend.name}"
        for backend in platform.backends
        if isinstance(backend, FusedBackend) and backend.kernel is not None and not allowed.excludes(backend.name)
        if (suits_cudnn if backend.kernel is SDPBackend.CUDNN_ATTENTION else every_kernel)
        if _fused_is_exact(call, arguments)
    }
    small = _scores(call) <= (_MATH_SCORES if ours is reference or call.bias_grad else _MATH_SCORES // 16)
    unfused = call.q.is_cpu or ours is reference
    if small and unfused and not allowed.excludes(reference.name):
        kernels[SDPBackend.MATH.value] = "torch:math"
    return kernels


def _scores(call: Call) -> int:
    return call.q.shape[:3].numel() * call.k.shape[1]


def _is_our_kernel(backend: Backend, call: Call) -> bool:
    return not (call.q.is_cpu or isinstance(backend, FusedBackend) or backend.by_name_only(call.q.device))


def _torch_keeps_up(ours: Backend, call: Call, rules: policy.Policy) -> bool:
    if isinstance(ours, FusedBackend) and ours.kernel is not None:
        if _may_hide_keys(call) and _scores(call) < _READ_MASK_SCORES:
            call = call._replace(mask=None, bias=None, right=None)
        return not ours.beats_torch(call)
    if ours is reference:
        return True
    return not (call.q.is_cpu or ours.by_name_only(call.q.device)) and rules.is_host_bound(call)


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
