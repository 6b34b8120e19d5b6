"""Tells which function a `__torch_function__` will recognise while `F.scaled_dot_product_attention` is replaced.

It is handed one function, which it compares with another. Most look theirs up in `F` each time, or stored it after the
patch, and so expect the replacement. One that stored it before the patch expects torch's own.
"""

import contextlib
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from anyattn.dispatch.sdpa.arguments import TORCH_SDPA

_DEPTH = 3  # of helper functions and tables below the handler


def expects_torchs_own(interceptor: Any, replacement: object) -> bool:
    """`interceptor` is a `TorchFunctionMode` or a tensor-like type."""
    if isinstance(interceptor, type) and interceptor.__module__.startswith("torch."):
        return True  # nested tensors, DTensor and the tracers
    owners = interceptor.__mro__ if isinstance(interceptor, type) else (interceptor, *type(interceptor).__mro__)
    known = _functions_known(interceptor.__torch_function__, [*map(vars, owners)], replacement, _DEPTH)
    return {*known} == {TORCH_SDPA}


def _functions_known(holder: Any, scopes: list[Any], replacement: object, depth: int) -> Iterator[object]:
    """Which of the two functions `holder` is, names or keeps. `scopes` hold the interceptor's attributes."""
    holder = holder.__func__ if isinstance(holder, (MethodType, classmethod, staticmethod)) else holder
    held: list[Any] = []
    if holder is TORCH_SDPA or holder is replacement:
        yield holder
    elif isinstance(holder, (dict, set, frozenset)):
        yield from (function for function in (TORCH_SDPA, replacement) if function in holder)
        held = [table for table in holder.values() if isinstance(table, dict)] if isinstance(holder, dict) else []
    elif isinstance(holder, (list, tuple)):
        yield from (x for x in holder if x is TORCH_SDPA or x is replacement)
    elif isinstance(holder, FunctionType):
        names = holder.__code__.co_names
        if TORCH_SDPA.__name__ in names:
            yield TORCH_SDPA if "_nn" in names else replacement
        held = [scope[name] for scope in (holder.__globals__, *scopes) for name in names if name in scope]
        held += holder.__defaults__ or ()
        for cell in holder.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                held.append(cell.cell_contents)
    for one in held if depth else ():
        yield from _functions_known(one, scopes, replacement, depth - 1)
