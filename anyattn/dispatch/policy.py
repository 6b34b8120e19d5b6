"""Which backend is fastest where: one table for each kind of device. Backends say only what they can serve.

A call goes to the highest priority that serves it. Its device's rules are then tried in order, and each may pass the
call on. Our kernels keep a call that a vendor's operator serves only where they were measured to win.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from anyattn.core import profile
from anyattn.core.call import Call, Traits


class Rule(NamedTuple):
    """When `applies`, the first of `to` that is allowed and serves the call takes it from `backend`."""

    backend: str
    applies: Callable[[Traits], bool]
    to: tuple[str, ...]
    reason: str


class Policy(NamedTuple):
    rules: tuple[Rule, ...] = ()
    # Whether an `sdpa` call is so short that torch's C++ beats any Python, on any of its kernels, or on cuDNN's.
    is_host_bound: Callable[[Call], bool] = lambda call: False
    cudnn_keeps_up: Callable[[Call], bool] = lambda call: False
    suits_cudnn: Callable[[Traits], bool] = lambda traits: False


def _size(traits: Traits) -> int:
    return max(traits.head_size, traits.value_size)


def _has_settled_shape(traits: Traits) -> bool:
    """cuDNN spends tens of milliseconds on each new shape, and the lengths of ragged batches are rarely whole tiles."""
    return traits.whole_tiles


def _is_vendors_own(traits: Traits) -> bool:
    """Whether one call of a vendor's operator does it all. Theirs sync to learn a packing's lengths."""
    composed = traits.alibi_slopes or traits.block_mask or traits.neighborhood or traits.bias_grad or traits.lse_grad
    composed = composed or traits.ranges
    masked_band = (traits.mask or traits.bias) and traits.window
    layout = traits.layout == "dense" or (traits.layout == "packed" and traits.may_sync)
    return layout and not (composed or masked_band or traits.sinks or traits.deterministic)


def _is_one_call(traits: Traits) -> bool:
    """`efficient` walks the others in pieces."""
    return _is_vendors_own(traits) and not traits.window and (traits.layout == "dense" or traits.square)


_FLASH = "flash4", "flash3", "flash2"
_TORCH = "torch_flash", "efficient"
_UNMEASURED = "has not been measured to beat the vendor's operator on this device"
_PLANNING = "builds a plan for each new shape"


def _vendor_first(suits_cudnn: Callable[[Traits], bool]) -> Policy:
    rules = (
        Rule("triton", _is_vendors_own, _FLASH, _UNMEASURED),
        Rule("triton", lambda traits: _is_one_call(traits) and suits_cudnn(traits), ("cudnn",), _UNMEASURED),
        Rule("triton", _is_vendors_own, ("torch_flash",), _UNMEASURED),
        Rule("triton", _is_one_call, ("efficient",), _UNMEASURED),
        Rule("cudnn", lambda traits: not suits_cudnn(traits), _TORCH, _PLANNING),
    )
    return Policy(rules, suits_cudnn=suits_cudnn)


# Hopper, as measured on an H100.


def _is_batch_blind(traits: Traits) -> bool:
    """No length may route these: a new batch must compile nothing, and a sequence's bits not depend on the others."""
    return traits.layout != "dense" and (traits.square or traits.deterministic)


def _is_narrow_model(traits: Traits) -> bool:
    """But not in a batch that keeps the device busy, unless its sequences' bits must not depend on each other."""
    width = traits.heads * traits.head_size
    return _is_batch_blind(traits) and width <= 512 and (traits.deterministic or traits.q_length * width < 2**23)


def _has_few_queries(traits: Traits) -> bool:
    queries = traits.q_length * (traits.sequences if traits.layout == "dense" else 1)
    short = queries < 128 * traits.sequences and not traits.bias_grad  # for which the others take a pass more
    return not _is_batch_blind(traits) and (short or queries * traits.heads < 2**14)


def _trains_wide_float32(traits: Traits) -> bool:
    return traits.dtype == torch.float32 and traits.training and _size(traits) > 64 and _is_one_call(traits)


