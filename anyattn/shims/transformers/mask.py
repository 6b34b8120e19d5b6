"""What transformers gets when it asks for a mask: eager's additive mask, built only if a model looks inside it."""

import threading
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from anyattn.shims.transformers.documents import chunked, fitting_ids, restarts, same_document
from anyattn.shims.transformers.host import Host, must_not_sync
from anyattn.shims.transformers.pattern import Pattern, recognise

# The `position_ids` of the model being called, and whether all its attention is self attention. Mask builders ignore
# the ids beside a cache and in most encoders, and some layers drop them.
running = threading.local()
running.call = None, False

_TRACEABLE = torch.__version__ >= "2.11"  # older compilers cannot follow a LazyMask, nor the reading of a pattern


class Plan:
    """One mask of one forward. Every layer that uses the mask shares it, and the layout kept on it.

    Attributes:
        pattern: its band. Query `i` has its diagonal at key `i + past`.
        keep: bool `[B, Sk]`, False at padding; None if the model got no padding mask.
        starts: bool `[B, S]`, True where a document begins; None if the mask was told of no documents.
        evaluated: bool `[B, 1, Sq, Sk]`, in place of a pattern, for a function that was not recognised.
        additive: the float mask, once the model has used it. It may have been edited since, so it then decides.
        decoder: a causal mask builder asked for it, so it is for self attention.
        pooled: it is for a text encoder like CLIP's, whose users read the states at the padding too.
    """

    def __init__(
        self, shape: tuple[int, int, int], device: torch.device | str, past: int | None, decoder: bool
    ) -> None:
        self.shape, self.device, self.past, self.decoder = shape, device, past, decoder
        self.keep: Tensor | None = None
        self.pattern, self.pooled = Pattern(), False
        self.starts: Tensor | None = None
        self.evaluated: Tensor | None = None
        self.additive: Tensor | None = None
        self.host: Host | None = None
        self.layout: Any = None

    def visible(self) -> Tensor:
        """bool `[B, 1, Sq, Sk]`."""
        if self.evaluated is not None:
            return self.evaluated if self.starts is None else self.evaluated & same_document(self.starts)
        (batch, q_length, kv_length), device = self.shape, self.device
        causal, reach, chunk, _ = self.pattern
        rows = torch.arange(q_length, device=device)[:, None] + (self.past or 0)
        behind = rows - torch.arange(kv_length, device=device)
        visible = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
        if reach is not None:
            visible = visible & (behind.abs() <= reach)
        if self.keep is not None:
            visible = visible & self.keep[:, None, None]
        starts = self.starts
        if chunk is not None:
            starts = chunked(visible.new_zeros((batch, q_length)) if starts is None else starts, self.keep, chunk)
        if starts is not None:
            visible = visible & same_document(starts)
        return visible.expand(batch, 1, q_length, kv_length)


def _metadata_readers() -> tuple[Any, ...]:
    """What frameworks ask of any tensor that passes through them, without reading its values."""
    names = "shape size ndim dim numel __len__ dtype device get_device layout stride storage_offset untyped_storage"
    names += " requires_grad grad grad_fn retains_grad names _base _version _is_view element_size"
    chosen = [name for name in dir(Tensor) if name in names.split() or (name[:3] == "is_" and name != "is_nonzero")]
    members = [getattr(Tensor, name) for name in chosen]
    readers = [member if callable(member) else member.__get__ for member in members]
    return *readers, torch.is_floating_point, Tensor.requires_grad.__set__  # type: ignore[attr-defined]


_METADATA = _metadata_readers()


class LazyMask(Tensor):
    """Eager's `[B, 1, Sq, Sk]` mask, in no memory. `attend` reads its plan; any other use builds the real one.

    It must be a tensor, because `generate`, checkpointing and some models handle the mask on its way to `attend`.
    """

    plan: Plan

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], LazyMask) and args[0].plan.additive is None:
            mask = args[0]
            if function is Tensor.contiguous:
                return mask
            if function is Tensor.detach:
                return _lazy(mask.plan, mask.dtype, mask.device)
            if function is Tensor.to and not any(isinstance(x, Tensor) for x in args[1:]):
                target = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
                if target.is_floating_point():
                    return _lazy(mask.plan, target.dtype, target.device)
        args, kwargs = tree_map_only(LazyMask, additive, (args, kwargs))
        return function(*args, **kwargs)


