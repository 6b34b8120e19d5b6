"""`patch_sdpa`: sends every call of `F.scaled_dot_product_attention` here."""

import functools
import operator
import pkgutil
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from anyattn.compat.interception import beneath_the_first_mode, first_interceptor, intercept, is_intercepted, script_as
from anyattn.compat.modes import is_exporting
from anyattn.compat.scopes import constant_when_traced
from anyattn.compat.sdpa import TORCH_SDPA
from anyattn.core.call import Call
from anyattn.core.errors import BackendError
from anyattn.core.undo import Undo
from anyattn.dispatch import routing
from anyattn.dispatch.sdpa.arguments import (
    Arguments,
    call_torch,
    is_causal_bias,
    only_torch_serves,
    translate,
)
from anyattn.dispatch.sdpa.serve import serve
from anyattn.ops.sdpa import causal_bias, sdpa
from anyattn.ops.sdpa.interceptors import expects_torchs_own
from anyattn.platforms.base import Platform
from anyattn.platforms.selection import current_platform, init, platform_for

_TYPICAL_LENGTH = 1024

_lock, _thread = threading.Lock(), threading.local()
_active: list["Router"] = []
_last_undo = ExitStack()  # what ends with the last patch


class Router(Undo):
    """A patch in force. `undo()`, or leaving its `with` block, ends it; several may be undone in any order.

    Attributes:
        routes: how many eager calls took each route while it was in force. A route is a backend's name;
            `"torch:cudnn"` or the like, where torch's function ran that operator; `"traced"`, under a dispatch mode;
            or `"original"`. Calls inside a compiled graph are not counted.
    """

    def __init__(self, backends: str | Iterable[str] | None) -> None:
        super().__init__(self._remove)
        self.routes: Counter[str] = Counter()
        self.filter = None if backends is None else routing.use_backends(backends)

    def report(self) -> str:
        """The routes and their counts, one a line, busiest first."""
        return "\n".join(f"{route}: {count}" for route, count in self.routes.most_common())

    def _remove(self) -> None:
        if self.filter is not None:
            self.filter.undo()
        with _lock:
            _active.remove(self)
            if not _active:
                # If another library has wrapped ours since, ours stays inside theirs and passes calls on.
                if isinstance(F.scaled_dot_product_attention, _Replacement):
                    F.scaled_dot_product_attention = F.scaled_dot_product_attention.replaced
                _last_undo.close()


def patch_sdpa(backends: str | Iterable[str] | None = None) -> Router:
    """Calls `init`, then routes `F.scaled_dot_product_attention` to `sdpa`, in every thread, until undone.

    `backends` is a filter for as long, as `use_backends` takes it. A call that no allowed backend serves goes to the
    function that was replaced, as do nested tensors, subclasses such as DTensor, and other devices' tensors.
    """
    with ExitStack() as on_error:
        initialized = on_error.enter_context(init())
        router = install(backends)
        on_error.pop_all()
    _last_undo.push(initialized)
    return router


def install(backends: str | Iterable[str] | None = None) -> Router:
    """`patch_sdpa` without `init`, so it starts no device."""
    router = Router(backends)
    with _lock:
        if not _active:
            causal_bias.mend(_last_undo)
        _active.append(router)
        if not isinstance(current := F.scaled_dot_product_attention, _Replacement):
            F.scaled_dot_product_attention = _replacement(current)
    return router


