"""What `unpad_model` keeps on a model between calls."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from anyattn.compat.modules import surround
from anyattn.shims.transformers.calls import Call, running
from anyattn.shims.transformers.registration import register
from anyattn.shims.transformers.unpadding.evidence import Evidence
from anyattn.shims.transformers.unpadding.head import ACCELERATOR_CHUNK_ELEMENTS, after_head, before_head
from anyattn.shims.transformers.unpadding.probe import examine
from anyattn.shims.transformers.unpadding.reading import TOO_SMALL, Wanted, holds_tokens, is_padding_mask
from anyattn.shims.transformers.unpadding.run import Pass
from anyattn.shims.transformers.unpadding.saving import Choice, device_share


class Unpadding:
    """Kept on each `PreTrainedModel`, since any of them may be the one that is called. It is copied with the model."""

    def __init__(self, logits: bool, share_prefixes: bool, earlier: "Unpadding | None") -> None:
        self.logits, self.share_prefixes = logits, share_prefixes
        self.padded_because: str | None = None
        self._known: dict[Any, Evidence] = {} if earlier is None else earlier._known
        self._latest: Evidence | None = None
        self._choice = Choice()

    def evidence(self, model: Any, modules: list[nn.Module], device: torch.device | None) -> Evidence | None:
        """It is found on `device`, if one is given; and again once the modules or their code change."""
        structure = _structure(modules)
        if (evidence := self._known.get(structure)) is None and device is not None:
            hook_head(model)
            evidence = self._known[structure] = examine(model, device)
        return evidence

    def begin(self, call: Call, modules: list[nn.Module]) -> Pass | None:
        model, mask, drops_logits = call.model, call.arguments.get("attention_mask"), self._drops_logits(call)
        if not drops_logits and not isinstance(mask, Tensor):
            self.padded_because = "it has no attention_mask"
            return None
        device = next(x for x in call.arguments.values() if isinstance(x, Tensor)).device
        # To step aside, the latest will do, and a step that small would notice the walk through its modules' code.
        evidence, steps_aside = self._latest or self._examined(model, modules, device), False
        if is_padding_mask(mask) and not self.share_prefixes and not holds_tokens(call):
            weight = next(model.parameters())
            tokens = max(mask.numel(), getattr(call.arguments.get("labels"), "shape", torch.Size()).numel())
            share = device_share(evidence.parameters, len(modules), tokens, weight.dtype, device)
            steps_aside = call.step.host_bound = self._choice.steps_aside(share)
            if steps_aside and drops_logits:  # logits that are one chunk anyway are left to the model
                drops_logits = tokens * getattr(model.config, "vocab_size", 2**18) > ACCELERATOR_CHUNK_ELEMENTS
        if steps_aside and not (drops_logits or evidence.causal):  # a causal model's labels still need checking
            self.padded_because = TOO_SMALL
            return None
        hook_head(model)  # adapters and a resized vocabulary replace it
        return Pass(
            self._examined(model, modules, device), modules, Wanted(drops_logits, self.share_prefixes, steps_aside)
        )

    def _examined(self, model: Any, modules: list[nn.Module], device: torch.device) -> Evidence:
        self._latest = self.evidence(model, modules, device)
        assert self._latest is not None
        return self._latest

    def finish(self, call: Call, result: Any) -> Any:
        if running.probe is not None:
            return result
        if call.step.unpadding is not None:
            self.padded_because = call.step.unpadding.reading.padded_because
        if self._drops_logits(call) and isinstance(result, dict) and result.get("loss") is not None:
            return type(result)(**{name: value for name, value in result.items() if name != "logits"})
        return result

    def _drops_logits(self, call: Call) -> bool:
        return not self.logits and call.model.training and isinstance(call.arguments.get("labels"), Tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has no handle, so it keeps anyattn registered for good."""
        vars(self).update(state)
        register()


def _structure(modules: list[nn.Module]) -> Any:
    """Adapters change the modules, and Liger replaces `forward`, on a class or on an instance."""
    kinds: tuple[Any, ...] = tuple(map(type, modules))
    replaced = [(place, vars(module)["forward"]) for place, module in enumerate(modules) if "forward" in vars(module)]
    of_instances = [(place, _code(x)) for place, x in replaced if place and _code(x) != _code(kinds[place].forward)]
    return kinds, tuple(of_instances), tuple([_code(kind.forward) for kind in dict.fromkeys(kinds)])


def _code(function: Any) -> int:
    """A number, so that it can be pickled."""
    function = getattr(function, "func", function)
    return hash(tuple([getattr(x, "__code__", type(x)) for x in (function, inspect.unwrap(function))]))


def hook_head(model: Any) -> None:
    if isinstance(head := model.get_output_embeddings(), nn.Module):
        surround(head, before_head, after_head)