def additive(mask: LazyMask) -> Tensor:
    """The plain tensor that `mask` stands for."""
    plan, dtype, device = mask.plan, mask.dtype, mask.device
    if plan.additive is None:
        plan.additive = _as_additive(plan.visible(), dtype)
        if plan.host is not None:
            plan.host.open = False
    return plan.additive.to(device, dtype)


def _as_additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _lazy(plan: Plan, dtype: torch.dtype, device: torch.device | str) -> LazyMask:
    batch, q_length, kv_length = plan.shape
    # NaN, so that code which reads the memory behind torch's back cannot pass for right.
    nowhere = torch.full((), torch.nan, dtype=dtype, device=device).expand(batch, 1, q_length, kv_length)
    mask = nowhere.as_subclass(LazyMask)
    mask.plan = plan
    return mask


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **kwargs: Any,
) -> Tensor:
    """The mask interface. attention_mask: bool `[B, tokens so far]` or None -> `[B, 1, Sq, Sk]`.

    It is never None for a mask that hides nothing, since `attend` would then have to trust the layer's `is_causal`.
    """
    arguments = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    decoder = "allow_is_bidirectional_skip" not in kwargs
    if decoder and q_length == 1 and not kwargs.get("allow_is_causal_skip", True):
        # A static cache's decoding step, which `generate` feeds to a compiled model: one plain row suits it best.
        return masking_utils.eager_mask(*arguments, dtype=dtype, use_vmap=use_vmap, device=device)
    # A static cache's offset is a tensor, which its update changes in place before `attend` runs.
    past = None if isinstance(q_offset, Tensor) or isinstance(kv_offset, Tensor) else q_offset - kv_offset
    keep, usual = None, attention_mask is None
    if attention_mask is not None and attention_mask.dim() == 2 and attention_mask.shape[0] == batch_size:
        keep = attention_mask.bool()[:, kv_offset : kv_offset + kv_length]
        keep, usual = F.pad(keep, (0, kv_length - keep.shape[1])), True
    plan = Plan((batch_size, q_length, kv_length), device, past, decoder)
    plan.keep = keep
    sample = torch.empty(0, device=device)  # under torch.export it is a fake, which cannot become a LazyMask
    lazy = type(sample) is Tensor and (_TRACEABLE or not torch.compiler.is_compiling())
    pattern = recognise(mask_function) if usual and lazy and not use_vmap else None
    if pattern is None or not _fits(pattern, past, q_length, kv_length, kv_offset):
        plan.evaluated = masking_utils.sdpa_mask(
            *arguments, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )
    else:
        plan.pattern = pattern
        if pattern.documents:
            rows, column = torch.arange(batch_size, device=device)[:, None], torch.arange(q_length, device=device)
            plan.starts = ~mask_function(rows, 0, column, (column - 1).clamp(min=0))
    plan.pooled = decoder and "config" in kwargs and not hasattr(kwargs["config"], "use_cache")
    if usual and plan.starts is None and past == 0 and q_length == kv_length:
        ids, self_attention = getattr(running, "call", (None, False))
        ids = fitting_ids(ids, batch_size, q_length)
        if ids is not None and decoder:
            plan.starts = restarts(ids.to(device), keep, batch_size)
        elif ids is not None and self_attention and keep is None:  # a sentence pair may restart too, but has a mask
            plan.starts = (ids.to(device) == 0).expand(batch_size, -1)
    if not lazy:
        return _as_additive(plan.visible(), dtype)
    if not must_not_sync(sample):
        plan.host = Host.expecting(plan.keep, plan.starts)
    return _lazy(plan, dtype, device)


def _fits(pattern: Pattern, past: int | None, q_length: int, kv_length: int, kv_offset: int) -> bool:
    """Whether the pattern is bottom-right aligned, once the keys after the last query are dropped."""
    if pattern.documents or pattern.chunk is not None:
        return past == 0 and kv_offset == 0 and q_length == kv_length
    if pattern.causal:
        return past is not None and 0 <= past <= kv_length - q_length
    return pattern.reach is None or past == kv_length - q_length