class _Replacement:
    """Stands for torch's function. Like that built-in, and unlike a Python function, it binds to no instance."""

    def __init__(self, replaced: Callable[..., Tensor]) -> None:
        self.replaced = replaced
        self.__name__ = self.__qualname__ = TORCH_SDPA.__name__
        self.__doc__ = TORCH_SDPA.__doc__
        script_as(self, "aten::scaled_dot_product_attention")

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        if not _active:
            return self.replaced(*arguments, **options)
        given = (*arguments, *options.values())
        if is_intercepted(given):
            # We serve a CausalBias ourselves. Whatever else overrides the function gets the call first.
            given = tuple([x for x in given if type(x) is not Tensor and not is_causal_bias(x)])
            if is_intercepted(given):
                return self._hand_over(given, arguments, options)
        return _serve(self._by_position(*arguments, **options))

    def _hand_over(self, given: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        if is_compiling() or not expects_torchs_own(interceptor := first_interceptor(given), self):
            return intercept(self, given, arguments, options)
        if not isinstance(interceptor, type):
            with beneath_the_first_mode(_Redirect()):  # the next one may expect the other function
                return TORCH_SDPA(*arguments, **options)
        for router in _active:
            router.routes["original"] += 1
        return call_torch(*self._by_position(*arguments, **options))

    @staticmethod
    def _by_position(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Arguments:
        return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa

    def __repr__(self) -> str:
        return f"<anyattn's {self.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names torch's function, so it loads with or without anyattn."""
        return pkgutil.resolve_name, (f"{F.__name__}:{self.__name__}",)


class _AroundWrapper(_Replacement):
    """Stands for another library's wrapper. That runs as before, and we serve its calls of torch's function."""

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        if not _active or is_compiling():
            return self.replaced(*arguments, **options)
        with _Redirect():
            return self.replaced(*arguments, **options)


class _Redirect(TorchFunctionMode):
    def __init__(self) -> None:
        self.ours = _replacement(TORCH_SDPA)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.ours if func is TORCH_SDPA else func)(*args, **kwargs or {})


@functools.cache  # TorchScript remembers it by its address, so it must never be freed
def _replacement(replaced: Callable[..., Tensor]) -> _Replacement:
    return (_Replacement if replaced is TORCH_SDPA else _AroundWrapper)(replaced)


def _serve(arguments: Arguments) -> Tensor:
    query, served = arguments[0], None
    if is_compiling():
        ours = not (is_exporting() or only_torch_serves(*arguments[:4])) and _is_ours(query) and _will_serve(arguments)
        return sdpa(*arguments[:6], scale=arguments[6], enable_gqa=arguments[7]) if ours else call_torch(*arguments)
    if isinstance(query, Tensor) and _is_ours(query):
        try:
            platform = platform_for(query.device)
            served = _by_override(platform, arguments) if platform.overrides("sdpa") else serve(platform, arguments)
        except BackendError:
            pass
    for router in _active:
        router.routes["original" if served is None else served[1]] += 1
    return call_torch(*arguments) if served is None else served[0]


def _by_override(platform: Platform, arguments: Arguments) -> tuple[Tensor, str] | None:
    """A platform's own `sdpa` may call torch's function, which must not lead back to it."""
    if getattr(_thread, "in_override", False) or only_torch_serves(*arguments[:4]):
        return None
    _thread.in_override = True
    try:
        return platform.sdpa(*arguments[:6], scale=arguments[6], enable_gqa=arguments[7]), platform.name
    finally:
        _thread.in_override = False


def _is_ours(x: Tensor) -> bool:
    return x.is_cpu or (not x.is_meta and x.device.type == current_platform().device_type)


def _will_serve(arguments: Arguments) -> bool:
    """A compiled graph cannot fall back when it runs, so under a filter the choice is made while it is traced."""
    if all(router.filter is None for router in _active):
        return True
    call = translate(*arguments)[0]
    # Only constants can leave the trace, so lengths and numbers, which may be symbolic, stay behind.
    sizes = [operator.index(x.shape[axis]) for x in (call.q, call.k, call.v) for axis in (2, 3)]
    facts = {
        "square": call.q.shape[1] == call.k.shape[1],
        "positive_scale": call.scale > 0,
        "dropout": call.dropout > 0,
        "mask": call.mask is not None,
        "bias": call.bias is not None,
        "top_left": call.top_left,
        "deterministic": call.deterministic,
        "training": call.training,
        "bias_grad": call.bias_grad,
        "stateless": True,
    }
    return _has_route(call.q.device, call.q.dtype, sizes, call.right, [name for name, on in facts.items() if on])


@constant_when_traced
def _has_route(device: torch.device, dtype: torch.dtype, sizes: list[int], right: int | None, facts: list[str]) -> bool:
    q, k, v = (torch.empty(1, _TYPICAL_LENGTH, *sizes[at : at + 2], dtype=dtype, device="meta") for at in (0, 2, 4))
    plain = Call(q, k, v, scale=0.0, right=right).traits()._replace(device=device, square=False, whole_tiles=False)
    traits = plain._replace(**dict.fromkeys(facts, True))  # type: ignore[arg-type]
    return routing.explain(platform_for(device), traits, None).backend is not None
