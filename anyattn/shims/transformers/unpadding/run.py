"""One forward of a model under `unpad_model`: what it reads of the batch, and which layers it unpads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from anyattn.compat.modules import in_context_parallel, mark_dynamic
from anyattn.core.packing import Packing
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.calls import Call, cache_of
from anyattn.shims.transformers.compact import Layout, encode
from anyattn.shims.transformers.documents import same_document
from anyattn.shims.transformers.layer import UNPADDED
from anyattn.shims.transformers.mask import Mask
from anyattn.shims.transformers.unpadding.batch import Batch
from anyattn.shims.transformers.unpadding.head import IGNORED, Logits, Source
from anyattn.shims.transformers.unpadding.layers import (
    LayerPlan,
    PaddingCache,
    Path,
    Stream,
    map_arguments,
    map_results,
)

# What can make a model read its states at the padding.
ALWAYS = "any padding"
NOT_RIGHT_PADDED = "left padding or gaps"
OTHER_PAD_IDS = "padding that is not config.pad_token_id"
ROUTER_LOGITS = "output_router_logits"


@dataclass
class Evidence:
    """What was found out about a model. Modules go by their place in `walk(model)`, which a copy shares.

    Attributes:
        plans: of the layers that are safe to unpad.
        reasons: why each other layer is not.
        unsafe: the conditions under which the model reads its states at the padding.
        targets: arguments for the model's own head, other than `labels`, that a loss may be computed from.
        head: the head and the loss can run on unpadded rows.
        shifts: how far ahead of a position a label may be and still be predicted from it.
    """

    plans: dict[int, LayerPlan] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    unsafe: set[str] = field(default_factory=set)
    targets: frozenset[str] = frozenset()
    head: bool = False
    shifts: tuple[int, ...] = (0, 1)


class _Unsuited(Exception):
    """This call of a layer is not one that its plan covers."""


class Pass:
    """Attributes:
    padded_because: why this call runs padded, if it does.
    """

    exact_totals = False

    def __init__(self, evidence: Evidence, modules: list[nn.Module], drops_logits: bool) -> None:
        self.evidence, self.drops_logits = evidence, drops_logits
        self.places = {id(module): place for place, module in enumerate(modules)}
        self.padded_because: str | None = None
        self.masks: dict[int, tuple[Tensor, Mask]] = {}
        self._reads_padding = self._keeps_states = False
        self._head: nn.Module | None = None
        self._batches: dict[int, tuple[Tensor, Batch]] = {}
        self._streams: dict[Batch, Stream] = {}
        self._flat_masks: dict[int, Tensor | None] = {}
        self._documents: dict[tuple[Batch, int], Packing] = {}
        self._real: Batch | None = None  # of the tokens that the head predicts from
        self._labelled: Batch | None = None
        self._source: Source | None = None

    def enter(self, call: Call, parent: Call | None) -> dict[str, Any]:
        """Gives the call its batch, and returns the arguments to change."""
        if parent is None:
            self._read(call)
        mask, tokens = call.arguments.get("attention_mask"), call.tokens
        if self.padded_because is not None or tokens is None or _holds_tokens(call):
            return {}
        if _is_padding_mask(mask) and mask.shape == tokens.shape[:2]:
            if id(mask) not in self._batches:  # the model has made a mask of its own
                self._add_batch(mask, call.step.host.read(mask.bool())[0], tokens.device)
            call.batch = self._batches[id(mask)][1]
        elif mask is not None and parent is not None and parent.batch and parent.batch.shape == tokens.shape[:2]:
            call.batch = parent.batch  # the outer model has already made the masks
        asked = cache_of(call.arguments) is not None or call.arguments.get("use_cache") is not None
        if parent is None and call.model.training and not asked and self.evidence.plans:
            return {"use_cache": False} if getattr(call.model.config.get_text_config(), "use_cache", False) else {}
        return {}

    def _read(self, call: Call) -> None:
        """Decides from one transfer whether the call may be unpadded, and which rows the head needs."""
        arguments, config = call.arguments, call.model.config
        masks = [x for x in map(arguments.get, ("attention_mask", "decoder_attention_mask")) if _is_padding_mask(x)]
        own = arguments.get("decoder_attention_mask" if config.is_encoder_decoder else "attention_mask")
        labels, shifts = arguments.get("shift_labels"), (0,)
        if labels is None:
            labels, shifts = arguments.get("labels"), self.evidence.shifts
        labels = labels if isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point() else None
        self._keeps_states = bool(
            arguments.get("output_hidden_states") or getattr(config, "output_hidden_states", False)
        )
        sliced = arguments.get("logits_to_keep", 0)
        if self.evidence.head and (sliced is None or (isinstance(sliced, int) and sliced == 0)):
            self._head = call.model.get_output_embeddings()

        if not masks:
            self.padded_because = "it has no attention_mask of one row for each sequence"
        elif any(arguments.get(name) is not None for name in stated.KEYWORDS):
            self.padded_because = "it is packed already"
        elif _holds_tokens(call):
            self.padded_because = "it continues a cache, or fills one of a fixed size"
        elif in_context_parallel():
            self.padded_because = "it runs under context_parallel"
        if self.padded_because is not None:
            masks = []
        if not masks and not (self.drops_logits and labels is not None):
            return
        flags = [mask.bool() for mask in masks]
        ids = arguments.get("position_ids")
        *keeps, labelled, other_ids, _ = call.step.host.read(
            *flags,
            None if labels is None else labels != IGNORED,
            _has_other_ids(call, flags[0]) if masks and OTHER_PAD_IDS in self.evidence.unsafe else None,
            ids if masks and isinstance(ids, Tensor) and not ids.is_floating_point() else None,
        )
        device = (call.tokens if call.tokens is not None else [*masks, labels][0]).device
        batches = [self._add_batch(mask, keep, device) for mask, keep in zip(masks, keeps)]
        self._real = self._batches[id(own)][1] if id(own) in self._batches else None
        needed = None if labelled is None else _predicting(labelled, shifts)
        if self.drops_logits and needed is not None:
            self._labelled = Batch(needed, device)
        if not masks:
            return

        router = arguments.get(ROUTER_LOGITS, getattr(config.get_text_config(), ROUTER_LOGITS, False))
        holds = {ALWAYS: True, OTHER_PAD_IDS: other_ids is not None and bool(other_ids), ROUTER_LOGITS: bool(router)}
        holds[NOT_RIGHT_PADDED] = not all(batch.right_padded for batch in batches)
        real = None if self._real is None else self._real.keep
        if found := [condition for condition in sorted(self.evidence.unsafe) if holds[condition]]:
            self.padded_because = f"with {found[0]}, the model reads its states at the padding"
        elif found := [name for name in sorted(self.evidence.targets) if isinstance(arguments.get(name), Tensor)]:
            self.padded_because = f"the loss on {found[0]} may read the states at the padding"
        elif needed is not None and real is not None and needed.shape == real.shape and (needed & ~real).any():
            self.padded_because = "a label is on the padding, or is predicted from it; set such labels to -100"
        if self.padded_because is not None:
            self._reads_padding, self._real = True, None

    def _add_batch(self, mask: Tensor, keep: Tensor, device: torch.device) -> Batch:
        self._batches[id(mask)] = mask, Batch(keep, device, self.exact_totals)
        return self._batches[id(mask)][1]

    def needs_eagers(self, mask: Mask) -> bool:
        """A padded query that sees no key has eager's result only under eager's mask."""
        sees_all = mask.pattern is not None and mask.pattern.reach is None and mask.starts is None
        if not self._reads_padding or mask.keep is None or (sees_all and not mask.pattern.causal):  # type: ignore[union-attr]
            return False
        return not (sees_all and all(batch.right_padded for _, batch in self._batches.values()))

    def note(self, made: Tensor, mask: Mask, call: Call) -> None:
        self.masks[id(made)] = made, mask

    def runner(self, layer: nn.Module, call: Call) -> Callable[..., Any] | None:
        """What to call, with the layer's arguments, in place of the layer."""
        plan = self.evidence.plans.get(self.places.get(id(layer), -1))
        return None if plan is None else functools.partial(self._run_layer, layer, plan, call)

    def _run_layer(
        self, layer: nn.Module, plan: LayerPlan, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        batch = call.batch
        if batch not in self._streams:
            self._streams[batch] = Stream(batch, self._keeps_states)
        stream, given = self._streams[batch], {}
        try:
            flat_args, flat_kwargs = self._flatten(plan, call, stream, args, kwargs, given)
        except _Unsuited:
            return layer(*args, **kwargs)
        return stream.restore(layer(*flat_args, **flat_kwargs), given)

    def _flatten(
        self,
        plan: LayerPlan,
        call: Call,
        stream: Stream,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: dict[int, Tensor],
    ) -> tuple[list[Any], dict[str, Any]]:
        batch, (rows, length) = stream.batch, stream.batch.shape
        masks = {path: _argument(path, args, kwargs) for path in plan.masks}
        flat_masks = {path: self._flat_mask(mask, call) for path, mask in masks.items()} if plan.packs else {}
        packs = plan.packs and all(mask is not None for mask in flat_masks.values())
        if not packs and (not plan.repads or rows == 1 or batch.is_whole):
            raise _Unsuited
        states: list[Tensor] = []

        def change(path: Path, x: Any) -> Any:
            if not isinstance(x, Tensor):
                if not plan.caches or type(x) is not DynamicCache:
                    raise _Unsuited
                return PaddingCache(x, batch)
            if packs and path in flat_masks:
                return flat_masks[path]
            is_new = path not in plan.axes and path != ("position_ids",) and x.dim() > 0
            if is_new and (not isinstance(path[0], str) or path[0] in plan.names):
                raise _Unsuited
            axis = plan.axes.get(path, x.dim() - 2 if path == ("position_ids",) else None)
            if axis is None:
                given[id(x)] = x
                return x
            if x.dim() < axis + 2 or x.shape[axis + 1] != length or (axis >= 0 and x.shape[axis] not in (1, rows)):
                raise _Unsuited
            states.append(x)
            return stream.flatten(x, axis, is_state=len(states) == 1)

        flat_args, flat_kwargs = map_arguments(args, kwargs, change)
        return flat_args, flat_kwargs if packs else {**flat_kwargs, UNPADDED: batch.rows}

    def _flat_mask(self, made: Any, call: Call) -> Tensor | None:
        """The compact mask for the unpadded tokens, or None if there is none."""
        if id(made) not in self.masks or made.is_floating_point():  # it has become eager's
            return None
        if id(made) not in self._flat_masks:
            mask, batch = self.masks[id(made)][1], call.batch
            self._flat_masks[id(made)] = None
            pattern = mask.pattern
            # Closing a gap would widen a window.
            if pattern is not None and batch.describes(mask) and not (batch.has_gaps and pattern.reach is not None):
                if (key := (batch, id(mask.starts))) not in self._documents:
                    self._documents[key] = batch.documents(mask.starts)
                layout = Layout(pattern.causal, mask.reach, None, self._documents[key])
                flat = self._flat_masks[id(made)] = mark_dynamic(encode(layout, made.device), 2)
                if call.step.watch is not None:
                    call.step.watch.follow(flat, call.model, functools.partial(_additive, layout, mask, batch))
        return self._flat_masks[id(made)]

    def before_head(self, head: nn.Module, states: Tensor) -> Tensor | None:
        real, labelled = [
            rows if rows is not None and rows.shape == states.shape[:-1] else None
            for rows in (self._real, self._labelled)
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
        stream = self._streams.get(call.batch)

        def restore(value: Any) -> Any:
            if isinstance(value, Logits):
                return None if self.drops_logits and parent is None else value.dense()
            if stream is not None and type(value) in (tuple, list):
                return map_results(value, stream.restore_recorded)
            return value

        if type(result) is tuple:
            return tuple(map(restore, result))
        if isinstance(result, dict):
            for name, value in [*result.items()]:
                if (restored := restore(value)) is not value:
                    result[name] = restored
            return result
        return result.dense() if isinstance(result, Logits) else result


def _is_padding_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel() > 0


def _holds_tokens(call: Call) -> bool:
    """Whether the call's cache has tokens in it, or may have."""
    cache = cache_of(call.arguments)
    return cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0)


def _has_other_ids(call: Call, keep: Tensor) -> Tensor:
    ids, pad_id = call.arguments.get("input_ids"), getattr(call.model.config.get_text_config(), "pad_token_id", None)
    if pad_id is None or not isinstance(ids, Tensor) or ids.shape != keep.shape:
        return (~keep).any()
    return ((ids != pad_id) & ~keep).any()


def _predicting(labelled: Tensor, shifts: tuple[int, ...]) -> Tensor:
    """The positions from which a label may be predicted."""
    return functools.reduce(torch.logical_or, [F.pad(labelled[:, shift:], (0, shift)) for shift in shifts])


def _argument(path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    place = path[0]
    return kwargs.get(place) if isinstance(place, str) else args[place] if place < len(args) else None


def _additive(layout: Layout, mask: Mask, batch: Batch) -> Tensor:
    """Eager's mask for the unpadded tokens."""
    assert layout.packing is not None
    places, padded = batch.rows.indices, mask.additive()
    row, column = places // batch.shape[1], places % batch.shape[1]
    together = same_document(stated.starts(layout.packing.to(padded.device), 1, batch.total))
    return torch.where(together, padded[row[:, None], 0, column[:, None], column], torch.finfo(padded.dtype).min)
