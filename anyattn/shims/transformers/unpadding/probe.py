"""Examines a model on a few made-up tokens: which layers are safe to unpad, and whether anything reads the padding.

What it runs depends on the model alone, so the ranks of a sharded model stay in step.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from anyattn.compat.modules import buffers_by_name, walk
from anyattn.shims.transformers.calls import Call, running
from anyattn.shims.transformers.layer import wants_weights
from anyattn.shims.transformers.unpadding.evidence import (
    ALWAYS,
    NOT_RIGHT_PADDED,
    OTHER_PAD_IDS,
    ROUTER_LOGITS,
    Evidence,
    LayerPlan,
)
from anyattn.shims.transformers.unpadding.head import IGNORED
from anyattn.shims.transformers.unpadding.layers import Layers
from anyattn.shims.transformers.unpadding.reading import Wanted
from anyattn.shims.transformers.unpadding.run import Pass
from anyattn.shims.transformers.unpadding.stream import map_results
from anyattn.shims.transformers.unpadding.trial import Trial, summary
from anyattn.shims.transformers.watch import leaves

# The numbers of rows, columns and real tokens are distinct primes, by which the axes of any tensor are known.
_RIGHT_PADDED = "1111111 1111100 1111000 1111000 1110000"
_LOOSE = "1111111 0011111 0001111 1100110 0111000"
_DECODER = "11111111111 11111110000 11111000000 11100000000 11100000000"


def examine(model: Any, device: torch.device) -> Evidence:
    modules = walk(model)
    evidence = Evidence(targets=_targets(model, modules), parameters=model.num_parameters())
    evidence.takes_use_cache = _takes_use_cache(model)
    with _undisturbed(modules, device):
        run = functools.partial(_run, model, device)
        try:
            trials = _Trials(evidence, modules)
            run(_Probe(Evidence(), modules), set())  # it settles which mask the model gets
            run(trials, set(), use_cache=True)
            evidence.causal = trials.is_causal and not model.config.is_encoder_decoder
            _find_reads_of_padding(evidence, modules, run, model)
            evidence.head = model.get_output_embeddings() is not None and _can_unpad_head(evidence, modules, run)
            unseen = "it is not run on padded text, after transformers has made the mask"
        except Exception as error:  # whatever it is, nothing is known to be safe
            evidence.plans, evidence.reasons, evidence.head = {}, {}, False
            unseen = f"the model could not be examined on text alone ({summary(error)})"
    layers = {id(layer) for module in modules if isinstance(module, Layers) for layer in module}
    for place, module in enumerate(modules):
        if id(module) in layers and place not in evidence.plans:
            evidence.reasons.setdefault(place, unseen)
    return evidence


class _Probe(Pass):
    def __init__(self, evidence: Evidence, modules: list[nn.Module], drops_logits: bool = False) -> None:
        super().__init__(evidence, modules, Wanted(drops_logits, exact_totals=True))

    def attend(self, *arguments: Any) -> Tensor | None:
        """A stand-in for attention's result, or None for the real one."""
        return None


