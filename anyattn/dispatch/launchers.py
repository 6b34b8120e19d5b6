"""Runs our kernels for the operations other than attention, which have no backends to choose from."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anyattn.core.memory import with_memory
from anyattn.core.signature import UnsignedError, signature
from anyattn.dispatch import cache


def run(launcher: Callable[..., Sequence[Any] | None], *arguments: Any) -> list[Any]:
    """`launcher(*arguments)`, by its plan. They are tensors, the first among them, and constants.

    Raises KernelError, before anything has run, if a kernel does not compile or load.
    """
    try:
        key = launcher, signature(arguments)
    except UnsignedError:
        arguments = tuple([_plain(x) if isinstance(x, Tensor) else x for x in arguments])
        key = launcher, signature(arguments)
    if (plan := cache.entries.get(key)) is None:
        from anyattn.kernels.launch import compile_side_by_side
        from anyattn.kernels.plan import Plan

        plan = Plan(arguments)
        results = launcher(*plan.inputs) or ()
        compile_side_by_side(plan.variants)
        cache.keep(key, plan.load(results))
    return plan.run(arguments)


def _plain(x: Tensor) -> Tensor:
    return with_memory("each tensor", x).as_subclass(Tensor)
