"""FLOP formulas for `torch.utils.flop_counter`. Importing that module imports Triton, so they wait until it is loaded.

A forward is `2 * pairs * heads * (D + Dv)` and a backward `2 * pairs * heads * (3 * D + 2 * Dv)`, over the pairs
inside the causal band or window. Masks are not read.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import active_dispatch_modes
from anyattn.core.call import Call
from anyattn.core.packing import Packing


def register(unflatten: Callable[..., tuple[Call, Any]]) -> None:
    """Adds the formulas to torch's registry, and to the running counters, which have copied it."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    counters = [getattr(mode, "counter", mode) for mode in active_dispatch_modes()]
    running = [counter.flop_registry for counter in counters if isinstance(counter, module.FlopCounterMode)]
    for formulas in (module.flop_registry, *running):
        formulas.setdefault(torch.ops.anyattn.attention, functools.partial(_flops, unflatten, 0, 1, 1))
        formulas.setdefault(torch.ops.anyattn.attention_backward, functools.partial(_flops, unflatten, 4, 3, 2))


def _flops(unflatten: Any, skipped: int, per_key: int, per_value: int, *arguments: Any, **results: Any) -> int:
    call, _ = unflatten(*arguments[skipped:])
    return 2 * _pairs(call) * call.q.shape[-2] * (per_key * call.q.shape[-1] + per_value * call.v.shape[-1])


def _pairs(call: Call) -> int:
    if (near := call.neighborhood) is not None:
        return call.q.shape[0] * call.q.shape[1] * math.prod(near.window)
    if (keys := call.kv_packing) is None:
        return call.q.shape[0] * _band_pairs(call, call.q.shape[1], call.k.shape[1])
    if not _readable(keys):  # without data, the sequences count as equally long
        q_len, k_len = (x.shape[-3] // (max(keys.count, 1) if x.dim() == 3 else 1) for x in (call.q, call.k))
        return keys.count * _band_pairs(call, q_len, k_len)
    q_lens = [call.q.shape[1]] * keys.count if call.packing is None else call.packing.lengths.tolist()
    prompts = [0] * keys.count if keys.groups is None else keys.groups[:, 1].tolist()
    return sum(_band_pairs(call, q, k + p, p) for q, k, p in zip(q_lens, keys.lengths.tolist(), prompts))


def _readable(packing: Packing) -> bool:
    return type(packing.cu_seqlens) is Tensor and not packing.cu_seqlens.is_meta


def _band_pairs(call: Call, q_len: int, k_len: int, before: int = 0) -> int:
    shift = before if call.top_left else k_len - q_len

    def keys_below(offset: int) -> int:
        """The sum over queries i of `clamp(i + offset, 0, k_len)`."""
        return _ramp(q_len + offset) - _ramp(offset) - _ramp(q_len + offset - k_len) + _ramp(offset - k_len)

    seen = q_len * k_len if call.right is None else keys_below(shift + call.right + 1)
    return seen - (0 if call.left is None else keys_below(shift - call.left))


def _ramp(end: int) -> int:
    end = torch.sym_max(end, 0)
    return end * (end - 1) // 2