class _Trials(_Probe):
    """Tries each layer as the model reaches it."""

    def __init__(self, evidence: Evidence, modules: list[nn.Module]) -> None:
        super().__init__(Evidence(), modules)
        self._found, self._trial, self.is_causal = evidence, None, True

    def attend(self, *arguments: Any) -> Tensor | None:
        return None if self._trial is None else self._trial.attend(*arguments)

    def runner(self, layer: nn.Module, call: Call) -> Callable[..., Any] | None:
        holds_more = not isinstance(layer, nn.Module) or isinstance(layer, (nn.ModuleList, nn.ModuleDict))
        return None if holds_more or self._trial is not None else functools.partial(self._try, layer, call)

    def _try(self, layer: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = self.masks
        self.is_causal = not masks or any(mask.decoder for mask in masks.values())
        self._trial = trial = Trial(layer, call.batch, args, kwargs)  # type: ignore[assignment]
        try:
            result, outcome = trial.run(masks)
        finally:
            self._trial = None
        plans, reasons, place = self._found.plans, self._found.reasons, self.places[id(layer)]
        if isinstance(outcome, LayerPlan) and plans.get(place, outcome) != outcome:
            outcome = "it is called in more than one way"
        if isinstance(outcome, str):
            plans.pop(place, None)
            reasons.setdefault(place, outcome)
        elif place not in reasons:
            plans[place] = outcome
        return result


class _Blanking(_Probe):
    """Runs padded, but loses the states that unpadding would. With the same shapes, any change is a read of them."""

    def _run_layer(
        self, layer: nn.Module, plan: LayerPlan, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        batch = call.batch

        def blank(x: Tensor) -> Tensor:
            axes = [axis for axis in range(x.dim() - 1) if x.shape[axis : axis + 2] == batch.shape]
            return batch.restore(batch.flatten(x, axes[0]), axes[0]).contiguous() if axes else x

        return map_results(layer(*args, **kwargs), blank)


def _find_reads_of_padding(evidence: Evidence, modules: list[nn.Module], run: Callable[..., Any], model: Any) -> None:
    layers = Evidence(plans=evidence.plans, causal=evidence.causal)

    def reads(conditions: set[str]) -> bool:
        expected = run(_Probe(Evidence(), modules), conditions)
        return not _agree(run(_Blanking(layers, modules), conditions), expected, exactly=True)

    def may_read(conditions: set[str]) -> bool:
        try:
            return reads(conditions)
        except Exception:  # such a batch is then left to the model
            return True

    conditions = {NOT_RIGHT_PADDED, OTHER_PAD_IDS}
    conditions |= {ROUTER_LOGITS} if hasattr(model.config.get_text_config(), ROUTER_LOGITS) else set()
    if evidence.plans and may_read(conditions):
        alone = {ALWAYS} if reads(set()) else {condition for condition in sorted(conditions) if may_read({condition})}
        evidence.unsafe = alone or conditions
    if evidence.plans and ALWAYS not in evidence.unsafe:
        run(_Probe(layers, modules), conditions - evidence.unsafe)  # an error here leaves the model padded


def _can_unpad_head(evidence: Evidence, modules: list[nn.Module], run: Callable[..., Any]) -> bool:
    head = Evidence(head=True, causal=evidence.causal)
    try:
        expected = run(_Probe(Evidence(), modules), set())
        with_logits, without = (run(_Probe(head, modules, drops), set()) for drops in (False, True))
        return _agree(with_logits, expected, exactly=False) and _agree(without[:1], expected[:1], exactly=False)
    except Exception:  # the head then gets the padded states, as it did
        return False


def _run(model: Any, device: torch.device, probe: Pass, conditions: set[str], use_cache: bool = False) -> list[Tensor]:
    """The model's results: its loss first, and only the real tokens of those that have a value for each."""
    config, parameters = model.config.get_text_config(), inspect.signature(model.forward).parameters
    inputs = _text(config, _LOOSE if NOT_RIGHT_PADDED in conditions else _RIGHT_PADDED, conditions, device)
    text, masks = inputs, [inputs["attention_mask"].bool()]
    if model.config.is_encoder_decoder and "decoder_input_ids" in parameters:
        text = _text(config, _DECODER, conditions, device)
        inputs |= {f"decoder_{name}": x for name, x in text.items()}
        masks.append(text["attention_mask"].bool())
    if "labels" in parameters and model.get_output_embeddings() is not None:
        predicted = masks[-1] & masks[-1].roll(1, 1) & (torch.arange(masks[-1].shape[1], device=device) % 3 == 2)
        inputs["labels"] = text["input_ids"].masked_fill(~predicted, IGNORED)
    if _takes_use_cache(model):
        inputs["use_cache"] = use_cache
    if wants_weights({}, config):
        inputs["output_attentions"] = False
    if ROUTER_LOGITS in conditions:
        inputs[ROUTER_LOGITS] = True
    running.probe = probe
    try:
        result = type(model).forward(model, **inputs)
    finally:
        running.probe = None
    return [_real_part(x, masks) for x in leaves(result.values() if isinstance(result, dict) else [result])]


def _takes_use_cache(model: Any) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters


def _text(config: Any, pattern: str, conditions: set[str], device: torch.device) -> dict[str, Any]:
    mask = torch.tensor([[int(digit) for digit in row] for row in pattern.split()], device="cpu")
    size = getattr(config, "vocab_size", None) or 64
    special = {value for name, value in vars(config).items() if "token_i" in name and isinstance(value, int)}
    words = torch.tensor([word for word in range(min(size // 4, 1000), min(size, 1100)) if word not in special])
    ids = words.cpu()[(torch.arange(mask.numel(), device="cpu") * 13 % len(words)).view_as(mask)]
    pad_id = getattr(config, "pad_token_id", None)
    if OTHER_PAD_IDS not in conditions and isinstance(pad_id, int) and 0 <= pad_id < size:
        ids = ids.masked_fill(mask == 0, pad_id)
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def _real_part(x: Tensor, masks: list[Tensor]) -> Tensor:
    for keep in masks:
        if x.shape[:2] == keep.shape:
            return x[keep.to(x.device)]
        if x.shape[:1] == (keep.numel(),):
            return x[keep.flatten().to(x.device)]
    return x


def _agree(got: list[Tensor], expected: list[Tensor], exactly: bool) -> bool:
    """Even with equal shapes, atomic additions may round differently from run to run."""

    def close(a: Tensor, b: Tensor) -> bool:
        half = a.dtype.itemsize < 4 or torch.is_autocast_enabled(a.device.type) or not exactly
        finite = b.isfinite()
        error, scale = (a.float() - b.float())[finite].norm(), b.float()[finite].norm()
        return a.shape == b.shape and bool(error <= (1e-2 if half else 1e-5) * scale)

    return len(got) == len(expected) and all(a.shape == b.shape and close(a, b) for a, b in zip(got, expected))


def _targets(model: Any, modules: list[nn.Module]) -> frozenset[str]:
    """Such as `start_positions`. A language model's further arguments are inputs, such as images."""
    inner = [module for module in modules[1:] if isinstance(module, PreTrainedModel)]
    if not inner or model.can_generate():
        return frozenset()
    shared = {name for module in inner for name in inspect.signature(module.forward).parameters}
    own = inspect.signature(model.forward).parameters.keys() - shared
    return frozenset(
        name for name in own if not name.endswith(("labels", "_ids", "_mask", "_embeds", "logits_to_keep"))
    )


@contextmanager
def _undisturbed(modules: list[nn.Module], device: torch.device) -> Iterator[None]:
    """Evaluation mode, with nothing compiled, logged or recorded, and the model and the generators put back."""
    tables = [(table, dict(table)) for module in modules for table in (vars(module), buffers_by_name(module))]
    verbosity, devices = logging.get_verbosity(), [] if device.type == "cpu" else [device]
    generators = torch.random.fork_rng(devices, device_type="cuda" if device.type == "cpu" else device.type)
    with torch.no_grad(), generators, torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.set_verbosity_error()
        for module in modules:
            module.training = False
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            torch.clear_autocast_cache()  # the weights that it cast here have no gradient
            for table, before in tables:
                table.update({name: value for name, value in before.items() if not name.startswith("_anyattn")})
