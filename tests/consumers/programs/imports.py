"""Imports packages that probe for flash-attn, after another has already imported it."""

import contextlib
import json

with contextlib.suppress(ImportError):
    import flash_attn  # noqa: F401

import diffusers.models.attention_processor
import megatron.core.models.gpt
import megatron.core.transformer.attention
import transformers.models.modernbert.modeling_modernbert  # noqa: F401
import xformers.ops

found = {
    "xformers_flash_version": xformers.ops.fmha.flash.FLASH_VERSION,
    "diffusers_has_xformers": diffusers.models.attention_processor.xformers is xformers,
    "megatron_has_fa3": megatron.core.transformer.attention.HAVE_FA3,
}
print(json.dumps(found))
