"""Checks the arguments of `attention` and turns them into a Call."""

import math
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_any_autocast_enabled
from anyattn.core.block_mask import BlockMask, as_block_mask
from anyattn.core.call import Call
from anyattn.core.integers import MAX_TOKENS, as_int
from anyattn.core.memory import with_memory
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.core.settings import normalize

Window = tuple[int | None, int | None]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    packing: Packing | None = None,
    kv_packing: Packing | None = None,
    causal: bool | str = False,
    window: Window | None = None,
    scale: float | None = None,
    mask: Tensor | RangeMask | None = None,
    block_mask: BlockMask | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Call:
    """Raises ValueError or TypeError for a bad argument. It draws no noise and reads no device value."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, got {', '.join(type(x).__name__ for x in (q, k, v))}")
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record anyattn's attention, whose kernels and sizes are chosen in Python: "
            "use torch.export or torch.compile, or anyattn.sdpa, which is traced as torch's operator"
        )
    q, k, v = with_memory("q", q), with_memory("k", k), with_memory("v", v)
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    if kv_packing is None or _same(packing, kv_packing):
        kv_packing = packing
    sequences = _check_tensors(q, k, v, packing, kv_packing)
    left, right, top_left = _band(causal, window)
    ranges = None
    if isinstance(mask, RangeMask):
        ranges, mask = _checked_ranges(mask, q, k, kv_packing), None
    if kv_packing is not None:
        if mask is not None or bias is not None or block_mask is not None:
            raise ValueError(
                "mask, bias and block_mask need a dense call, got a packing as well (a RangeMask would do)"
            )
        if kv_packing.layout == "groups" or (packing is not None and packing.layout == "groups"):
            if packing is not kv_packing or right != 0:
                raise ValueError("a tree, as from from_groups, needs causal=True and no other kv_packing")
            top_left = True
    if mask is not None:
        mask = _score_shaped("mask", mask, q, k)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be bool (True takes part), got {mask.dtype}; pass an additive mask as bias")
    if bias is not None:
        bias = _floating("bias", _score_shaped("bias", bias, q, k))
    if block_mask is not None:
        block_mask = _checked_blocks(block_mask, q, k, (left, right, top_left))
    if alibi_slopes is not None:
        alibi_slopes = _per_head("alibi_slopes", alibi_slopes, q, sequences)
        if packing is not None and packing.layout == "groups" and alibi_slopes.shape[0] > 1:
            raise ValueError("alibi_slopes must be [H] with a tree, as from from_groups, whose sequences share keys")
    if sinks is not None:
        sinks = _per_head("sinks", sinks, q, None)
    if softcap is not None and (softcap := _number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if dropout != 0.0 and not 0 <= (dropout := _number("dropout", dropout)) <= 1:
        raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
    grad = torch.is_grad_enabled()
    bias_grad = grad and bias is not None and bias.requires_grad
    sinks_grad = sinks is not None and sinks.requires_grad
    training = grad and (q.requires_grad or k.requires_grad or v.requires_grad or bias_grad or sinks_grad)
    return Call(
        q,
        k,
        v,
        q.shape[-1] ** -0.5 if scale is None else _number("scale", scale),
        packing,
        kv_packing,
        left,
        right,
        top_left,
        mask,
        bias,
        block_mask,
        None,
        alibi_slopes,
        softcap,
        sinks,
        float(dropout),
        None,
        bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        training,
        bias_grad,
        bool(return_lse),
        False,
        ranges,
        None,
    )


def autocast(x: Tensor) -> Tensor:
    """As autocast treats the inputs of torch's own attention."""
    dtype = autocast_dtype(x.device)
    return x.to(dtype) if dtype not in (None, x.dtype) and x.is_floating_point() and x.dtype != torch.float64 else x


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def _same(packing: Any, other: Any) -> bool:
    """By their tensors, since a trace loses the identity of other objects."""
    if not (isinstance(packing, Packing) and isinstance(other, Packing)) or other.parts[2] is not None:
        return False
    return packing.parts[0] is other.parts[0] and packing.layout == other.layout


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, kv_packing: Packing | None) -> int:
    """Returns the number of sequences."""
    if not (q.dtype == k.dtype == v.dtype and q.dtype in _FLOATS):
        raise TypeError(
            f"q, k and v must share one dtype of float16, bfloat16, float32 or float64, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, got {q.device}, {k.device} and {v.device}")
    for name, value in (("packing", packing), ("kv_packing", kv_packing)):
        if value is not None and not isinstance(value, Packing):
            raise TypeError(f"{name} must be an anyattn.Packing, got {type(value).__name__}")
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    cache = kv_packing is not None and kv_packing.layout in ("cache", "paged")
    if packing is not None and packing.layout in ("cache", "paged"):
        raise ValueError("packing comes from from_cache, which describes keys and values: pass it as kv_packing")
    if packing is None and kv_packing is not None and not cache:
        raise ValueError("kv_packing needs a packing for the queries too, unless it comes from from_cache")
    if len(q_shape) != (4 if packing is None else 3):
        need = "[B, S, H, D], or [T, H, D] with a packing" if packing is None else "[T, H, D] with a packing"
        raise ValueError(f"q must be {need}, got shape {tuple(q_shape)}")
    if len(k_shape) != (4 if kv_packing is None or cache else 3):
        need = "[B, S, Hk, D]" if kv_packing is None or cache else "[T, Hk, D] with a packing"
        raise ValueError(f"k must be {need}, got shape {tuple(k_shape)}")
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(f"v must have k's shape but for the head size, got v {tuple(v_shape)} and k {tuple(k_shape)}")
    if q_shape[-1] != k_shape[-1] or q_shape[-1] == 0 or v_shape[-1] == 0:
        raise ValueError(
            f"q and k must have one head size, and v's too must be positive, "
            f"got {q_shape[-1]}, {k_shape[-1]} and {v_shape[-1]}"
        )
    if k_shape[-2] == 0 or q_shape[-2] == 0 or q_shape[-2] % k_shape[-2]:
        raise ValueError(
            f"k's heads must divide q's, got {k_shape[-2]} and {q_shape[-2]} "
            f"(k {tuple(k_shape)} and q {tuple(q_shape)}; heads are the second axis from the end)"
        )
    if q_shape[-3] > MAX_TOKENS or k_shape[-3] > MAX_TOKENS:
        raise ValueError(f"q and k have {q_shape[-3]} and {k_shape[-3]} tokens; the limit is {MAX_TOKENS}")
    sequences = q_shape[0] if packing is None else packing.count
    if kv_packing is not None and kv_packing is not packing and kv_packing.count != sequences:
        raise ValueError(f"kv_packing must have the queries' {sequences} sequences, got {kv_packing.count}")
    if (kv_packing is None or kv_packing.layout == "cache") and k_shape[0] != sequences:
        raise ValueError(f"k must have the queries' batch size {sequences}, got shape {tuple(k_shape)}")
    return sequences


