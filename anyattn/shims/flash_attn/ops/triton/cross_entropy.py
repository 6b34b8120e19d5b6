"""`flash_attn.ops.triton.cross_entropy`."""

from typing import Any

from torch import Tensor

from anyattn.core.integers import as_int, as_integers
from anyattn.ops.cross_entropy import Labelling, cross_entropy
from anyattn.platforms.selection import platform_for


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """logits: `[N, V]`, labels: `[N]` -> float32 losses `[N]`, and the z-losses within them, which have no gradient.

    Args:
        precomputed_lse: `[N]`, of the unscaled logits. It saves a pass when there is no scale and no smoothing.
        lse_square_scale: the z-loss is this times the squared log-sum-exp.
        inplace_backward: the backward overwrites the logits with their gradient.
        process_group: its ranks each hold `V` consecutive classes of the vocabulary.
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(
            f"logits must be a floating-point tensor, got {getattr(logits, 'dtype', type(logits).__name__)}"
        )
    if logits.dim() != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be [N, V] with at least one class, got shape {tuple(logits.shape)}")
    platform_for(logits.device)  # a first use chooses and patches the platform
    labels = as_integers("labels", labels)
    for name, values in (("labels", labels), ("precomputed_lse", precomputed_lse)):
        if values is not None and (values.shape != logits.shape[:1] or values.device != logits.device):
            raise ValueError(
                f"{name} must be [{logits.shape[0]}] on {logits.device}, got {tuple(values.shape)} on {values.device}"
            )
    smoothing, scale, classes = float(label_smoothing), float(logit_scale), logits.shape[1]
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    if not scale > 0:
        raise ValueError(f"logit_scale must be positive, got {logit_scale}")
    rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
    ignored = as_int("ignore_index", ignore_index, -(2**63))
    how = Labelling(scale, 1 - smoothing, smoothing / (classes * ranks), ignored, rank * classes)
    lse = precomputed_lse if scale == 1 and smoothing == 0 else None
    return cross_entropy(logits, labels, lse, how, float(lse_square_scale), inplace_backward, process_group)
