"""What happens around the `forward` of a model on anyattn."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modules import in_context_parallel, is_compiled, walk
from anyattn.core.packing import Packing
from anyattn.shims.transformers import stated
from anyattn.shims.transformers.calls import NAME, Call, Step, cache_of, running
from anyattn.shims.transformers.compact import is_compact
from anyattn.shims.transformers.documents import fitting_ids, restarts, within_rows
from anyattn.shims.transformers.host import must_not_sync
from anyattn.shims.transformers.watch import Watch

UNPADDING = "_anyattn_unpadding"  # the attribute that `unpad_model` sets

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    """peft calls `forward` itself, so neither a hook nor `__call__` would see every call."""
    parameters = [*inspect.signature(forward).parameters.values()][1:]
    names = tuple(parameter.name for parameter in parameters if parameter.kind in _POSITIONAL) or ("input_ids",)

    @functools.wraps(forward)
    def forward_on_anyattn(self: Any, *args: Any, **kwargs: Any) -> Any:
        parent = running.call
        is_ours = getattr(self.config, "_attn_implementation", None) == NAME or UNPADDING in self.__dict__
        if not is_ours or (parent is not None and parent.model is self):  # the second is `super().forward`
            return forward(self, *args, **kwargs)
        arguments = {**dict(zip(names, args)), **kwargs}

        def run(changes: dict[str, Any]) -> Any:
            positional = [changes.get(name, value) for name, value in zip(names, args)]
            keywords = {name: value for name, value in changes.items() if name not in names[: len(args)]}
            merged = {**kwargs, **keywords}
            kept = {name: value for name, value in merged.items() if value is not None or name not in keywords}
            return forward(self, *positional, *args[len(names) :], **kept)

        if parent is not None:
            return _run(Call(self, arguments, parent.step), parent, run)
        return _run_outermost(self, arguments, run)

    forward_on_anyattn.on_anyattn = True  # type: ignore[attr-defined]
    return forward_on_anyattn


def is_wrapped(forward: Any) -> bool:
    return hasattr(forward, "on_anyattn")


def _run_outermost(model: Any, arguments: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
    if is_compact(arguments.get("attention_mask")):
        raise ValueError("an attention_mask of rank 4 must be bool or additive, got torch.int32")
    unpadding, tensors = model.__dict__.get(UNPADDING), [x for x in arguments.values() if isinstance(x, Tensor)]
    is_eager = not torch.compiler.is_compiling() and not any([must_not_sync(x) for x in tensors[:1]])
    modules = walk(model) if is_eager else []
    watch = Watch.if_new(model, modules, arguments) if is_eager else None

    def forward() -> Any:
        step = Step(arguments, watch)
        call = Call(model, arguments, step)
        if is_eager:
            step.unpadding = running.probe or (unpadding and unpadding.begin(call, modules))
        result = _run(call, None, run)
        if is_eager and not step.documents_used and _has_documents(call) and not any(map(is_compiled, modules)):
            raise ValueError(
                stated.mixing_refusal(call)
                or f"{type(model).__name__} does not hand packing on to its attention, nor offsets or position ids, "
                "so its documents would see each other; give each a row"
            )
        return result if unpadding is None else unpadding.finish(call, result)

    return forward() if watch is None else watch.run(forward, may_repeat=cache_of(arguments) is None)


def _has_documents(call: Call) -> bool:
    """Whether the caller has marked several documents in a row, for a model that was asked to keep them apart."""
    arguments, tokens, mask = call.arguments, call.tokens, call.arguments.get("attention_mask")
    if tokens is None or (model := call.model).config._attn_implementation != NAME or in_context_parallel():
        return False
    if call.step.has_offsets:
        return True
    ids = fitting_ids(arguments.get("position_ids"), tokens.shape[0], tokens.shape[1])
    if ids is None or cache_of(arguments) is not None:
        return False
    if mask is not None:  # beside it, only a decoder's ids mark documents
        decodes = stated.mixing_refusal(call) or (model.can_generate() and not model.config.is_encoder_decoder)
        if not decodes or getattr(mask, "shape", None) != tokens.shape[:2]:
            return False
    ids, keep = call.step.host.read(ids, None if mask is None else mask.bool())
    return bool(within_rows(restarts(ids, keep, tokens.shape[0], decoder=False), keep).any())


def _same_tokens(call: Call, parent: Call) -> bool:
    return call.tokens is not None and parent.tokens is not None and call.tokens.shape[:2] == parent.tokens.shape[:2]


def _run(call: Call, parent: Call | None, run: Callable[[dict[str, Any]], Any]) -> Any:
    changes: dict[str, Any] = {}
    if parent is not None and call.step.has_offsets and _same_tokens(call, parent):  # the outer model may drop keywords
        call.arguments = {**{name: parent.arguments.get(name) for name in stated.KEYWORDS}, **call.arguments}
    packing, offsets = call.arguments.get("packing"), call.arguments.get("cu_seq_lens_q")
    if parent is not None and call.tokens is None:  # a vision or audio tower has tokens of its own
        handed_on = [name for name in stated.KEYWORDS if call.arguments.get(name) is parent.arguments.get(name)]
        changes = {name: None for name in handed_on if call.arguments.get(name) is not None}
    elif isinstance(packing, Packing):
        stated.check_model(call.model)
        if (ids := stated.position_ids(call, packing)) is not None:
            changes["position_ids"] = ids
    elif offsets is not None and (refusal := stated.mixing_refusal(call)) and len(offsets) > 2:
        raise ValueError(refusal)
    unpadding = None if torch.compiler.is_compiling() else call.step.unpadding
    try:
        if unpadding is not None:
            changes |= unpadding.enter(call, parent)
        call.arguments = {**call.arguments, **changes}
        running.call = call
        result = run(changes)
        return result if unpadding is None else unpadding.leave(call, parent, result)
    finally:
        running.call = parent
        if unpadding is not None and parent is None:
            unpadding.on_exit.close()
