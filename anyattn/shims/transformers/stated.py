"""Documents that the caller states, as a `Packing` or as offsets, checked against the model and the batch."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anyattn.core.integers import as_tensor, on_host, require
from anyattn.core.packing import Packing
from anyattn.shims.transformers.calls import NAME, Call, once_in_a_step
from anyattn.shims.transformers.host import Host

KEYWORDS = "packing", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"

TREE_RULE = "a tree, as from from_groups, cannot be combined with image spans, a custom mask, a position bias or chunks"

_ATTENTION_LAYERS = "full_attention", "sliding_attention", "chunked_attention", "attention"


def packings(keywords: dict[str, Any], keep: Tensor | None = None) -> tuple[Packing, Packing] | None:
    """The queries' and the keys' packing, if the keywords state them; one object if they are known to be equal.

    `keep` comes to the host with the offsets, to save a transfer.
    """
    packing, cu_q, cu_k = keywords.get("packing"), keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if packing is not None:
        if not isinstance(packing, Packing):
            raise TypeError(f"packing must be an anyattn.Packing, got {type(packing).__name__}")
        return packing, packing
    if cu_q is None and cu_k is None:
        return None
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together, got only one")
    same, cu_q, cu_k = cu_q is cu_k, as_tensor("cu_seq_lens_q", cu_q), as_tensor("cu_seq_lens_k", cu_k)

    def build(host: Host) -> tuple[Packing, Packing]:
        q_offsets, k_offsets, _ = host.read(cu_q, cu_k, keep)
        packing = Packing.from_cu_seqlens(q_offsets)
        is_one = same or (on_host(q_offsets) and q_offsets.tolist() == k_offsets.tolist())
        return packing, packing if is_one else Packing.from_cu_seqlens(k_offsets)

    return once_in_a_step(build, cu_q, cu_k)


def is_padded(packing: Packing, batch: int, length: int) -> bool:
    """Whether `packing` has one sequence for each row of a padded `[batch, length]`."""
    return packing.layout != "groups" and packing.count == batch and packing.padded_maps(length)[1].shape[1] == length


def real_tokens(packing: Packing, length: int, device: torch.device) -> Tensor:
    """bool `[B, S]`, of a packing that `is_padded`."""
    packing = packing.to(device)
    return packing.cached(("real_tokens", length), lambda: packing.padded_maps(length)[1] >= 0)


def starts(packing: Packing, batch: int, length: int) -> Tensor:
    """bool `[B, S]`, of a packing over the flattened batch."""
    return (packing.positions(batch * length) == 0).view(batch, length)


def check_end(packing: Packing, batch: int, length: int, causal: bool) -> None:
    def check() -> None:
        end, tokens = packing.lengths.sum(), batch * length
        fits = end <= tokens if causal and batch == 1 else end == tokens
        require(fits, "packing or cu_seq_lens must end at the last token", end)

    packing.cached(("check_end", batch, length, causal), check)


def check_same(packing: Packing, kv_packing: Packing, batch: int, length: int) -> None:
    if kv_packing is not packing:
        same = starts(packing, batch, length) == starts(kv_packing, batch, length)
        require(same, "cu_seq_lens_q and cu_seq_lens_k must be equal in self attention, or beside a mask or a bias")


def check_shared(packing: Packing, keep: Tensor | None, ids: Tensor | None, batch: int, length: int) -> None:
    """Checks a mask and position ids against a packing with shared prefixes, on their own device."""
    if keep is not None:
        inside = torch.arange(batch * length, device=keep.device) < packing.total
        require(~inside | keep.flatten(), "attention_mask must not hide a token of a packing from from_groups")
    if ids is not None and ids.dim() == 2:
        offset = ids.expand(batch, length).flatten() - packing.to(ids.device).positions(batch * length)
        follows = (torch.arange(batch * length, device=ids.device) >= packing.total) | (offset == offset[0])
        require(follows, "position_ids must follow packing.position_ids on groups", ids)


def mixing_refusal(call: Call) -> str | None:
    """Why the call cannot keep documents apart, if it cannot. `seq_idx` states them to convolutions and scans."""
    return _mixing_refusal(call.model) if call.arguments.get("seq_idx") is None else None


def _mixing_refusal(model: Any) -> str | None:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    mixing = getattr(model, "_is_stateful", False) or getattr(config, "trigram_input", False)
    if mixing or any([kind not in _ATTENTION_LAYERS for kind in kinds]):
        return (
            f"{type(model).__name__} mixes tokens outside plain attention, so it cannot keep packed documents apart; "
            "give each a row"
        )
    return None


def check_model(model: Any) -> None:
    """Refuses a model on which `packing` cannot take effect."""
    name, config = type(model).__name__, model.config.get_text_config()
    if config._attn_implementation != NAME:
        raise ValueError(f'packing needs attn_implementation="{NAME}", but {name} has {config._attn_implementation!r}')
    if model.config.is_encoder_decoder:
        raise ValueError(f"one packing cannot describe both the encoder's and the decoder's tokens of {name}")
    if refusal := _mixing_refusal(model):
        raise ValueError(refusal)


def position_ids(call: Call, packing: Packing) -> Tensor | None:
    """`[B, S]` for a packing over the flattened batch; None where the caller's, or the model's own, are right."""
    model, tokens = call.model, call.tokens
    name, innermost = type(model).__name__, not any([isinstance(part, PreTrainedModel) for part in model.children()])
    parameters = inspect.signature(model.forward).parameters
    if innermost and "input_ids" in parameters and "position_ids" not in parameters:
        raise ValueError(f"{name} takes no position_ids, so its positions cannot follow a packing")
    if call.arguments.get("position_ids") is not None or not (innermost or model.config.sub_configs):
        return None
    if tokens is None or is_padded(packing, tokens.shape[0], tokens.shape[1]):
        return None
    if not (hasattr(model, "rotary_emb") or hasattr(model, "wpe")):  # others may count from 2, or on several axes
        raise ValueError(f"{name} needs position_ids too, such as packing.position_ids[None]")
    return packing.to(tokens.device).positions(tokens.shape[0] * tokens.shape[1]).view(tokens.shape[:2])
