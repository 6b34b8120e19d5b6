"""Kernels for torch's flash attention operators, on which its `varlen_attn` and, on a GPU, its flash `sdpa` rest."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.flash_operators import BACKWARD, FORWARD, dispatch_key
from anyattn.platforms.selection import current_platform
from anyattn.shims.flash_attn import _passes
from anyattn.shims.flash_attn._conventions import call_of, sequences_of

_serving = threading.local()


class Override:
    """Serves both operators on the CPU and on the platform's device, until `remove()`."""

    def __init__(self) -> None:
        self.library: Any = torch.library.Library("aten", "IMPL")
        for key in {dispatch_key("cpu"), dispatch_key(current_platform().device_type)}:
            for name, ours in ((FORWARD, _forward), (BACKWARD, _backward)):
                original = None
                with contextlib.suppress(RuntimeError):  # only CUDA has one
                    original = torch.library.get_kernel(f"aten::{name}", key)
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                    kernel = functools.partial(_serve, ours, original)
                    self.library.impl(name, kernel, key, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        self.library = None  # torch takes a library's kernels back when it is freed


def _serve(ours: Callable[..., Any], original: Any, keyset: Any, *arguments: Any, **options: Any) -> Any:
    """Torch's kernel keeps the calls of our own backends, and dropout, whose state has a form that only it reads."""
    dropout = arguments[7 if ours is _forward else 10]
    if original is not None and (dropout or getattr(_serving, "now", False)):
        return original.call_boxed(keyset, *arguments, **options)
    if dropout:
        raise ValueError(f"torch's flash attention operator takes no dropout on {arguments[0].device.type}")
    _serving.now = True
    try:
        return ours(*arguments, **options)
    finally:
        _serving.now = False


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    k, v, packings = sequences_of(k, v, cu_seq_q, cu_seq_k, seqused_k, block_table)
    window = window_size_left, window_size_right
    call = call_of(q, k, v, packings, 0.0, scale, is_causal, window, None, alibi_slopes, num_splits == 1)
    out, lse, no_mask, _ = _passes.forward(call, False)
    if out.shape == q.shape and out.stride() != (like := torch.empty_like(q)).stride():  # which compiled graphs expect
        out = like.copy_(out)
    return out, lse, q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64), no_mask


def _backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, ...]:
    packings = sequences_of(k, v, cu_seq_q if q.dim() == 3 else None, cu_seq_k)[2]
    call = call_of(q, k, v, packings, 0.0, scale, is_causal, (window_size_left, window_size_right), None, None)
    gradients = tuple(map(torch.empty_like, (q, k, v)))
    _passes.backward(call, grad_out, out, lse, gradients, None)
    return gradients
