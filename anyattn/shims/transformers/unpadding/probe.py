"""Examines a model on a few made-up tokens: which layers are safe to unpad, and whether anything reads the padding.

What it runs depends on the model alone, so the ranks of a sharded model stay in step.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from anyattn.compat.modules import buffers_by_name, walk
from anyattn.shims.transformers.calls import Call, running
from anyattn.shims.transformers.unpadding.evidence import (
    ALWAYS,
    NOT_RIGHT_PADDED,
    OTHER_PAD_IDS,
    ROUTER_LOGITS,
    Evidence,
    LayerPlan,
)
from anyattn.shims.transformers.unpadding.hooks import own_hooks
from anyattn.shims.transformers.unpadding.indices import CheckedIndices
from anyattn.shims.transformers.unpadding.layers import Layers
from anyattn.shims.transformers.unpadding.reading import Wanted
from anyattn.shims.transformers.unpadding.run import Pass
from anyattn.shims.transformers.unpadding.sample import FORMS, sample, takes_use_cache
from anyattn.shims.transformers.unpadding.stream import map_arguments, map_results
from anyattn.shims.transformers.unpadding.trial import Trial, summary, training
from anyattn.shims.transformers.watch import leaves


def examine(model: Any, device: torch.device) -> Evidence:
    modules = walk(model)
    evidence = Evidence(targets=_targets(model, modules), parameters=model.num_parameters())
    evidence.takes_use_cache, evidence.hooks = takes_use_cache(model), frozenset(own_hooks(modules))
    with _undisturbed(modules), CheckedIndices():
        try:
            run, trials = _runner(model, modules, device), _Trials(evidence, modules)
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


def _runner(model: Any, modules: list[nn.Module], device: torch.device) -> Callable[..., list[Tensor]]:
    """`_run` with the first form of input that the model takes. Trying it also settles which mask the model gets."""
    errors = []
    for form in FORMS:
        run = functools.partial(_run, model, form, device)
        try:
            run(_Probe(Evidence(), modules), set())
            return run
        except Exception as error:
            errors.append(error)
    raise errors[0]


class _Probe(Pass):
    def __init__(self, evidence: Evidence, modules: list[nn.Module], drops_logits: bool = False) -> None:
        super().__init__(evidence, modules, Wanted(drops_logits, exact_totals=True))
        self.hooks = {}  # they are being examined with the rest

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
        takes_positions = "position_ids" in inspect.signature(call.model.forward).parameters
        self._found.counts_columns |= isinstance(outcome, str) or not takes_positions
        if isinstance(outcome, str):
            plans.pop(place, None)
            reasons.setdefault(place, outcome)
        elif place not in reasons:
            plans[place] = outcome
        return result


class _Blanking(_Probe):
    """Runs padded, but loses the states that unpadding would. With the same shapes, any change is a read of them."""

    def __init__(self, evidence: Evidence, modules: list[nn.Module]) -> None:
        super().__init__(evidence, modules)
        self._whole: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # a blanked state, a copy, and what it was

    def _run_layer(
        self, layer: nn.Module, plan: LayerPlan, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        batch = call.batch

        def unblank(path: Any, x: Any) -> Any:
            """A safe layer reads no padding, but its experts round differently if that goes to other ones."""
            known = self._whole.get(id(x))
            return known[2] if known is not None and torch.equal(x, known[1]) else x

        def blank(x: Tensor) -> Tensor:
            axes = [axis for axis in range(x.dim() - 1) if x.shape[axis : axis + 2] == batch.shape]
            if not axes:
                return x
            blanked = batch.restore(batch.flatten(x, axes[0]), axes[0]).contiguous()
            self._whole[id(blanked)] = blanked, blanked.clone(), x
            return blanked

        positional, keywords = map_arguments(args, kwargs, unblank)
        return map_results(layer(*positional, **keywords), blank)


def _find_reads_of_padding(evidence: Evidence, modules: list[nn.Module], run: Callable[..., Any], model: Any) -> None:
    layers = Evidence(plans=evidence.plans, causal=evidence.causal)

    def reads_in_this_mode(conditions: set[str]) -> bool:
        expected = run(_Probe(Evidence(), modules), conditions)
        return not _agree(run(_Blanking(layers, modules), conditions), expected, exactly=True)

    def reads(conditions: set[str]) -> bool:
        if reads_in_this_mode(conditions):
            return True
        with training(model), suppress(ValueError):  # some models train only with labels
            return reads_in_this_mode(conditions)
        return False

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


def _run(
    model: Any, form: str, device: torch.device, probe: Pass, conditions: set[str], use_cache: bool = False
) -> list[Tensor]:
    """The model's results: its loss first, and only the real tokens of those that have a value for each."""
    inputs, masks = sample(model, form, conditions, device)
    if takes_use_cache(model):
        inputs["use_cache"] = use_cache
    running.probe = probe
    try:
        # Every run draws the same dropout, and the caller's generators stay as they were.
        with (
            torch.random.fork_rng([])
            if device.type == "cpu"
            else torch.random.fork_rng([device], device_type=device.type)
        ):
            result = type(model).forward(model, **inputs)
    finally:
        running.probe = None
    return [_real_part(x, masks) for x in leaves(result.values() if isinstance(result, dict) else [result])]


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
        return bool(error <= (1e-2 if half else 1e-5) * scale)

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
def _undisturbed(modules: list[nn.Module]) -> Iterator[None]:
    """Evaluation mode, with nothing compiled, logged or recorded, and the model put back."""
    tables = [(table, dict(table)) for module in modules for table in (vars(module), buffers_by_name(module))]
    verbosity = logging.get_verbosity()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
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
