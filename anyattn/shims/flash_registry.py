"""anyattn as an entry in torch's registry of flash attention implementations, which torch 2.10 and later have."""

import importlib
from typing import Any

import torch.nn.attention


def register(name: str = "anyattn") -> None:
    """Makes `torch.nn.attention.activate_flash_attention_impl(name)` choose anyattn. Nothing changes until then."""
    if hasattr(torch.nn.attention, "register_flash_attention_impl"):
        torch.nn.attention.register_flash_attention_impl(name, register_fn=_activate)


def _activate() -> Any:
    return importlib.import_module("anyattn.shims._flash_operators").Override()
