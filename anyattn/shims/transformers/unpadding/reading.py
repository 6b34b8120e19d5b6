"""Decides, from one transfer to the host, whether a call may be unpadded and which rows its head needs."""

from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache

from anyattn.compat.modules import in_context_parallel
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.calls import Call, cache_of
from anyattn.shims.transformers.layer import wants_weights
from anyattn.shims.transformers.unpadding.batch import Batch
from anyattn.shims.transformers.unpadding.evidence import (
    ALWAYS,
    NOT_RIGHT_PADDED,
    OTHER_PAD_IDS,
    ROUTER_LOGITS,
    Evidence,
)
from anyattn.shims.transformers.unpadding.head import IGNORED

TOO_SMALL = "the host bounds a step of this size, so unpadding would save no time"

# These arguments decide no token's state.
_NOT_INPUTS = "attention_mask", "labels", "shift_labels", "logits_to_keep", "num_items_in_batch"


class Wanted(NamedTuple):
    drops_logits: bool = False
    shares_prefixes: bool = False
    steps_aside: bool = False
    exact_totals: bool = False  # no padding is taken to round the number of tokens


class Reading:
    """Of the outermost call.

    Attributes:
        padded_because: why it runs padded, if it does.
        reads_padding: that is because its result depends on the states at the padding.
        batches: each padding mask and its batch, by `place_of`.
        real: the batch that the head predicts from.
        labelled: the positions from which a label is predicted, if the loss is to be computed apart from the logits.
        keys: `[B, S, n]` on the host, all that decides each token's state, if prefixes may be shared.
    """

    def __init__(self, call: Call, evidence: Evidence, wanted: Wanted) -> None:
        self.wanted, self.padded_because, self.reads_padding = wanted, _ruled_out(call), False
        self.batches: dict[Any, tuple[Tensor, Batch]] = {}
        self.real: Batch | None = None
        self.labelled: Batch | None = None
        self.keys: Tensor | None = None
        arguments, masks = call.arguments, [] if self.padded_because else _padding_masks(call)
        shifted = evidence.causal and arguments.get("shift_labels") is not None  # other models ignore them
        labels = arguments.get("shift_labels" if shifted else "labels")
        is_plain = isinstance(labels, Tensor) and labels.dim() == 2 and not labels.is_floating_point()
        apart = is_plain and (wanted.drops_logits or wanted.shares_prefixes)
        if not masks and not apart:
            return

        flags, ids = [mask.bool() for mask in masks], arguments.get("position_ids")
        labelled, other_ids, keys, _, *keeps = call.step.host.read(
            labels != IGNORED if is_plain else None,  # type: ignore[arg-type]
            _has_other_ids(call, flags[0]) if masks and OTHER_PAD_IDS in evidence.unsafe else None,
            _keys(call, evidence) if masks and wanted.shares_prefixes and evidence.causal else None,
            ids if masks and isinstance(ids, Tensor) and not ids.is_floating_point() else None,  # for the masks
            *flags,
        )
        device = (call.tokens if call.tokens is not None else [*masks, labels][0]).device  # type: ignore[union-attr]
        if is_plain and evidence.causal and not shifted:
            labelled = labelled | F.pad(labelled[:, 1:], (0, 1))
        if apart:
            self.labelled = Batch(labelled, device)
        if not masks:
            return
        for mask, keep in zip(masks, keeps):
            self.add(mask, keep, device)
        own = arguments.get("decoder_attention_mask" if call.model.config.is_encoder_decoder else "attention_mask")
        real = self.batches[place_of(own)][1] if is_padding_mask(own) else None
        self.padded_because = self._read_of_padding(call, evidence, other_ids) or _labels_on_padding(
            labels if labelled is None else labelled, real
        )
        self.reads_padding = self.padded_because is not None
        if wanted.steps_aside and not self.reads_padding:
            self.padded_because = TOO_SMALL
        if self.padded_because is None:
            self.real, self.keys = real, keys

    def add(self, mask: Tensor, keep: Tensor, device: torch.device) -> None:
        self.batches[place_of(mask)] = mask, Batch(keep, device, self.wanted.exact_totals)

    @property
    def right_padded(self) -> bool:
        return all(batch.right_padded for _, batch in self.batches.values())

    def _read_of_padding(self, call: Call, evidence: Evidence, other_ids: Tensor | None) -> str | None:
        arguments = call.arguments
        for condition in sorted(evidence.unsafe):
            router = arguments.get(ROUTER_LOGITS, getattr(call.model.config.get_text_config(), ROUTER_LOGITS, False))
            holds = {
                ALWAYS: True,
                NOT_RIGHT_PADDED: not self.right_padded,
                OTHER_PAD_IDS: other_ids,
                ROUTER_LOGITS: router,
            }
            if holds[condition]:
                return f"with {condition}, the model reads its states at the padding"
        given = [name for name in sorted(evidence.targets) if isinstance(arguments.get(name), Tensor)]
        return f"the loss on {given[0]} may read the states at the padding" if given else None