def _cudnn_beats_triton(traits: Traits) -> bool:
    very_long = _size(traits) == 64 and traits.k_length > 2**15 and not (traits.training or traits.causal)
    return _has_settled_shape(traits) and (_size(traits) > 128 or very_long)


def _cudnn_beats_hopper(traits: Traits) -> bool:
    """Above head size 128 our backward wins, but the forward alone only on some calls."""
    is_long_or_full = not traits.causal or traits.k_length > 2048
    ours = _size(traits) > 128 if traits.training else _size(traits) > 192 and is_long_or_full
    return _cudnn_beats_triton(traits) and not ours


def _h100_seconds(call: Call) -> tuple[float, float]:
    """What a forward's matmuls need, if no key is hidden, and what its memory traffic does."""
    moved = 2 * (call.q.numel() + call.k.numel()) * call.q.element_size()
    return 4 * call.q.numel() * call.k.shape[1] / 400e12, moved / 2.5e12


def _is_host_bound_on_h100(call: Call) -> bool:
    """With its backward, torch's kernel then takes about as long as our Python."""
    return max(_h100_seconds(call)) < 30e-6


def _cudnn_keeps_up_on_h100(call: Call) -> bool:
    """Its forward is as fast as ours, so our host time shows for longer. So is its backward, but on short sequences."""
    if call.mask is not None or call.bias is not None:
        return False
    computing, moving = _h100_seconds(call)
    computing /= 2 if call.right == 0 else 1
    return computing < 80e-6 and moving < 40e-6 if call.training else max(computing, moving) < 600e-6


_HOPPER = Policy(
    (
        Rule("hopper", lambda traits: _size(traits) > 256, ("triton",), "at this head size it is unproven on a GPU"),
        Rule("hopper", _is_narrow_model, ("triton",), "narrow models are bound by the host, where it costs more"),
        Rule("hopper", _has_few_queries, ("triton",), "few queries do not fill its tiles"),
        Rule("hopper", _cudnn_beats_hopper, ("cudnn",), "cuDNN is faster at this head size and length"),
        Rule("triton", _cudnn_beats_triton, ("cudnn",), "cuDNN is faster at this head size and length"),
        Rule("triton", _trains_wide_float32, ("efficient",), "its float32 backward is slower above head size 64"),
        Rule("cudnn", lambda traits: not _has_settled_shape(traits), _TORCH, _PLANNING),
    ),
    _is_host_bound_on_h100,
    _cudnn_keeps_up_on_h100,
    _has_settled_shape,
)
# Torch too finds cuDNN's plans worthwhile only on Hopper and data-centre Blackwell.
POLICIES = {"sm90": _HOPPER, "sm100": _vendor_first(_has_settled_shape), "sm103": _vendor_first(_has_settled_shape)}
OTHER_GPUS = _vendor_first(lambda traits: False)
NO_RULES = Policy()


@functools.cache
def policy_for(device: torch.device) -> Policy:
    if device.type != "cuda":
        return NO_RULES
    if torch.version.hip is not None:
        return OTHER_GPUS
    return POLICIES.get("sm{}{}".format(*torch.cuda.get_device_capability(device)), OTHER_GPUS)


def rules_for(traits: Traits) -> list[Rule]:
    """The device's rules that apply, then those that `anyattn tune` measured for the class of call."""
    rules = [rule for rule in policy_for(traits.device).rules if rule.applies(traits)]
    ranking = profile.active(traits.device).routes.get(profile.call_class(traits) or "", [])
    if traits.layout == "dense" or traits.may_sync:  # the vendors' packed calls sync
        ranking = [name for name in ranking if name != "cudnn" or _has_settled_shape(traits)]
        for at, name in enumerate(ranking):
            rules.append(Rule(name, bool, tuple(ranking[:at]), "`anyattn tune` measured a faster backend"))
    return rules


def measured_fault(backend: str, traits: Traits) -> str | None:
    is_wrong = backend in profile.active(traits.device).wrong.get(profile.call_class(traits) or "", ())
    return "gave a wrong result for such calls under `anyattn tune`" if is_wrong else None
