"""Forward hooks of the caller's own, which may count on the padded shape."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from anyattn.compat.modules import hook_tables
from anyattn.compat.tensors import version
from anyattn.shims.transformers.watch import leaves

# Their hooks move, shard or record tensors of any shape.
_INFRASTRUCTURE = "torch", "accelerate", "deepspeed", "anyattn", "transformers.utils"


def own_hooks(modules: list[nn.Module]) -> dict[int, dict[int, Any]]:
    """The key of each such hook, and the table that it is in."""
    return {key: table for table in hook_tables(modules) for key, hook in table.items() if _is_own(hook)}


def _is_own(hook: Any) -> bool:
    home = f"{getattr(getattr(hook, 'func', hook), '__module__', None)}."
    is_watched = home == f"{__name__}."
    return is_watched or not home.startswith(tuple(f"{name}." for name in _INFRASTRUCTURE))


def _is_as_before(x: Tensor, before: Tensor | int) -> bool:
    return x.equal(before) if isinstance(before, Tensor) else version(x) == before


@contextmanager
def finding_changers(hooks: dict[int, dict[int, Any]]) -> Iterator[set[int]]:
    """Gives the keys of the hooks that, inside, return something, write to a tensor or fail. The others only look."""
    found: set[int] = set()

    def watched(key: int, hook: Any, module: nn.Module, *seen: Any) -> Any:
        tensors = [*leaves([[*x.values()] if isinstance(x, dict) else x for x in seen])]
        # Inference mode counts no edits.
        before = [x.clone() if (count := version(x)) is None else count for x in tensors]
        was_found = key in found
        found.add(key)
        result = hook(module, *seen)
        unchanged = result is None or result is seen[-1]
        if unchanged and not was_found and all(map(_is_as_before, tensors, before)):
            found.remove(key)
        return result

    def put_back(table: dict[int, Any], key: int, hook: Any) -> None:
        if key in table:  # it may have removed itself
            table[key] = hook

    with ExitStack() as stack:
        for key, table in hooks.items():
            stack.callback(put_back, table, key, table[key])
            table[key] = functools.partial(watched, key, table[key])
        yield found
