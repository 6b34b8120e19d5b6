"""What examining a model has found out. Modules go by their place in `walk(model)`, which a copy shares."""

from dataclasses import dataclass, field
from typing import Any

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
        parameters: how many it has.
    """

    plans: dict[int, LayerPlan] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    unsafe: set[str] = field(default_factory=set)
    targets: frozenset[str] = frozenset()
    head: bool = False
    causal: bool = True
    takes_use_cache: bool = False
    parameters: int = 0
