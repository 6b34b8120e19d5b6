"""How torch lets others intercept a function or an operator."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils import checkpoint

# The dispatch modes of selective checkpointing, for the forward and for the recomputation.
CHECKPOINT_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode

# What `F.scaled_dot_product_attention` becomes for a dispatch mode.
TORCH_ATTENTION_OPERATORS = tuple(
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}").default
    for kernel in (
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "flash_attention_for_cpu",
        "fused_attention_overrideable",
    )
)


def is_intercepted(arguments: tuple[Any, ...]) -> bool:
    """`has_torch_function`, which forgets the modes while Dynamo traces it."""
    return has_torch_function(arguments or (None,)) or (is_compiling() and torch._C._len_torch_function_stack() > 0)


def intercept(function: Any, overriding: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`handle_torch_function`, whose call of a mode torch 2.7's Dynamo cannot trace."""
    if not (is_compiling() and torch._C._len_torch_function_stack() > 0):
        return handle_torch_function(function, overriding, *arguments, **options)
    mode = torch._C._pop_torch_function_stack()
    try:
        return mode.__torch_function__(function, (), arguments, options)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def first_interceptor(arguments: tuple[Any, ...]) -> Any:
    """The `TorchFunctionMode`, or else the type of argument, whose `__torch_function__` torch would call first."""
    if torch._C._is_torch_function_mode_enabled():
        return torch.overrides._get_current_function_mode()
    return next(type(x) for x in arguments if torch.overrides.has_torch_function_unary(x))


@contextlib.contextmanager
def beneath_the_first_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """`mode` gets what the `TorchFunctionMode` that torch calls first passes on."""
    first = torch._C._pop_torch_function_stack()
    try:
        with mode:
            torch._C._push_on_torch_function_stack(first)
            try:
                yield
            finally:
                torch._C._pop_torch_function_stack()
    finally:
        torch._C._push_on_torch_function_stack(first)


def script_as(function: object, operator: str) -> None:
    """TorchScript will compile calls of `function`, which it remembers by address, as the operator."""
    torch.jit._builtins._register_builtin(function, operator)
