"""The made-up batches that a model is examined on."""

import inspect
from typing import Any

import torch
from torch import Tensor

from anyattn.shims.transformers.unpadding.evidence import NOT_RIGHT_PADDED, OTHER_PAD_IDS, ROUTER_LOGITS
from anyattn.shims.transformers.unpadding.head import IGNORED

# The numbers of rows, columns and real tokens are distinct primes, by which the axes of any tensor are known.
_RIGHT_PADDED = "1111111 1111100 1111000 1111000 1110000"
_LOOSE = "1111111 0011111 0001111 1100110 0111000"
_DECODER = "11111111111 11111110000 11111000000 11100000000 11100000000"

# What a model may take: text; sentences that end, from which it makes its decoder's input; or rows of choices.
TEXT, SENTENCES, CHOICES = FORMS = "text", "sentences", "choices"


def takes_use_cache(model: Any) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters


def sample(model: Any, form: str, conditions: set[str], device: torch.device) -> tuple[dict[str, Any], list[Tensor]]:
    """The model's arguments, and the flags `[B, S]` of the real tokens in each of its stacks."""
    config, parameters = model.config.get_text_config(), inspect.signature(model.forward).parameters
    text = _text(config, _LOOSE if NOT_RIGHT_PADDED in conditions else _RIGHT_PADDED, conditions, device)
    inputs, masks = {**text}, [text["attention_mask"].bool()]
    if form == CHOICES:
        inputs = {name: x[None] for name, x in text.items()}
    elif form == SENTENCES:
        last = text["attention_mask"].cumsum(1).argmax(1, keepdim=True)
        inputs["input_ids"] = text["input_ids"].scatter(1, last, config.eos_token_id)
    elif model.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        text = _text(config, _DECODER, conditions, device)
        inputs |= {f"decoder_{name}": x for name, x in text.items()}
        masks.append(text["attention_mask"].bool())
    if "labels" in parameters and model.get_output_embeddings() is not None:
        predicted = masks[-1] & masks[-1].roll(1, 1) & (torch.arange(masks[-1].shape[1], device=device) % 3 == 2)
        inputs["labels"] = text["input_ids"].masked_fill(~predicted, IGNORED)
    # transformers would record a layer's trial runs too.
    recorded = "output_attentions", "output_hidden_states", ROUTER_LOGITS
    switches = {name: False for name in recorded if getattr(config, name, False)}
    return inputs | switches | ({ROUTER_LOGITS: True} if ROUTER_LOGITS in conditions else {}), masks


def _text(config: Any, pattern: str, conditions: set[str], device: torch.device) -> dict[str, Any]:
    mask = torch.tensor([[int(digit) for digit in row] for row in pattern.split()], device="cpu")
    size = getattr(config, "vocab_size", None) or 64
    special = {value for name, value in vars(config).items() if "token_i" in name and isinstance(value, int)}
    words = [word for word in range(min(size // 4, 1000), min(size, 1100)) if word not in special]
    ids = torch.tensor([words[place * 13 % len(words)] for place in range(mask.numel())], device="cpu").view_as(mask)
    pad_id = getattr(config, "pad_token_id", None)
    if OTHER_PAD_IDS not in conditions and isinstance(pad_id, int) and 0 <= pad_id < size:
        ids = ids.masked_fill(mask == 0, pad_id)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
