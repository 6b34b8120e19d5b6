"""Turns the arguments of torch's `scaled_dot_product_attention` into a Call."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_any_autocast_enabled
from anyattn.compat.sdpa import TORCH_SDPA, causal_bias_as_mask
from anyattn.core.call import Call
from anyattn.core.describe import autocast, describe

# query, key, value, attn_mask, dropout_p, is_causal, scale and enable_gqa
Arguments = tuple[Tensor, Tensor, Tensor, Any, float, bool, float | None, bool]

CAUSAL_BIAS_MODULE = "torch.nn.attention.bias"

_PLAIN = (Tensor, torch.nn.Parameter)


class SdpaArgumentError(ValueError, RuntimeError):
    """A bad argument. It is a RuntimeError too, because callers of torch's function catch that."""


def call_torch(*arguments: Any, function: Callable[..., Tensor] = TORCH_SDPA) -> Tensor:
    """`arguments` are torch's eight, all by position."""
    query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
    if mask is not None and type(mask) is not Tensor and is_causal_bias(mask):
        # It knows only the current `F.scaled_dot_product_attention`, and to any other function is garbage.
        causal, mask = _alignment(mask, query, key, is_causal)
        is_causal = causal == "top_left"
        mask = causal_bias_as_mask(arguments[3], query.device) if causal is True else mask
    return function(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def is_causal_bias(mask: Any) -> bool:
    # Its module imports the compiler, and no instance exists until someone else has paid for that.
    module = sys.modules.get(CAUSAL_BIAS_MODULE)
    return module is not None and isinstance(mask, module.CausalBias)


def only_torch_serves(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """Whether an argument is nested, empty, a subclass with its own meaning or no tensor, or TorchScript is tracing."""
    return (
        type(query) not in _PLAIN
        or type(key) not in _PLAIN
        or type(value) not in _PLAIN
        or query.is_nested
        or key.is_nested
        or value.is_nested
        or (mask is not None and (mask.is_nested if type(mask) in _PLAIN else not is_causal_bias(mask)))
        or torch.jit.is_tracing()
        or query.numel() == 0
        or key.numel() == 0
        or value.numel() == 0
    )


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[Call, tuple[int, ...]]:
    """`[..., S, D]` tensors, none empty, as a Call on views of them; and the leading axes of the result."""
    if not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        raise TypeError(f"is_causal and enable_gqa must be bool, got {is_causal!r} and {enable_gqa!r}")
    if mask is not None and type(mask) not in _PLAIN:
        causal, mask = _alignment(mask, query, key, is_causal)
    else:
        causal = "top_left" if is_causal else False
    given, mask = (None, None) if mask is None else (mask.shape, compact(mask))
    if is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    _check_types(query, key, value, mask, dropout_p)
    leading, scores = _leading_axes(query, key, value, enable_gqa)
    if given is not None and not _broadcasts(given, scores):
        raise SdpaArgumentError(f"attn_mask must broadcast to the scores' shape {scores}, got {tuple(given)}")
    if not (query.dim() == key.dim() == 4 and key.shape[:2] == value.shape[:-2] and _fits(query, key, leading)):
        query, key, value, mask = _as_rank4(query, key, value, mask, leading, enable_gqa)
    hides = mask is not None and mask.dtype == torch.bool
    call = describe(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=causal,
        scale=scale,
        mask=mask if hides else None,
        bias=None if hides else mask,
        dropout=dropout_p,
    )
    return call, leading


def restore(out: Tensor, leading: tuple[int, ...]) -> Tensor:
    """A Call's output `[B, Sq, H, Dv]` -> `[*leading, Sq, Dv]`."""
    out = out.transpose(1, 2)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _alignment(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> tuple[bool | str, Tensor | None]:
    """A CausalBias as the `causal` option, or as a mask if it only broadcasts to these lengths."""
    if is_causal:
        raise SdpaArgumentError("is_causal must be False when attn_mask is a CausalBias")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return "top_left", None
    if query.shape[-2:-1] == (bias.seq_len_q,) and key.shape[-2:-1] == (bias.seq_len_kv,):
        return True, None
    return False, causal_bias_as_mask(bias, query.device)


def compact(mask: Tensor) -> Tensor:
    """With `expand` undone, unless it needs its gradient, and cast if autocast asks."""
    if 0 in (strides := mask.stride()) and not (mask.requires_grad and torch.is_grad_enabled()):
        mask = mask[tuple(slice(1) if step == 0 else slice(None) for step in strides)]
    return autocast(mask) if is_any_autocast_enabled() else mask


def _check_types(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> None:
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        raise SdpaArgumentError(
            f"query, key and value must share one floating-point dtype, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise SdpaArgumentError(f"attn_mask must be bool, float32 or the query's {query.dtype}, got {mask.dtype}")
    if not query.device == key.device == value.device or (mask is not None and mask.device != query.device):
        devices = ", ".join(str(x.device) for x in (query, key, value, mask) if x is not None)
        raise SdpaArgumentError(f"query, key, value and attn_mask must be on one device, got {devices}")
    if not 0 <= dropout_p <= 1:
        raise SdpaArgumentError(f"dropout_p must be from 0 to 1, got {dropout_p}")


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The result's leading axes, and the scores' whole shape."""
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if min(len(q), len(k), len(v)) < 2 + grouped:
        need = "have rank 3 or more with enable_gqa" if grouped else "have rank 2 or more"
    elif q[-1] != k[-1] or k[-2] != v[-2]:
        need = "be [..., Sq, D], [..., Sk, D] and [..., Sk, Dv]"
    elif grouped and (q[-3] % k[-3] or q[-3] % v[-3]):
        need = "have key and value heads that divide the query's"
    else:
        k_axes, v_axes = ((*k[:-3], q[-3]), (*v[:-3], q[-3])) if grouped else (k[:-2], v[:-2])
        scores = _broadcast(q[:-2], k_axes)
        leading = None if scores is None else _broadcast(scores, v_axes)
        if scores is not None and leading is not None:
            return leading, (*scores, q[-2], k[-2])
        need = "have leading axes that broadcast (grouped heads need enable_gqa=True)"
    raise SdpaArgumentError(f"query, key and value must {need}, got {q}, {k} and {v}")


def _broadcast(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...] | None:
    """As `torch.broadcast_shapes`, whose first call imports SymPy."""
    if one == other:
        return one
    pairs = zip((1,) * (len(other) - len(one)) + one, (1,) * (len(one) - len(other)) + other)
    shape = tuple(b if a == 1 else a for a, b in pairs)
    return shape if _broadcasts(other, shape) else None


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    return len(shape) <= len(target) and all(got == 1 or got == need for got, need in zip(shape[::-1], target[::-1]))


def _fits(query: Tensor, key: Tensor, leading: tuple[int, ...]) -> bool:
    return query.shape[:2] == leading and key.shape[0] == leading[0]


def _as_rank4(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, leading: tuple[int, ...], grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`[B, H, S, D]` with one batch size and one number of key and value heads. The mask keeps its axes of 1."""
    rank = max(len(leading), 1) + 2
    tensors = [x[(None,) * (rank - x.dim())] for x in (query, key, value, *(() if mask is None else (mask,)))]
    if rank == 3:
        # A lone leading axis is a batch unless it is grouped: kernels are specialised on heads, never on batch.
        tensors = [x.unsqueeze(0 if grouped else 1) for x in tensors]
        leading = (1, *leading) if grouped else (*(leading or (1,)), 1)
    query, key, value = tensors[:3]
    batch, k_heads, v_heads = leading[:-1], key.shape[-3], value.shape[-3]
    kv_heads = k_heads if k_heads == v_heads else math.lcm(operator.index(k_heads), operator.index(v_heads))

    def merged(x: Tensor, heads: int) -> Tensor:
        if x.shape[-3] != 1 and x.shape[-3] != heads:
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        return x.expand(*batch, heads, -1, -1).flatten(0, -4)

    if mask is not None:
        mask = tensors[3]
        mask = mask.flatten(0, -4) if all(size == 1 for size in mask.shape[:-3]) else merged(mask, mask.shape[-3])
    return merged(query, leading[-1]), merged(key, kv_heads), merged(value, kv_heads), mask
