"""Ways to step outside what torch is doing to the code around."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])

without_dispatch_modes = _C._DisableTorchDispatch
without_autograd = _C._AutoDispatchBelowAutograd
never_traced = torch._disable_dynamo  # `torch.compiler.disable`, which would import Dynamo at once


def with_autograd() -> AbstractContextManager[Any]:
    """Inside an operator, as in a compiled graph, the dispatcher has switched autograd off."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


def constant_when_traced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo: it runs while tracing and leaves no trace."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def allow_recompiles(count: int) -> None:
    """Of one function, in this process."""
    torch._dynamo.config.cache_size_limit = count
