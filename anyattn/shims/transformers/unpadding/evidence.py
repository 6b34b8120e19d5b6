"""What examining a model has found out. Modules go by their place in `walk(model)`, which a copy shares."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from anyattn.compat.modules import walk
from anyattn.shims.transformers.unpadding.hooks import own_hooks

Path = tuple[Any, ...]  # an argument's position or name, then its places within tuples

# What can make a model read its states at the padding.
ALWAYS = "any padding"
NOT_RIGHT_PADDED = "left padding or gaps"
OTHER_PAD_IDS = "padding that is not config.pad_token_id"
ROUTER_LOGITS = "output_router_logits"


@dataclass
class LayerPlan:
    """How a layer that was found safe is unpadded.

    Attributes:
        axes: for each tensor that it was seen with, the axis for `Batch.flatten`, or None to pass it on as it is.
        names: its named parameters. A tensor for one of them that was not seen rules the plan out.
        masks: the arguments that reach its attention as the mask.
        packs: those masks say everything, so attention can run on the unpadded tokens too.
        repads: it hands keywords on, so attention can be told to pad its inputs again.
        caches: it does nothing to a cache but add its keys and values.
    """

    axes: dict[Path, int | None]
    names: frozenset[str]
    masks: set[Path] = field(default_factory=set)
    packs: bool = True
    repads: bool = True
    caches: bool = True


@dataclass
class Evidence:
    """About a whole model.

    Attributes:
        plans: of the layers that are safe to unpad.
        reasons: why each other layer is not.
        unsafe: the conditions under which the model reads its states at the padding.
        targets: arguments for the model's own head, other than `labels`, that a loss may be computed from.
        head: the head and the loss can run on unpadded rows.
        causal: it has only a decoder, so a label may be predicted from the position before it.
        counts_columns: a state may depend on its token's column, whatever the position ids.
        hooks: the keys of the caller's hooks that it was examined with.
        changers: those of later hooks that have been seen to change a tensor.
        parameters: how many it has.
    """

    plans: dict[int, LayerPlan] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    unsafe: set[str] = field(default_factory=set)
    targets: frozenset[str] = frozenset()
    head: bool = False
    causal: bool = True
    counts_columns: bool = False
    takes_use_cache: bool = False
    hooks: frozenset[int] = frozenset()
    changers: set[int] = field(default_factory=set)
    parameters: int = 0

    def hook_refusal(self, layer: nn.Module) -> str | None:
        """Why the caller's hooks keep a safe layer padded, if they do."""
        if own_hooks([layer]):
            return "it has a hook, which may expect the padded shape"
        if self.changers and not self.changers.isdisjoint(own_hooks(walk(layer))):
            return "a hook within it changes a tensor, and was added after the model was examined"
        return None
