"""Runs our kernels for the operations other than attention, which have no backends to choose from."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anyattn.core.memory import with_memory
from anyattn.core.signature import UnsignedError, kind, signature
from anyattn.dispatch import cache


def run(launcher: Callable[..., Sequence[Any] | None], *arguments: Any) -> Sequence[Any]:
    """`launcher(*arguments)`, by its plan. They are tensors, the first among them, and constants.

    Raises KernelError, before anything has run, if a kernel does not compile or load.
    """
    try:
        key = launcher, signature(arguments)
    except UnsignedError:
        arguments = tuple([_plain(x) if isinstance(x, Tensor) else x for x in arguments])
        key = launcher, signature(arguments)
    return (cache.entries.get(key) or cache.keep(key, planned(launcher, arguments)))(arguments)


def planned(launcher: Callable[..., Sequence[Any] | None], arguments: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    """What runs it on any arguments of this signature."""
    from anyattn.kernels.launch import compile_side_by_side
    from anyattn.kernels.plan import Plan, Plans

    def make(varying: set[int]) -> Plan:
        new = Plan(arguments, varying=varying)
        results = launcher(*new.inputs) or ()
        compile_side_by_side(new.variants)
        return new.load(results)

    key = Plans, launcher, kind(signed := signature(arguments))
    plans = cache.entries.get(key) or cache.keep(key, Plans())
    return plans.fitted(signed, (None, None)) or plans.add(signed, (None, None), make)


def _plain(x: Tensor) -> Tensor:
    return with_memory("each tensor", x).as_subclass(Tensor)