def _band(causal: Any, window: Any) -> tuple[int | None, int | None, bool]:
    top_left = False
    if isinstance(causal, str):
        corner = normalize(causal).replace("-", "").replace("_", "")
        top_left = corner == "topleft"
        if not top_left and corner != "bottomright":
            raise ValueError(f"causal must be a bool, 'bottom_right' or 'top_left', got {causal!r}")
    elif causal not in (True, False, None):
        raise TypeError(f"causal must be a bool, 'bottom_right' or 'top_left', got {causal!r}")
    if window is None:
        return None, 0 if causal else None, top_left
    if isinstance(window, str) or not hasattr(window, "__len__") or len(window) != 2:
        raise TypeError(f"window must be (left, right), such as (W - 1, 0) for the last W keys, got {window!r}")
    left, right = _side(window[0]), _side(window[1])
    return left, 0 if causal else right, top_left


def _side(side: Any) -> int | None:
    return None if side is None else min(as_int("each side of window (None is unbounded)", side), MAX_TOKENS)


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, got a tensor that needs a gradient")
    if not isinstance(value, float):
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number, got {value!r}")
        value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def _beside(name: str, value: Any, q: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.device != q.device:
        raise ValueError(f"{name} must be on q's device {q.device}, got {value.device}")
    return with_memory(name, value)


def _floating(name: str, value: Tensor) -> Tensor:
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be a floating-point tensor, got {value.dtype}")
    return value


def _score_shaped(name: str, value: Any, q: Tensor, k: Tensor) -> Tensor:
    value = _beside(name, value, q)
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    return broadcastable(name, value, scores, "[B, H, Sq, Sk] =")


def broadcastable(name: str, value: Tensor, shape: tuple[int, ...], label: str) -> Tensor:
    """`value` with four axes, each 1 or that of `shape`."""
    if value.dim() > 4 or any(got != 1 and got != need for got, need in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} must broadcast to {label} {shape}, got shape {tuple(value.shape)}")
    return value if value.dim() == 4 else value[(None,) * (4 - value.dim())]


def _checked_ranges(mask: RangeMask, q: Tensor, k: Tensor, keys: Packing | None) -> Tensor:
    if keys is not None and keys.layout != "packed":
        raise ValueError(f"a RangeMask cannot be combined with a {'tree' if keys.layout == 'groups' else 'cache'}")
    ranges, batch = mask.ranges_for(q), q.shape[0] if keys is None else 1
    if (ranges.shape[0] != 1 and ranges.shape[0] != batch) or ranges.shape[1] != k.shape[-3]:
        rows = f"a batch of 1 or {batch}" if batch != 1 else "a batch of 1"
        raise ValueError(f"a RangeMask needs {rows}, and {k.shape[-3]} keys, got {mask}")
    return ranges


def _checked_blocks(block_mask: Any, q: Tensor, k: Tensor, band: tuple[int | None, int | None, bool]) -> BlockMask:
    blocks = as_block_mask(block_mask, q.shape[1], k.shape[1], q.shape[0], q.shape[2], band)
    grid, (rows, keys) = _beside("block_mask", blocks.grid, q), blocks.block_size
    shape = grid.shape
    need = (q.shape[0], q.shape[2], -(-q.shape[1] // rows), -(-k.shape[1] // keys))
    if any(shape[axis] != need[axis] and (axis > 1 or shape[axis] != 1) for axis in range(4)):
        raise ValueError(f"block_mask's grid must be {need}, or have 1 for batch or heads, got {tuple(shape)}")
    return blocks if grid is blocks.grid else BlockMask(grid, blocks.block_size)


def _per_head(name: str, value: Any, q: Tensor, sequences: int | None) -> Tensor:
    value, heads = _floating(name, _beside(name, value, q)), q.shape[-2]
    if value.shape == (heads,):
        return value if sequences is None else value[None]
    if sequences is None or (value.shape != (sequences, heads) and value.shape != (1, heads)):
        need = f"[{heads}]" if sequences is None else f"[{heads}] or [{sequences}, {heads}]"
        raise ValueError(f"{name} must be {need}, got shape {tuple(value.shape)}")
    return value
