"""One forward of a model under `unpad_model`."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from anyattn.compat.modules import is_compiled, walk
from anyattn.shims.transformers.calls import Call, cache_of
from anyattn.shims.transformers.mask import Mask
from anyattn.shims.transformers.pattern import Pattern
from anyattn.shims.transformers.unpadding.batch import Batch, SharedBatch
from anyattn.shims.transformers.unpadding.evidence import Evidence, LayerPlan
from anyattn.shims.transformers.unpadding.head import Logits, Source
from anyattn.shims.transformers.unpadding.hooks import finding_changers, own_hooks
from anyattn.shims.transformers.unpadding.reading import Reading, Wanted, holds_tokens, is_padding_mask, place_of
from anyattn.shims.transformers.unpadding.stream import Stream, map_results


class Pass:
    """Hears of each model that the forward enters and leaves, and of each mask, layer and head within."""

    reading: Reading

    def __init__(self, evidence: Evidence, modules: list[nn.Module], wanted: Wanted) -> None:
        self.evidence, self.wanted = evidence, wanted
        self.places = dict(zip(map(id, modules), range(len(modules))))
        self.hooks = own_hooks(modules)
        self.masks: dict[int, Mask] = {}  # by the id of the tensor that the model got
        self._made: list[Tensor] = []  # so that those ids stay taken
        self._streams: dict[Batch, Stream] = {}
        self._tree: SharedBatch | None = None
        self._ran_layers: set[int] = set()
        self._keeps_states = False
        self._head: nn.Module | None = None
        self._source: Source | None = None
        self.on_exit = ExitStack()  # closed when the forward ends
        self._changers: set[int] = set()  # the hooks that have changed a tensor so far

    def enter(self, call: Call, parent: Call | None) -> dict[str, Any]:
        """Gives the call its batch, and returns the arguments to change."""
        arguments, model = call.arguments, call.model
        if parent is None:
            self.reading = Reading(call, self.evidence, self.wanted)
            if self.reading.padded_because is None:
                self._watch_hooks(model)
            sliced = arguments.get("logits_to_keep", 0)
            if self.evidence.head and (sliced is None or (isinstance(sliced, int) and sliced == 0)):
                self._head = model.get_output_embeddings()
        self._keeps_states |= bool(arguments.get("output_hidden_states") or model.config.output_hidden_states)
        mask, tokens, reading = arguments.get("attention_mask"), call.tokens, self.reading
        if reading.padded_because is not None or tokens is None or mask is None or holds_tokens(call):
            return {}
        if is_padding_mask(mask) and mask.shape == tokens.shape[:2]:
            if place_of(mask) not in reading.batches:  # the model has made a mask of its own
                reading.add(mask, call.step.host.read(mask.bool())[0], tokens.device)
            call.batch = reading.batches[place_of(mask)][1]
        elif parent is not None and parent.batch and parent.batch.shape == tokens.shape[:2]:
            call.batch = parent.batch  # the outer model has already made the masks
        # A cache that nobody asked for would hold every layer's keys and values, padded again.
        asked = cache_of(arguments) is not None or arguments.get("use_cache") is not None
        may_drop = parent is None and model.training and self.evidence.plans and self.evidence.takes_use_cache
        return {"use_cache": False} if may_drop and not asked else {}

    def _watch_hooks(self, model: nn.Module) -> None:
        """Most hooks only look, and examining the model again would show them made-up tokens."""
        known = self.evidence.hooks if self.reading.keys is None else frozenset()
        if not self.hooks.keys() <= known:
            traced = own_hooks([part for module in walk(model) if is_compiled(module) for part in walk(module)])
            watched = {key: table for key, table in self.hooks.items() if key not in known and key not in traced}
            self._changers = self.on_exit.enter_context(finding_changers(watched))

    def needs_eagers(self, mask: Mask) -> bool:
        """A padded query that sees no key has eager's result only under eager's mask."""
        if not self.reading.reads_padding or mask.keep is None:
            return False
        whole_rows = [Pattern(), Pattern(causal=True)] if self.reading.right_padded else [Pattern()]
        return mask.starts is not None or mask.pattern not in whole_rows

    def note(self, made: Tensor, mask: Mask) -> None:
        self.masks[id(made)] = mask
        self._made.append(made)

    def runner(self, layer: nn.Module, call: Call) -> Callable[..., Any] | None:
        """What to call in place of the layer, with its positional and its keyword arguments."""
        plan = self.evidence.plans.get(self.places.get(id(layer), -1))
        return (
            None
            if plan is None or (self.hooks and self.evidence.hook_refusal(layer))
            else functools.partial(self._run_layer, layer, plan, call)
        )

    def _run_layer(
        self, layer: nn.Module, plan: LayerPlan, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self._ran_layers:
            self._tree = self._find_tree(call.batch)
        self._ran_layers.add(id(call.model))
        if (batch := self._rows(call.batch)) not in self._streams:
            self._streams[batch] = Stream(batch, self.masks, self._keeps_states)
        stream = self._streams[batch]
        if self.hooks.keys() <= self.evidence.hooks:
            return stream.run(layer, plan, call, args, kwargs)
        new = own_hooks(walk(layer)).keys() - self.evidence.hooks
        try:
            result = stream.run(layer, plan, call, args, kwargs, keeps=lambda: not new & self._changers)
        except Exception:
            if not new & self._changers:
                raise
        self.evidence.changers |= new & self._changers
        return layer(*args, **kwargs) if new & self._changers else result

    def _find_tree(self, batch: Batch) -> SharedBatch | None:
        """The batch as a tree, if that is wanted and no token sees a later one. The masks are made by now."""
        reading, masks = self.reading, self.masks.values()
        if reading.keys is None or reading.real != batch or not batch.keep.any() or self._changers:
            return None
        causal = bool(masks) and all(x.pattern is not None and x.pattern.causal and x.starts is None for x in masks)
        repads = all(plan.repads for plan in self.evidence.plans.values())  # the tree is a keyword
        return SharedBatch(batch, reading.keys) if causal and repads else None

    def _rows(self, batch: Any) -> Any:
        """The batch, or its tree until a hook changes a tensor: NEFTune or steering may set equal rows apart."""
        return self._tree if self._tree is not None and batch is self.reading.real and not self._changers else batch

    def before_head(self, head: nn.Module, states: Tensor) -> Tensor | None:
        real, labelled = [
            rows if rows is not None and rows.shape == states.shape[:-1] else None
            for rows in (self._rows(self.reading.real), self.reading.labelled)
        ]
        if head is not self._head or (real is None and labelled is None):
            return None
        self._source = Source(head, states, real, labelled)
        return self._source.first_rows()

    def after_head(self, head: nn.Module, output: Any) -> Logits | None:
        if self._source is None or head is not self._head:
            return None
        source, self._source = self._source, None
        return Logits(source, output)

    def leave(self, call: Call, parent: Call | None, result: Any) -> Any:
        """The call's result, with everything in its padded shape."""
        # An encoder-decoder returns the records of two batches, which its halves have padded already.
        records = id(call.model) in self._ran_layers or not call.model.config.is_encoder_decoder
        batches = [self._tree, call.batch] if call.batch is self.reading.real else [call.batch]
        streams = [self._streams[batch] for batch in batches if records and batch in self._streams]

        def restore(value: Any) -> Any:
            if isinstance(value, Logits):
                return None if self.wanted.drops_logits and parent is None else value.dense()
            for stream in streams if type(value) in (tuple, list) else ():
                value = map_results(value, stream.restore_recorded)
            return value

        if type(result) is tuple:
            return tuple(map(restore, result))
        if isinstance(result, dict):
            for name, value in [*result.items()]:
                if (restored := restore(value)) is not value:
                    result[name] = restored
            return result
        return result.dense() if isinstance(result, Logits) else result
