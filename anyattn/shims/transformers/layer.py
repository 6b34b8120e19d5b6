"""The attention interface: transformers' keywords, translated to `anyattn.attention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyattn.compat.modules import in_context_parallel
from anyattn.core.packing import Packing
from anyattn.core.range_mask import RangeMask
from anyattn.ops.attention import attention
from anyattn.ops.padding import pad, unpad
from anyattn.ops.sdpa import sdpa
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.calls import once_in_a_step, running
from anyattn.shims.transformers.compact import Layout, decode, is_compact
from anyattn.shims.transformers.documents import as_packing, fitting_ids, restarts, same_document

# A layer keyword, the `Packing` of the batch's rows: the layer's tokens are unpadded, but its masks and biases are not.
UNPADDED = "unpadded_rows"
# Another, the tree that its tokens form.
SHARED = "shared_prefixes"

_Shape = tuple[int, int, int]  # batch, queries and keys

_SDPA_OPTIONS = {"scale", "dropout", "causal", "mask"}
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
    dropout: float = 0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """query: `[B, H, Sq, D]`, key: `[B, Hk, Sk, D]`, value: `[B, Hk, Sk, Dv]` -> `[B, Sq, H, Dv]`; any weights."""
    for name, meaning in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise ValueError(f'attn_implementation="anyattn" cannot honour {name}, {meaning}; use "eager"')
    if query.dim() != 4:
        raise ValueError(f"query must be [B, H, Sq, D], got shape {tuple(query.shape)}")
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": kwargs.get("softcap") or None,
        "sinks": kwargs.get("s_aux"),
        "dropout": dropout or 0.0,
        "deterministic": bool(kwargs.get("deterministic")),
    }
    if not torch.compiler.is_compiling() and running.probe is not None:
        if (probed := running.probe.attend(*_turned(query, key, value), attention_mask, kwargs)) is not None:
            return probed, None
        options["backend"] = "reference"  # a few tokens are not worth compiling a kernel for
    if wants_weights(kwargs, getattr(module, "config", None)):
        # Attention to the rows of the identity gives the weights.
        identity = torch.eye(key.shape[2], dtype=value.dtype, device=value.device).expand(*value.shape[:3], -1)
        options["backend"] = "reference"
        weights = _attend(module, query, key, identity, attention_mask, options, kwargs).transpose(1, 2)
        out = weights @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return out.transpose(1, 2).contiguous(), weights
    rows = kwargs.get(UNPADDED)
    if rows is None:
        return _attend(module, query, key, value, attention_mask, options, kwargs).contiguous(), None
    # Such a batch has several rows, so the keys of cross attention, which are still padded, are told by theirs.
    q, k, v = _turned(*[pad(x.squeeze(0), rows) if x.shape[0] == 1 else x for x in _turned(query, key, value)])
    return unpad(_attend(module, q, k, v, attention_mask, options, kwargs), rows)[None], None


def _turned(*tensors: Tensor) -> list[Tensor]:
    """`[B, H, S, D]` <-> `[B, S, H, D]`."""
    return [x.transpose(1, 2) for x in tensors]


def wants_weights(keywords: dict[str, Any], config: Any) -> bool:
    asked = keywords.get("output_attentions")
    return bool(getattr(config, "_output_attentions", False) if asked is None else asked)


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, given: Any, options: dict[str, Any], kwargs: dict[str, Any]
) -> Tensor:
    """q, k, v: `[B, H, S, D]` -> `[B, Sq, H, Dv]`."""
    shape = batch, q_length, kv_length = q.shape[0], q.shape[2], k.shape[2]
    layout, mask, bias, window = _read_mask(module, given, batch, kv_length, kwargs)
    if (position_bias := kwargs.get("position_bias")) is not None:
        bias = position_bias if bias is None else bias + position_bias
    ranges = layout.ranges
    if (indices := kwargs.get("indices")) is not None:
        mask, ranges = _both(_both(mask, _selected(indices, shape)), None if ranges is None else _seen(ranges)), None
    mask, token_sinks = _both(mask, layout.keys), kwargs.get("sinks")
    window = window if layout.reach is None else (layout.reach, layout.reach)
    options = {**options, "causal": layout.causal, "window": window}
    if in_context_parallel():
        return _across_ranks(q, k, v, options, mask, ranges, bias, token_sinks, layout.packing, stated.packings(kwargs))

    packing = kv_packing = layout.packing  # a compact mask has taken in all that the call said of documents
    if (tree := kwargs.get(SHARED)) is not None:
        packing = kv_packing = tree
    elif packing is None and layout.ranges is None and (packings := stated.packings(kwargs)) is not None:
        packing, kv_packing = packings
        _check_stated(packing, kv_packing, shape, layout.causal, kwargs)
        if kwargs.get("packing") is not None and stated.is_padded(packing, batch, q_length):
            mask, packing = _both(mask, stated.real_tokens(packing, q_length, q.device)[:, None, None]), None
        else:
            self_attention = layout.causal or (given is not None and q_length == kv_length)
            stated.check_end(packing, batch, q_length, self_attention)
            stated.check_end(kv_packing, batch, kv_length, self_attention)
    elif given is None and layout.causal and q_length == kv_length:
        ids = fitting_ids(kwargs.get("position_ids"), batch, q_length)
        packing = kv_packing = None if ids is None else _documents_of(ids, batch)
    if packing is not None and kv_packing is not None:
        if mask is None and bias is None and token_sinks is None:
            options = {**options, "packing": packing, "kv_packing": None if kv_packing is packing else kv_packing}
            out = attention(*[x.flatten(0, 1) for x in _turned(q, k, v)], mask=ranges, **options)
            return out.unflatten(0, (batch, q_length))
        mask = _both(mask, _as_mask(packing, kv_packing, shape, q.device))
    if (rows := layout.rows) is not None and mask is layout.keys and bias is None and token_sinks is None:
        return pad(attention(*[unpad(x, rows) for x in _turned(q, k, v)], packing=rows, **options), rows)
    options = {**options, "mask": mask if ranges is None else ranges, "bias": bias}
    if token_sinks is None:
        asked = {name for name, value in options.items() if value is not None and value is not False}
        if layout.host_bound and asked <= _SDPA_OPTIONS:  # it hands a short call to torch's C++
            given = mask, options["dropout"], layout.causal
            return sdpa(q, k, v, *given, scale=options["scale"], enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)
        return attention(*_turned(q, k, v), **options)
    # A sink for each token, `[B, H, Sq, 1]`, takes its share of the weight after the fact.
    out, lse = attention(*_turned(q, k, v), return_lse=True, **options)
    return (out * torch.sigmoid(lse[..., None] - token_sinks.transpose(1, 2))).to(out.dtype)


def _read_mask(
    module: nn.Module, given: Any, batch: int, kv_length: int, kwargs: dict[str, Any]
) -> tuple[Layout, Tensor | None, Tensor | None, Any]:
    """A layout, and the bool mask, additive mask and `(left, right)` window that apply on top of it."""
    if given is None:
        causal, window = _is_causal(module, kwargs), kwargs.get("sliding_window")
        if window is None or isinstance(window, (tuple, list)):
            return Layout(causal), None, None, window and tuple(None if side < 0 else side for side in window)
        return Layout(causal, window - 1), None, None, None
    if is_compact(given):
        return decode(given, batch, kv_length), None, None, None
    if not isinstance(given, Tensor):
        raise TypeError(f"attention_mask must be a tensor or None, got {type(given).__name__}")
    if given.dim() < 3 or not (given.dtype == torch.bool or given.is_floating_point()):
        raise ValueError(
            "a layer's attention_mask must be bool or additive, and broadcast to [B, H, Sq, Sk], "
            f"got {given.dtype} of shape {tuple(given.shape)}"
        )
    given = given if given.shape[-1] <= kv_length else given[..., :kv_length]
    return (Layout(), given, None, None) if given.dtype == torch.bool else (Layout(), None, given, None)


def _is_causal(module: nn.Module, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("is_causal") is not None:
        return bool(kwargs["is_causal"])
    # Under eager, transformers' own layers see every key when they get no mask, so some never state it.
    return bool(getattr(module, "is_causal", not type(module).__module__.startswith("transformers.models.")))


def _check_stated(packing: Packing, kv_packing: Packing, shape: _Shape, causal: bool, kwargs: dict[str, Any]) -> None:
    batch, q_length, kv_length = shape
    if q_length != kv_length and (causal or kwargs.get("packing") is not None):
        raise ValueError(
            "packing and cu_seq_lens describe self attention with no cached tokens, "
            f"got {q_length} queries and {kv_length} keys"
        )
    if not _sign() and packing.layout == "groups":  # within a forward, the mask's maker has checked them
        stated.check_shared(packing, None, fitting_ids(kwargs.get("position_ids"), batch, q_length), batch, q_length)


def _sign() -> bool:
    """Tells the running forward, if there is one, that its documents have been seen. A vision tower's are its own."""
    call = None if torch.compiler.is_compiling() else running.call
    if call is not None and call.tokens is not None:
        call.step.documents_used = True
    return call is not None


