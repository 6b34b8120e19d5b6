"""Finds the models that read or edit their mask. They get eager's; those that only pass it on get the compact one."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyattn.compat.modules import hook_count, is_compiled
from anyattn.shims.transformers.calls import Call

_VERDICT = "_anyattn_reads_mask"
# Asking these is no use of the mask's form, whoever asks.
_NEUTRAL = {"device", "is_cuda", "is_cpu", "ndim", "dim", "requires_grad"}
_COPIES = {"to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory", "data", "empty_like", "view_as"}

_watched: "weakref.WeakKeyDictionary[nn.Module, set[int]]" = weakref.WeakKeyDictionary()


def reads_mask(call: Call) -> bool:
    """Where nothing could be watched, as in a trace, only a model that runs on flash attention is known not to."""
    verdict = getattr(call.model, _VERDICT, None)
    if verdict is None:
        return call.step.watch is None and not getattr(call.model, "_supports_flash_attn", False)
    return verdict


def forget(model: nn.Module) -> None:
    """Drops all that watching has found out."""
    vars(model).pop(_VERDICT, None)
    _watched.pop(model, None)


def leaves(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (tuple, list)):
            yield from leaves(value)


def function_name(function: Any) -> str:
    """A property's getter goes by the property's name."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


class Watch(TorchFunctionMode):
    """Follows the masks of one forward. At its first use outside `attend`, a mask becomes eager's, in place."""

    def __init__(self, model: nn.Module, kind: int, modules: list[nn.Module]) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._was_read = self._was_asked = False
        self._homes = {
            type(module).__module__ for module in modules if not type(module).__module__.startswith("torch.")
        }
        self._masks: dict[int, tuple[Tensor, nn.Module, Callable[[], Tensor]]] = {}

    @classmethod
    def if_new(cls, model: nn.Module, modules: list[nn.Module], arguments: dict[str, Any]) -> "Watch | None":
        """A watch, unless the model has had one with these arguments, modules and hooks."""
        given = [name for name, value in arguments.items() if value is not None and value is not False]
        kind = hash((*given, model.training, *map(type, modules), hook_count(*modules)))
        if kind in _watched.setdefault(model, set()):
            return None
        if any(map(is_compiled, modules)):  # a mode would cost it a second compilation
            _watched[model].add(kind)
            return None
        return cls(model, kind, modules)

    def follow(self, mask: Tensor, owner: nn.Module, as_eager: Callable[[], Tensor]) -> None:
        self._masks[id(mask)] = mask, owner, as_eager

    def run(self, forward: Callable[[], Any], may_repeat: bool) -> Any:
        """`forward()`, watched. It is repeated if a mask changed midway, since its old form may have been saved."""
        try:
            with self:
                result = forward()
        except (TypeError, IndexError, RuntimeError) as error:
            if not (may_repeat and (self._was_read or self._was_asked)) or isinstance(error, torch.OutOfMemoryError):
                raise
            # A hook that asks for the mask's dtype or shape may only be looking, unless it then fails.
            owners = [vars(owner) for _, owner, _ in self._masks.values()]
            return self._repeat_as_reader(forward, owners)
        for _, owner, _ in self._masks.values():
            vars(owner).setdefault(_VERDICT, False)
        _watched[self.model].add(self.kind)
        self._masks.clear()
        if self._was_read and may_repeat:
            del result
            return forward()
        return result

    def _repeat_as_reader(self, forward: Callable[[], Any], owners: list[dict[str, Any]]) -> Any:
        for owner in owners:
            owner[_VERDICT] = True
        try:
            return forward()
        except Exception:  # the mask was not the cause
            for owner in owners:
                owner.pop(_VERDICT, None)
            raise

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        masks = [x for x in leaves((*args, *kwargs.values())) if id(x) in self._masks]
        if not masks or (name := function_name(function)) in _NEUTRAL:
            return function(*args, **kwargs)
        direct, indirect = _callers()
        if indirect.startswith("anyattn."):
            return function(*args, **kwargs)
        if name in _COPIES or (name == "copy_" and id(args[1]) in self._masks):
            result = function(*args, **kwargs)
            if result.dtype == masks[0].dtype and result.shape == masks[0].shape:
                self.follow(result, *self._masks[id(masks[0])][1:])
                return result
        elif direct not in self._homes and _is_metadata(name):  # checkpointing, offloading and sharding ask
            self._was_asked |= not direct.startswith("torch.")
            return function(*args, **kwargs)
        for mask in masks:
            if (entry := self._masks.pop(id(mask), None)) is not None:
                mask.data = entry[2]().to(mask.device)
                vars(entry[1])[_VERDICT] = self._was_read = True
        return function(*args, **kwargs)


def _is_metadata(name: str) -> bool:
    sizes = "shape size numel nelement nbytes element_size itemsize dtype layout stride storage_offset __len__ __hash__"
    memory = "untyped_storage data_ptr get_device record_stream grad grad_fn retains_grad names"
    private = name.startswith("_") and not name.startswith("__")
    return private or name in f"{sizes} {memory}".split() or (name.startswith("is_") and name != "is_nonzero")


def _callers() -> tuple[str, str]:
    """The Python module that made the call being intercepted, and the nearest one outside torch."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    direct = frame.f_globals.get("__name__", "")
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return direct, frame.f_globals.get("__name__", "")
