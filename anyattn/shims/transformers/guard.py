"""Makes sure that a model's `packing` and `position_ids` take effect. Models drop keywords that they do not know."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from anyattn.core.packing import Packing
from anyattn.shims.transformers.mask import running
from anyattn.shims.transformers.stated import is_padded

NAME = "anyattn"

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")


class Receipt:
    """Travels beside `packing` in the keywords, for `attend` to sign."""

    signed = False


def call_model(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`PreTrainedModel.__call__`. It is torch's for other implementations, unless they are given a `Packing`."""
    packing = kwargs.get("packing")
    if not isinstance(packing, Packing):
        return _call(model, args, kwargs)
    outermost = "packing_receipt" not in kwargs
    if not outermost and model.main_input_name != "input_ids":  # a vision or audio tower has tokens of its own
        del kwargs["packing"], kwargs["packing_receipt"]
        return _call(model, args, kwargs)
    _check_model(model)
    innermost = not any(isinstance(part, PreTrainedModel) for part in model.children())
    if innermost and not _takes_position_ids(model):
        raise ValueError(f"{type(model).__name__} takes no position_ids, so its positions cannot follow a packing")
    if kwargs.get("position_ids") is None and len(args) < 3 and (innermost or model.config.sub_configs):
        kwargs["position_ids"] = _position_ids(model, packing, args[0] if args else _input(kwargs))
    if outermost:
        kwargs["packing_receipt"] = None if torch.compiler.is_compiling() else Receipt()
    result = _call(model, args, kwargs)
    receipt = kwargs["packing_receipt"]
    if outermost and receipt is not None and not receipt.signed and not _has_compiled_part(model):
        raise ValueError(f"{type(model).__name__} does not hand packing on to its attention, so it had no effect")
    return result


def _call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(model.config, "_attn_implementation", None) != NAME:
        return nn.Module.__call__(model, *args, **kwargs)
    outer, ids = getattr(running, "call", (None, False)), kwargs.get("position_ids")
    running.call = ids, ids is not None and _reads_only_text(model, args, kwargs)
    try:
        return nn.Module.__call__(model, *args, **kwargs)
    finally:
        running.call = outer


def _reads_only_text(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call brings nothing to cross-attend to."""
    inputs = [*args, *(x for name, x in kwargs.items() if name != "inputs_embeds")]
    states = [x for x in inputs if isinstance(x, torch.Tensor) and x.dtype.is_floating_point]
    return model.main_input_name == "input_ids" and not model.config.is_encoder_decoder and not states


def _takes_position_ids(model: Any) -> bool:
    # A wrapper that only passes its keywords on has no `input_ids` either.
    parameters = inspect.signature(model.forward).parameters
    return "position_ids" in parameters or "input_ids" not in parameters


def _check_model(model: Any) -> None:
    name, config = type(model).__name__, model.config.get_text_config()
    if config._attn_implementation != NAME:
        raise ValueError(f'packing needs attn_implementation="{NAME}", but {name} has {config._attn_implementation!r}')
    if model.config.is_encoder_decoder:
        raise ValueError(f"one packing cannot describe both the encoder's and the decoder's tokens of {name}")
    kinds = getattr(config, "layer_types", None) or ()
    mixing = getattr(model, "_is_stateful", False) or getattr(config, "trigram_input", False)
    if mixing or any(kind not in _ATTENTION_LAYERS for kind in kinds):
        raise ValueError(f"{name} mixes tokens outside plain attention, where packing cannot keep sequences apart")


def _input(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]


def _position_ids(model: Any, packing: Packing, tokens: Any) -> Any:
    """`[B, S]` for a flat packing, or None where the model's own are right."""
    if tokens is None or is_padded(packing, tokens.shape[0], tokens.shape[1]):
        return None
    if not (hasattr(model, "rotary_emb") or hasattr(model, "wpe")):  # others may count from 2, or on several axes
        raise ValueError(f"{type(model).__name__} needs position_ids too, such as packing.position_ids[None]")
    return packing.to(tokens.device).positions(tokens.shape[0] * tokens.shape[1]).view(tokens.shape[:2])


def _has_compiled_part(model: nn.Module) -> bool:
    """A compiled layer cannot sign."""
    return any(
        part._compiled_call_impl is not None or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in model.modules()
    )