def _documents_of(ids: Tensor, batch: int) -> Packing | None:
    _sign()
    return once_in_a_step(lambda host: as_packing(restarts(host.read(ids)[0], None, batch, decoder=True), None), ids)


def _as_mask(packing: Packing, kv_packing: Packing, shape: _Shape, device: torch.device) -> Tensor:
    batch, q_length, kv_length = shape
    if packing.layout == "groups":
        raise ValueError(stated.TREE_RULE)
    if q_length != kv_length:
        raise ValueError("cu_seq_lens cannot be combined with a mask or a bias in cross attention")
    stated.check_same(packing, kv_packing, batch, q_length)
    return same_document(stated.starts(packing.to(device), batch, q_length))


def _across_ranks(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *others: Any) -> Tensor:
    """Only torch's own function knows the other ranks' shards."""
    if any(x is not None for x in (*others, options["window"], options["softcap"], options["sinks"])):
        raise ValueError(
            "torch's context_parallel serves only full or causal attention, "
            "and this layer has a mask, documents, a window, a bias, a softcap or sinks"
        )
    k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
    arguments = {"dropout_p": options["dropout"], "is_causal": options["causal"], "scale": options["scale"]}
    return F.scaled_dot_product_attention(q, k, v, **arguments).transpose(1, 2)


def _selected(indices: Tensor, shape: _Shape) -> Tensor:
    """indices: `[B, Sq, picks]`, the keys that each query may see, with -1 for none -> bool `[B, 1, Sq, Sk]`."""
    batch, rows, keys = shape
    if indices.dim() != 3 or indices.shape[:2] != (batch, rows):
        raise ValueError(f"indices must be [{batch}, {rows}, picks], got shape {tuple(indices.shape)}")
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    return places.new_zeros((batch, rows, keys + 1), dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]


def _seen(ranges: RangeMask) -> Tensor:
    """bool `[B, 1, S, S]`."""
    first, end = ranges.starts.transpose(1, 2), ranges.ends.transpose(1, 2)
    query = torch.arange(first.shape[2], device=first.device)[:, None]
    return ((first <= query) & (query < end))[:, None]


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a & b
