"""verl's four padding functions. Where verl is installed, importing this module also makes verl use them."""

import importlib
import importlib.util

import torch

from anyattn.ops.padding.bert_padding import index_first_axis, pad_input, rearrange, unpad_input

__all__ = ["index_first_axis", "pad_input", "rearrange", "unpad_input"]


def _replace_in_verl() -> None:
    """verl's functions look up their targets on every call, so this also reaches modules that already imported them."""
    utilities = importlib.import_module("verl.utils.attention_utils")
    if not hasattr(utilities, "_get_attention_functions"):
        raise ImportError(
            "this verl has no verl.utils.attention_utils._get_attention_functions to replace; "
            "import the four functions from anyattn instead"
        )
    vars(utilities)["_get_attention_functions"] = lambda: (index_first_axis, pad_input, rearrange, unpad_input)


def _keep_the_fused_loss_on_ascend() -> None:
    """verl prefers any flash_attn's cross-entropy to torch-npu's, and on an NPU the shim's is plain torch."""
    functional = importlib.import_module("verl.utils.torch_functional")
    if getattr(functional, "NPU_CROSS_ENTROPY_LOSS_AVAILABLE", False):
        vars(functional)["FLAH_ATTN_CROSS_ENTROPY_LOSS_AVAILABLE"] = False  # spelled so in verl


# A folder named verl, such as a checkout in the working directory, has a spec but no origin.
if getattr(importlib.util.find_spec("verl"), "origin", None):
    _replace_in_verl()
    if hasattr(torch, "npu"):
        _keep_the_fused_loss_on_ascend()
