"""The attention interface: transformers' keywords, translated to `anyattn.attention`."""

from typing import Any

import torch
from torch import Tensor, nn

from anyattn.core.packing import Packing
from anyattn.ops.attention import attention
from anyattn.ops.padding import pad, unpad
from anyattn.shims.transformers.layout import layout_for
from anyattn.shims.transformers.mask import LazyMask, Plan, additive
from anyattn.shims.transformers.pattern import Pattern
from anyattn.shims.transformers.stated import Marks

_REFUSED = {
    "block_indices": "a selection of key blocks",
    "head_mask": "a factor on each head's weights",
    "read_index": "continuous batching's paged cache",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """query: `[B, H, Sq, D]`, key: `[B, Hk, Sk, D]`, value: `[B, Hk, Sk, Dv]` -> `[B, Sq, H, Dv]`, and no weights."""
    for name, meaning in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise ValueError(f'attn_implementation="anyattn" cannot honour {name}, {meaning}; use "eager"')
    if query.dim() != 4:
        raise ValueError(f"query must be [B, H, Sq, D], got shape {tuple(query.shape)}")
    marks = _marks(kwargs)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    plan, mask, bias, window = _read_mask(module, attention_mask, q, k, kwargs)
    causal, reach = plan.pattern.causal, plan.pattern.reach
    if (position_bias := kwargs.get("position_bias")) is not None:
        bias = position_bias if bias is None else bias + position_bias
    if (indices := kwargs.get("indices")) is not None:
        selected = _selected(indices, q, k)
        mask = selected if mask is None else mask & selected
    if causal and plan.past is not None and (written := plan.past + q.shape[1]) < k.shape[1]:
        # A static cache ends in unwritten slots. Without them, the diagonal is bottom-right again.
        k, v, mask, bias = k[:, :written], v[:, :written], _first_keys(mask, written), _first_keys(bias, written)

    token_sinks = kwargs.get("sinks")
    dense = mask is not None or bias is not None or token_sinks is not None or plan.evaluated is not None
    layout = layout_for(plan, marks, q, k.shape[1], dense)
    options: dict[str, Any] = {
        "causal": causal,
        "window": window if reach is None or reach >= k.shape[1] - 1 else (reach, reach),
        "scale": scaling,
        "softcap": kwargs.get("softcap") or None,
        "sinks": kwargs.get("s_aux"),
        "dropout": dropout or 0.0,
        "deterministic": bool(kwargs.get("deterministic")),
    }
    if layout.packing is not None:
        packed = _tokens(q, layout.q_rows), _tokens(k, layout.k_rows), _tokens(v, layout.k_rows)
        out = attention(*packed, packing=layout.packing, kv_packing=layout.kv_packing, **options)
        out = out.unflatten(0, q.shape[:2]) if layout.q_rows is None else pad(out, layout.q_rows)
        return out.contiguous(), None
    if layout.mask is not None:
        mask = layout.mask if mask is None else mask & layout.mask
    if token_sinks is None:
        return attention(q, k, v, mask=mask, bias=bias, **options).contiguous(), None
    # A sink for each token, `[B, H, Sq, 1]`, takes its share of the weight after the fact.
    out, lse = attention(q, k, v, mask=mask, bias=bias, return_lse=True, **options)
    share = torch.sigmoid(lse[..., None] - token_sinks.transpose(1, 2))
    return (out * share).to(out.dtype).contiguous(), None


def _marks(kwargs: dict[str, Any]) -> Marks:
    packing, cu_q, cu_k = kwargs.get("packing"), kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if packing is not None and not isinstance(packing, Packing):
        raise TypeError(f"packing must be an anyattn.Packing, got {type(packing).__name__}")
    if packing is not None:
        if (receipt := kwargs.get("packing_receipt")) is not None and not torch.compiler.is_compiling():
            receipt.signed = True
        return Marks(packing, None, None, kwargs.get("position_ids"))
    if (cu_q is None) != (cu_k is None):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together, got only one")
    if cu_q is not None and not (isinstance(cu_q, Tensor) and isinstance(cu_k, Tensor)):
        cu_q, cu_k = torch.as_tensor(cu_q), torch.as_tensor(cu_k)
    return Marks(None, cu_q, cu_k, kwargs.get("position_ids"))


def _read_mask(
    module: nn.Module, given: Any, q: Tensor, k: Tensor, kwargs: dict[str, Any]
) -> tuple[Plan, Tensor | None, Tensor | None, Any]:
    """A plan, and the bool mask, additive mask and `(left, right)` window that apply on top of it."""
    shape = q.shape[0], q.shape[1], k.shape[1]
    if given is None:
        causal = _is_causal(module, kwargs)
        plan = Plan(shape, q.device, shape[2] - shape[1] if causal else None, causal)
        window = kwargs.get("sliding_window")
        if window is None or isinstance(window, (tuple, list)):
            plan.pattern = Pattern(causal)
            return plan, None, None, window and tuple(None if side < 0 else side for side in window)
        plan.pattern = Pattern(causal, window - 1)
        return plan, None, None, None
    decoder = False
    if isinstance(given, LazyMask):
        plan = given.plan
        if plan.additive is None and plan.shape == shape:
            return plan, None, None, None
        if plan.additive is None and plan.evaluated is None and plan.keep is None and plan.pattern == Pattern():
            return Plan(shape, q.device, None, False), None, None, None  # it hides nothing, at any size
        given, decoder = additive(given), plan.decoder and not plan.past
    if not isinstance(given, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(given).__name__}")
    if given.dim() < 3 or not (given.dtype == torch.bool or given.is_floating_point()):
        raise ValueError(
            "a layer's attention_mask must be bool or additive, and broadcast to [B, H, Sq, Sk], "
            f"got {given.dtype} of shape {tuple(given.shape)}"
        )
    given, plan = _first_keys(given, shape[2]), Plan(shape, q.device, None, decoder)
    return (plan, given, None, None) if given.dtype == torch.bool else (plan, None, given, None)


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("is_causal") is not None:
        return bool(kwargs["is_causal"])
    # Under eager, transformers' own layers see every key when they get no mask, so some never state it.
    return bool(getattr(module, "is_causal", not type(module).__module__.startswith("transformers.models.")))


def _selected(indices: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """indices: `[B, Sq, picks]`, the keys that each query may see, with -1 for none -> bool `[B, 1, Sq, Sk]`."""
    if indices.dim() != 3 or indices.shape[:2] != q.shape[:2]:
        raise ValueError(f"indices must be [{q.shape[0]}, {q.shape[1]}, picks], got shape {tuple(indices.shape)}")
    keys = k.shape[1]
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return places.new_zeros((*q.shape[:2], keys + 1), dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]


def _first_keys(x: Any, count: int) -> Any:
    return x if x is None or x.shape[-1] <= count else x[..., :count]


def _tokens(x: Tensor, rows: Packing | None) -> Tensor:
    return x.flatten(0, 1) if rows is None else unpad(x, rows)
