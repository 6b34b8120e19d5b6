"""What torch keeps inside a module, and inside a tensor that is given to a compiled one."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

map_nested = tree_map_only  # (type, function, any nesting of tuples, lists and dicts)


def walk(root: nn.Module) -> list[nn.Module]:
    """`root` and all beneath it, breadth first: ten times as fast as `modules()`, which builds names."""
    found: list[Any] = [root]
    for module in found:
        if module is not None and (children := module._modules):
            found += children.values()
    return [module for module in found if module is not None]


def hook_tables(modules: list[nn.Module]) -> list[dict[int, Any]]:
    """The modules' own tables of forward hooks and pre-hooks, without the empty ones. No two hooks share a key."""
    return [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks) if table]


def hook_count(*modules: nn.Module) -> int:
    return sum(map(len, hook_tables([*modules])))


def surround(module: nn.Module, before: Any, after: Any) -> None:
    """Gives a module these two forward hooks, once, with `after` behind every other."""
    if before not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(before, prepend=True)
        module.register_forward_hook(after)
    hooks: Any = module._forward_hooks
    hooks.move_to_end(next(key for key, hook in hooks.items() if hook is after))


def remove_hook(module: nn.Module, hook: Any) -> None:
    """By its function, since a handle does not follow a module into its copies."""
    for hooks in hook_tables([module]):
        for key in [key for key, value in hooks.items() if value is hook]:
            del hooks[key]


def buffers_by_name(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, not a copy."""
    return module._buffers


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def mark_dynamic(x: Tensor, axis: int) -> Tensor:
    """Tells a compiled module that this size will vary, which it otherwise learns by compiling twice."""
    torch._dynamo.maybe_mark_dynamic(x, axis)
    return x


def in_context_parallel() -> bool:
    """Inside torch's `context_parallel`, which replaces sdpa with a function that attends across ranks."""
    function = F.scaled_dot_product_attention
    return isinstance(function, types.FunctionType) and function.__module__.startswith("torch.distributed.")
