"""Tells which function a `__torch_function__` will recognise while `F.scaled_dot_product_attention` is replaced.

It is handed one function, which it compares with another. Most look theirs up in `F` each time, or stored it after the
patch, and so expect the replacement. One that stored it before the patch expects torch's own.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.overrides import resolve_name

from anyattn.compat.sdpa import TORCH_SDPA

_DEPTH = 6  # of helper functions, attributes and tables below the handler
_LIBRARIES = {"torch", "anyattn", *sys.stdlib_module_names}  # their helpers keep no function from before a patch
_LOADS = "LOAD_", "PUSH_NULL", "EXTENDED_ARG"
_CALLS = "CALL", "PRECALL", "KW_NAMES", "BUILD_MAP"  # what follows the loading of a call's arguments


def expects_torchs_own(interceptor: Any, replacement: object) -> bool:
    """`interceptor` is a `TorchFunctionMode` or a tensor-like type."""
    if isinstance(interceptor, type) and interceptor.__module__.startswith("torch."):
        return True  # nested tensors, DTensor and the tracers
    return {*_functions_known(interceptor.__torch_function__, (), replacement, _DEPTH)} == {TORCH_SDPA}


def _functions_known(holder: Any, names: tuple[str, ...], replacement: object, depth: int) -> Iterator[object]:
    """Which of the two functions `holder` is, names or keeps. Of its attributes, only `names` may be read."""
    held: list[Any] = []
    if holder is TORCH_SDPA or holder is replacement:
        yield holder
    elif isinstance(holder, (dict, set, frozenset)):
        yield from (function for function in (TORCH_SDPA, replacement) if function in holder)
        if isinstance(holder, dict):
            held = [x for x in holder.values() if isinstance(x, dict) or x is TORCH_SDPA or x is replacement]
    elif isinstance(holder, (list, tuple)):
        yield from (x for x in holder if x is TORCH_SDPA or x is replacement)
    elif isinstance(holder, functools.partial):
        held = [holder.func, *holder.args, *holder.keywords.values()]
    elif isinstance(function := holder.__func__ if isinstance(holder, MethodType) else holder, FunctionType):
        is_read = depth == _DEPTH or _package(function.__globals__) not in _LIBRARIES
        names, held = function.__code__.co_names if is_read else (), [getattr(holder, "__self__", None)]
        if TORCH_SDPA.__name__ in names and _does_more_than_call_it(function.__code__):
            yield TORCH_SDPA if "_nn" in names else replacement
        elif "resolve_name" in names:  # its table is of whichever was in `F` when it was first called
            yield from filter(resolve_name, (TORCH_SDPA, replacement))
        elif "__module__" in names:
            yield TORCH_SDPA
        held += _globals(function.__globals__, names)
        held += function.__defaults__ or ()
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                held.append(cell.cell_contents)
    elif holder is not None:
        held = [*_attributes(holder, names)]
    for one in held if depth else ():
        yield from _functions_known(one, names, replacement, depth - 1)


@functools.lru_cache(256)
def _does_more_than_call_it(code: CodeType) -> bool:
    """A hook may well compare with a function that it stored, and then call the one in `F` on its own tensors."""
    steps = [*dis.get_instructions(code)]
    return any(
        not next(later.opname for later in steps[at:] if not later.opname.startswith(_LOADS)).startswith(_CALLS)
        for at, step in enumerate(steps)
        if step.argval == TORCH_SDPA.__name__
    )


def _package(module_scope: dict[str, Any]) -> str:
    return module_scope.get("__name__", "").partition(".")[0]


def _globals(scope: dict[str, Any], names: tuple[str, ...]) -> Iterator[Any]:
    """Of another package's module only the data, since reading its functions would add much to each call."""
    for found in [scope[name] for name in names if name in scope]:
        if isinstance(found, ModuleType) and _package(vars(found)) != _package(scope):
            data = [] if _package(vars(found)) in _LIBRARIES else [*map(vars(found).get, names)]
            yield from (x for x in data if not isinstance(x, (FunctionType, ModuleType)))
        else:
            yield found


def _attributes(holder: Any, names: tuple[str, ...]) -> Iterator[Any]:
    """Without running a property or a `__getattr__`."""
    for owner in holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__):
        scope = getattr(owner, "__dict__", {})
        for found in [scope[name] for name in names if name in scope]:
            function = found.__func__ if isinstance(found, (classmethod, staticmethod)) else found
            yield MethodType(function, holder) if isinstance(function, FunctionType) else function
