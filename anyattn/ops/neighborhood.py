"""Neighbourhood attention over one, two or three token axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from anyattn.core.neighborhood import PerAxis, as_grids, describe_neighborhood
from anyattn.platforms.selection import platform_for


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    causal: bool | Sequence[bool] = False,
    scale: float | None = None,
    grids: Sequence[Sequence[int]] | Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Each token attends to a box of tokens around it, with NATTEN's meaning.

    q: `[B, *axes, H, D]`, k: `[B, *axes, Hk, D]`, v: `[B, *axes, Hk, Dv]` -> `[B, *axes, H, Dv]`, for 1 to 3 axes.
    With `grids`, they are `[T, ...]`: samples laid end to end, each flattened row-major.

    `window`, `stride`, `dilation` and `causal` are each one value, or one per axis. On an axis of 7 tokens:

        window=4                 0123 0123 0123 1234 2345 3456 3456   (the keys of queries 0 to 6)
        window=3, stride=3       012  012  012  345  345  345  456
        window=3, dilation=2     024  135  024  135  246  135  246
        window=3, causal=True    0    01   012  123  234  345  456

    Args:
        window: keys on the axis, or None or -1 for all. At a border it slides inwards; if causal, it is cut short.
        stride: how many neighbouring queries share a window. It never shrinks the output.
        dilation: the step between keys. `window * dilation` must fit the axis, unless the axis has one token.
        causal: no key after the query on that axis.
        grids: each sample's shape, such as `[(32, 32), (24, 40)]`. Tokens past the last sample give 0.
        scale, deterministic, return_lse, backend: as for `attention`.
    """
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, got {', '.join(type(x).__name__ for x in (q, k, v))}")
    if q.dim() not in ((4, 5, 6) if grids is None else (3,)):
        need = "[B, 1 to 3 axes, H, D], or [T, H, D] with grids" if grids is None else "[T, H, D] with grids"
        raise ValueError(f"q must be {need}, got shape {tuple(q.shape)}")
    tokens = q.shape[:-2]
    if k.shape[:-2] != tokens or v.shape[:-2] != tokens:
        raise ValueError(
            f"k and v must have q's shape before the heads, {tuple(tokens)}, got {tuple(k.shape)} and {tuple(v.shape)}"
        )
    shapes = (tuple(tokens[1:]),) if grids is None else as_grids(grids)
    neighborhood = describe_neighborhood(shapes, window, stride, dilation, causal)
    used = sum([math.prod(shape) for shape in shapes])
    if grids is None:
        q, k, v = [x.flatten(1, -3) for x in (q, k, v)]
    elif used > tokens[0]:
        raise ValueError(f"grids hold {used} tokens, more than q's {tokens[0]}")
    else:
        q, k, v = [(x if used == tokens[0] else x[:used])[None] for x in (q, k, v)]
    options = False, None, scale, None, 0.0, deterministic, return_lse
    out, lse = platform_for(q.device).attention(q, k, v, None, None, (), options, backend, neighborhood)
    out = _restored(out, tokens, 0.0)
    return (out, _restored(lse, tokens, -math.inf)) if return_lse else out


def _restored(x: Tensor, tokens: Sequence[int], fill: float) -> Tensor:
    """`[B, flat tokens, ...]` with the caller's token axes."""
    if len(tokens) > 1:
        return x.unflatten(1, tokens[1:])
    spare = tokens[0] - x.shape[1]
    return F.pad(x.squeeze(0), (0, 0) * (x.dim() - 2) + (0, spare), value=fill) if spare else x.squeeze(0)


def spatio_temporal_attention(q: Tensor, k: Tensor, v: Tensor, window: PerAxis, **options: Any) -> Any:
    """`neighborhood_attention` on `[B, time, height, width, H, D]`, causal in time only."""
    if "causal" in options:
        raise TypeError(
            "spatio_temporal_attention is causal in time only; for other choices use neighborhood_attention"
        )
    return neighborhood_attention(q, k, v, window, causal=(True, False, False), **options)
