"""`unpad_model`: a model's layers, head and loss skip the padding, while its calls keep their padded shapes."""

from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging

from anyattn.compat.modules import remove_hook, walk
from anyattn.core.undo import Undo
from anyattn.platforms.patches import replace, switch
from anyattn.platforms.selection import current_platform
from anyattn.shims.transformers.calls import NAME
from anyattn.shims.transformers.forward import UNPADDING
from anyattn.shims.transformers.registration import adopt, register
from anyattn.shims.transformers.unpadding.evidence import ALWAYS
from anyattn.shims.transformers.unpadding.head import after_head, before_head
from anyattn.shims.transformers.unpadding.layers import Layers
from anyattn.shims.transformers.unpadding.state import Unpadding, hook_head
from anyattn.shims.transformers.watch import forget


def unpad_model(model: nn.Module, *, logits: bool = True, share_prefixes: bool = False) -> "Unpadded":
    """Switches a transformers model to anyattn, in place, and makes each layer that is safe skip the padding.

    Real tokens keep the results of `"eager"`, and states at padded positions have no meaning. A call whose loss or
    pooled output reads those states runs padded.

    Args:
        model: a `PreTrainedModel`, or a module that holds some, such as peft's or sentence-transformers'.
        logits: if False, a training call that has labels returns `logits=None`, and computes its loss in chunks.
        share_prefixes: rows of a causal model that begin alike compute that beginning once, dropout included.

    Returns:
        A handle that says which layers are unpadded. `undo()`, or leaving a `with` block, restores the model.
    """
    parts = [part for part in walk(model) if isinstance(part, PreTrainedModel)] if isinstance(model, nn.Module) else []
    if not parts:
        raise TypeError(f"model must be a transformers PreTrainedModel, or hold one, got {type(model).__name__}")
    with ExitStack() as undo:
        undo.enter_context(register())
        _switch_implementation(undo, parts)
        undo.callback(_unhook_heads, model)
        for part in dict.fromkeys(parts):
            adopt(part)
            replace(undo, part, UNPADDING, Unpadding(logits, share_prefixes, vars(part).get(UNPADDING)))
            hook_head(part)
            undo.callback(forget, part)
        _prepare_layers(undo, model, is_layer=False)
        handle = Unpadded(undo.pop_all(), model)
    # Now, if that is cheap and needs no other rank, so that hooks added later see only the caller's batches.
    here = {parameter.device.type for parameter in model.parameters()} == {current_platform().device.type}
    if here and not _has_ranks():
        handle._findings()
    return handle


class Unpadded(Undo):
    """What `unpad_model` returns. Printing it gives a summary."""

    def __init__(self, undo: ExitStack, model: nn.Module) -> None:
        super().__init__(undo.close)
        self._model = model

    @property
    def unpadded(self) -> list[str]:
        """The names of the layers that skip the padding."""
        return [name for name, reason in self._findings().items() if reason is None]

    @property
    def padded(self) -> dict[str, str]:
        """The names of the layers that do not, and why."""
        return {name: reason for name, reason in self._findings().items() if reason is not None}

    @property
    def last_call(self) -> str | None:
        """Why the latest call ran padded, or None if it did not."""
        states = [vars(part).get(UNPADDING) for part in _outermost(self._model)]
        return next((state.padded_because for state in states if state and state.padded_because), None)

    def __repr__(self) -> str:
        findings = self._findings()
        lines = [f"{sum(reason is None for reason in findings.values())} of {len(findings)} layers skip the padding"]
        for reason in dict.fromkeys(reason for reason in findings.values() if reason is not None):
            lines.append(f"  {', '.join(name for name in findings if findings[name] == reason)}: {reason}")
        return "\n".join(lines + [f"The latest call ran padded: {self.last_call}"] * (self.last_call is not None))

    def _findings(self) -> dict[str, str | None]:
        """Each layer's name, and why it is padded."""
        found: dict[int, str | None] = {}
        for part in _outermost(self._model):
            if (state := vars(part).get(UNPADDING)) is None:
                continue
            modules = walk(part)
            # A sharded model may run only when every rank runs it.
            device = next(part.parameters()).device
            may_run = not _has_ranks() and device.type != "meta"
            if (evidence := state.evidence(part, modules, device if may_run else None)) is None:
                layers = [layer for module in modules if isinstance(module, Layers) for layer in module]
                found |= dict.fromkeys(map(id, layers), "it will be examined at the model's first call")
                continue
            always = "the model reads its states at the padding" if ALWAYS in evidence.unsafe else None
            found |= {id(modules[place]): always or evidence.hook_refusal(modules[place]) for place in evidence.plans}
            found |= {id(modules[place]): reason for place, reason in evidence.reasons.items()}
        return {name: found[id(module)] for name, module in self._model.named_modules() if id(module) in found}


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _outermost(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [part for child in module.children() for part in _outermost(child)]


def _switch_implementation(undo: ExitStack, parts: list[Any]) -> None:
    configs = [part.config for part in parts]
    for config in configs:
        configs += [x for name in config.sub_configs if (x := getattr(config, name, None)) is not None]
    for config in configs:
        before = getattr(config, "_attn_implementation_internal", None)
        undo.callback(setattr, config, "_attn_implementation_internal", before)
    with ExitStack() as quiet:  # a part with attention code of its own keeps that, which the handle reports
        switch(quiet, logging.get_verbosity, logging.set_verbosity, logging.ERROR)
        for part in parts:
            if part._can_set_attn_implementation():
                part.set_attn_implementation(NAME)


def _unhook_heads(model: nn.Module) -> None:
    modules = walk(model)
    if not any(UNPADDING in vars(module) for module in modules):
        for module in modules:
            remove_hook(module, before_head)
            remove_hook(module, after_head)


def _prepare_layers(undo: ExitStack, module: nn.Module, is_layer: bool) -> None:
    """Finds the lists of layers. A list within a layer, such as its experts, is part of that layer, and a list of
    single operations is not worth moving tokens for.
    """
    if type(module) is nn.ModuleList and not is_layer and any(len(walk(x)) > 1 for x in module.children()):
        module.__class__ = Layers
        undo.callback(setattr, module, "__class__", nn.ModuleList)
    for child in module.children():
        inside = is_layer or (isinstance(module, Layers) and not isinstance(child, nn.ModuleList))
        _prepare_layers(undo, child, inside and not isinstance(child, PreTrainedModel))