def is_padding_mask(mask: Any) -> TypeGuard[Tensor]:
    return isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel() > 0


def holds_tokens(call: Call) -> bool:
    """Whether the call's cache has tokens in it, or may have."""
    cache = cache_of(call.arguments)
    return cache is not None and (type(cache) is not DynamicCache or cache.get_seq_length() > 0)


def place_of(mask: Tensor) -> tuple[Any, ...]:
    """Equal for a mask and a view of it that a model hands on."""
    return mask.data_ptr(), mask.shape, mask.stride(), mask.dtype


def _padding_masks(call: Call) -> list[Any]:
    mask, ids = call.arguments.get("attention_mask"), call.arguments.get("input_ids")
    if isinstance(mask, Tensor) and isinstance(ids, Tensor) and mask.dim() == 3 and mask.shape == ids.shape:
        mask = mask.flatten(0, 1)  # rows of choices
    return [x for x in (mask, call.arguments.get("decoder_attention_mask")) if is_padding_mask(x)]


def _ruled_out(call: Call) -> str | None:
    if not _padding_masks(call):
        return "it has no attention_mask of one row for each sequence"
    if any(call.arguments.get(name) is not None for name in stated.KEYWORDS):
        return "it is packed already"
    if wants_weights(call.arguments, call.model.config.get_text_config()):
        return "it asks for the attention weights"
    if holds_tokens(call):
        return "it continues a cache, or fills one of a fixed size"
    return "it runs under context_parallel" if in_context_parallel() else None


def _labels_on_padding(labels: Any, real: Batch | None) -> str | None:
    """labels: the host's flags of the positions that predict one, or labels of a form that has no such flags."""
    if real is None or not isinstance(labels, Tensor) or labels.shape[:2] != real.shape:
        return None
    if labels.dtype != torch.bool or labels.dim() > 2:
        return "it has labels for each position, and they are not class indices"
    if (labels & ~real.keep).any():
        return "a label is on the padding, or is predicted from it; set such labels to -100"
    return None


def _has_other_ids(call: Call, keep: Tensor) -> Tensor:
    ids, pad_id = call.arguments.get("input_ids"), getattr(call.model.config.get_text_config(), "pad_token_id", None)
    if pad_id is None or not isinstance(ids, Tensor) or ids.numel() != keep.numel():
        return (~keep).any()
    return ((ids.reshape(keep.shape) != pad_id) & ~keep).any()


def _keys(call: Call, evidence: Evidence) -> Tensor | None:
    """None if the call has an input that is not an integer for each token, such as an image."""
    ids, mask = call.arguments.get("input_ids"), call.arguments["attention_mask"]
    if not isinstance(ids, Tensor) or ids.shape != mask.shape or ids.dim() != 2:
        return None
    keys: list[Tensor] = []
    for name, x in call.arguments.items():
        if name in _NOT_INPUTS or x is None or isinstance(x, (int, float, str, DynamicCache)):
            continue
        if not isinstance(x, Tensor) or x.is_floating_point() or x.shape[-2:] not in (ids.shape, (1, ids.shape[1])):
            return None
        keys += x.to(ids.device).long().expand(*x.shape[:-2], *ids.shape).reshape(-1, *ids.shape)
    # Positions that the model makes follow the columns, and so does a window across a gap.
    keep = mask.to(ids.device).bool()
    columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    by_column = call.arguments.get("position_ids") is None or evidence.counts_columns
    start = 0 if by_column else keep.int().argmax(1, keepdim=True)
    return torch.stack([*keys, columns - start], 2)
