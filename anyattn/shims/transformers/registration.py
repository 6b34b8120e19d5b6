"""The changes that `register` makes to transformers, and the way back from each."""

import functools
import inspect
import sys
import threading
import types
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from anyattn.core.packing import Packing
from anyattn.core.undo import Undo
from anyattn.platforms.patches import replace
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.calls import NAME, running
from anyattn.shims.transformers.forward import UNPADDING, is_wrapped, wrap
from anyattn.shims.transformers.layer import attend
from anyattn.shims.transformers.mask import make_mask
from anyattn.shims.transformers.pattern import as_symbol

# Vision towers loop over their images, unless the implementation's name says "flash". Only their attention sees this.
_VARLEN_NAME = f"{NAME}_as_flash"

_lock = threading.RLock()
_patches = ExitStack()
_holders: set[object] = set()


def register() -> Undo:
    """Makes `attn_implementation="anyattn"` available, and `model(..., packing=p)` with it.

    It may be repeated. transformers is as it was once every handle has been undone.
    """
    holder = object()

    def release() -> None:
        with _lock:
            _holders.remove(holder)
            if not _holders:
                _patches.close()

    with _lock:
        if not _holders:
            _patch()
        _holders.add(holder)
    return Undo(release)


def _patch() -> None:
    for interface, name, function in (
        (AttentionInterface, NAME, attend),
        (AttentionInterface, _VARLEN_NAME, attend),
        (AttentionMaskInterface, NAME, make_mask),
    ):
        interface.register(name, function)
        _patches.callback(interface._global_mapping.pop, name, None)
    choose = PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(choose)
    def choose_and_adopt(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (chosen := choose(model, *args, **kwargs)) == NAME:
            adopt(model)
        return chosen

    replace(_patches, PreTrainedModel, "_check_and_adjust_attn_implementation", choose_and_adopt)
    replace(_patches, PreTrainedModel, "__call__", _call)
    if (remap := getattr(masking_utils, "remap_positions_for_packed_sequence", None)) is not None:

        def remap_unless_spans(mask_function: Any, position_ids: Any) -> Any:
            """transformers would look image spans up by position id, and give each document those of the first."""
            symbol = None if running.call is None else as_symbol(mask_function)
            has_spans = symbol is not None and "t[b,q]" in symbol.text
            return mask_function if has_spans else remap(mask_function, position_ids)

        replace(_patches, masking_utils, "remap_positions_for_packed_sequence", remap_unless_spans)


def _call(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`PreTrainedModel.__call__`. It finds the models that got their implementation, or a new `forward`, unseen."""
    if getattr(model.config, "_attn_implementation", None) == NAME or UNPADDING in model.__dict__:
        if not torch.compiler.is_compiling() and not is_wrapped(type(model).forward):
            adopt(model)
    elif isinstance(kwargs.get("packing"), Packing) and model.main_input_name == "input_ids":
        stated.check_model(model)
    return nn.Module.__call__(model, *args, **kwargs)


def adopt(model: Any) -> None:
    """Prepares the model's class for anyattn. Its instances on other implementations run as before."""
    kind = type(model)
    with _lock:
        if _holders and not is_wrapped(kind.forward) and kind.forward is not nn.Module.forward:
            replace(_patches, kind, "forward", wrap(kind.forward))
            for home in {sys.modules.get(base.__module__) for base in kind.__mro__} - {None}:
                for found in [*vars(home).values()]:
                    if _has_varlen_branch(found) and not isinstance(vars(found).get("config"), property):
                        replace(_patches, found, "config", property(_VarlenConfig.of, _set_config))
    # accelerate keeps the bound method that it found, and calls that.
    for name, value in [*vars(model).items()]:
        if isinstance(value, types.MethodType) and value.__func__ is getattr(kind.forward, "__wrapped__", None):
            vars(model)[name] = types.MethodType(kind.forward, model)


def _has_varlen_branch(found: Any) -> bool:
    """Whether this is an attention module that passes offsets, but only to flash attention."""
    if not (isinstance(found, type) and issubclass(found, nn.Module)) or issubclass(found, PreTrainedModel):
        return False
    code = getattr(inspect.unwrap(found.forward), "__code__", None)
    if code is None or not {"is_flash_attention_requested", "ALL_ATTENTION_FUNCTIONS"} <= set(code.co_names):
        return False
    return any(name == "cu_seq_lens_q" or (type(name) is tuple and "cu_seq_lens_q" in name) for name in code.co_consts)


class _VarlenConfig:
    _attn_implementation = _VARLEN_NAME

    def __init__(self, config: Any) -> None:
        self.config = config

    @staticmethod
    def of(module: nn.Module) -> Any:
        if (config := module.__dict__.get("config")) is None:
            raise AttributeError("config")
        return _VarlenConfig(config) if config._attn_implementation == NAME else config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.config, name)


def _set_config(module: nn.Module, config: Any) -> None:
    module.__dict__["config"] = config
