"""What a backend declares, and what it gives for a call."""

import functools
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_any_autocast_enabled
from anyattn.compat.tensors import is_view
from anyattn.core import settings
from anyattn.core.call import Attended, Call, Gradients, Traits
from anyattn.core.form import Form, Packings

# The Traits that are true when a call uses a feature, which a backend must then list among its capabilities.
FEATURES = (
    "training",
    "causal",
    "window",
    "mask",
    "ranges",
    "bias",
    "bias_grad",
    "block_mask",
    "alibi_slopes",
    "softcap",
    "sinks",
    "dropout",
    "lse_grad",
)
LAYOUTS = ("dense", "packed", "cache", "paged")


class Backend:
    """One implementation. It never drops or approximates an argument: it refuses, and the next one serves."""

    name: str
    priority: int  # the highest that accepts a call serves it
    operations: Collection[str] = ("attention",)  # of attention, neighborhood and merge
    capabilities: Collection[str] = ("dense",)  # of LAYOUTS and FEATURES
    dtypes: Collection[torch.dtype] = (torch.float16, torch.bfloat16)
    platforms: Collection[str] = ()  # for a plugin, the platforms that it joins
    lossy = False
    own_dropout = False  # ignores `Call.noise`, so it must refuse dropout in a stateless call

    # With the merge operation: `merge(outputs, lses)` as `merge_attention` defines it. None leaves it to plain torch.
    merge: Callable[..., tuple[Tensor, Tensor]] | None = None

    def unavailable(self) -> str | None:
        """Why it can serve no call on this machine."""
        return None

    def by_name_only(self, device: torch.device) -> str | None:
        """Why it serves this device only when `backend=` or a filter names it."""
        return "is lossy, so it runs only when asked for by name" if self.lossy else None

    def constraints(self, traits: Traits) -> Iterator[str]:
        """Objections beyond `capabilities` and `dtypes`, each with the value and the limit."""
        return iter(())

    def plan(self, form: Form, call: Call) -> "Passes":
        """What runs both passes of every call with this one's signature. It must not hold the call."""
        keys = call.kv_packing
        is_settled = keys is None or (keys is call.packing and keys.knows_lengths)
        return Passes(self.specialized(call) if is_settled else self, form)

    def specialized(self, call: Call) -> "Backend":
        """A path chosen once for every call with these options, layouts and sequence lengths."""
        return self

    def forward(self, call: Call) -> Attended:
        """Runs without autograd or autocast. q and k are never empty, though a sequence may be."""
        raise NotImplementedError

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        """`attended` may come from another backend, or cover more keys than the call, as in ring attention."""
        raise NotImplementedError

    def refusal(self, traits: Traits) -> str | None:
        """Every reason not to serve this class of call, or None."""
        if traits.operation not in self.operations:
            return f"does not serve the {traits.operation} operation"
        if reason := self.unavailable():
            return reason
        used = [traits.layout, *(feature for feature in FEATURES if getattr(traits, feature))]
        reasons = [f"does not support {feature}" for feature in used if feature not in self.capabilities]
        if traits.dtype not in self.dtypes:
            reasons.append(f"dtype {traits.dtype} is not one of {', '.join(map(str, self.dtypes))}")
        if self.own_dropout and traits.dropout and traits.stateless:
            reasons.append("its dropout cannot be replayed in a traced or distributed backward")
        return "; ".join([*reasons, *self.constraints(traits)]) or None


class Passes:
    """A backend's forward and backward, on a form's tensors."""

    def __init__(self, backend: Backend, form: Form) -> None:
        self.form = form
        self._forward = functools.partial(without_autocast, backend.forward)
        self._backward = functools.partial(without_autocast, backend.backward)

    def kernels(self) -> dict[str, list[str]]:
        """The names of our kernels that each pass launches, in order."""
        return {}

    def load(self) -> "Passes":
        """Makes it ready to run. Raises KernelError if a kernel does not compile or load."""
        return self

    def refitted(self, packings: Packings, tensors: Sequence[Tensor]) -> "Passes | None":
        """The same passes for other lengths, if they need no planning."""
        return None

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        out, lse, saved = attended = self.form.forward(self._forward, packings, tensors)
        # Autograd would not let the caller edit a view in place.
        return Attended(out.detach(), lse.detach(), saved) if is_view(out) or is_view(lse) else attended

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        return self.form.backward(self._backward, packings, tensors, attended, grad_out, grad_lse)


def replaced(original: Any, **attributes: Any) -> Any:
    """A shallow copy with these attributes, at a fraction of `copy.copy`'s cost."""
    copy = object.__new__(type(original))
    copy.__dict__ = vars(original) | attributes
    return copy


def without_autocast(function: Callable[..., Any], call: Call, *rest: Any) -> Any:
    if not is_any_autocast_enabled():
        return function(call, *rest)
    with torch.autocast(call.q.device.type, enabled=False):
        return function(call, *rest)


@functools.cache
def import_failure(module: str) -> str | None:
    """Imports an optional package, and says why if that fails."""
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken binary package can raise anything
        return f"cannot import {module}: {type(error).__name__}: {error}"
    return None


def triton_failure() -> str | None:
    return "ANYATTN_DISABLE_TRITON is set" if settings.triton_disabled() else import_failure("triton")
