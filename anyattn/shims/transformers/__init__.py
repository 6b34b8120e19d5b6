"""anyattn as an attention implementation of Hugging Face transformers, and models that skip their padding."""

from anyattn.shims.transformers.registration import register
from anyattn.shims.transformers.unpadding import unpad_model

__all__ = ["register", "unpad_model"]
