"""anyattn as an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from anyattn.shims.transformers.guard import NAME, call_model
from anyattn.shims.transformers.layer import attend
from anyattn.shims.transformers.mask import make_mask

__all__ = ["register"]


def register() -> None:
    """Makes `attn_implementation="anyattn"` available, and `model(..., packing=p)` with it. It may be repeated."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    PreTrainedModel.__call__ = call_model
