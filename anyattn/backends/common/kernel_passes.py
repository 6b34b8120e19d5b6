"""Both passes of a backend that runs our kernels, each as a plan."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from anyattn.backends.base import Backend, Passes
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.errors import KernelError
from anyattn.core.form import Form, Packings
from anyattn.core.signature import signature

Launchers = tuple[Callable[[Call], Attended], Callable[..., Gradients]]  # of the forward and of the backward


class KernelBackend(Backend):
    """Its `Attended.saved` is None or a list."""

    def launchers(self, call: Call) -> Launchers:
        raise NotImplementedError

    def plan(self, form: Form, call: Call) -> "KernelPasses":
        return KernelPasses(self.launchers(call), form, call)

    def forward(self, call: Call) -> Attended:
        """It plans afresh, where the dispatcher keeps its plans."""
        passes, *given = self._planned(call)
        return passes.load().forward(*given)

    def backward(self, call: Call, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        passes, packings, tensors = self._planned(call)
        return passes.backward(packings, tensors, attended, grad_out, grad_lse)

    def _planned(self, call: Call) -> tuple["KernelPasses", Any, Any]:
        keys = call.kv_packing and call.kv_packing.snapshot(call.q.device)
        packing = keys if call.packing is call.kv_packing else call.packing and call.packing.snapshot(call.q.device)
        form = Form(call)
        return self.plan(form, call._replace(packing=packing, kv_packing=keys)), (packing, keys), form.tensors(call)


class KernelPasses(Passes):
    def __init__(self, launchers: Launchers, form: Form, call: Call) -> None:
        self.form, (launch_forward, self._launch_backward) = form, launchers
        self._example: Call | None = call  # until it is loaded
        self._class = launch_forward, call.traits().without_sizes(), form.heads_first
        rehearses = call.q.is_meta or self._class not in _kernels().launch.rehearsed
        self._plan = _kernels().plan.Plan(form.tensors(call), rehearses)
        self._attended = form.forward(launch_forward, (call.packing, call.kv_packing), self._plan.inputs)
        self._backwards: dict[Hashable, Any] = {}  # saved tensors and gradients can come in any layout

    def kernels(self) -> dict[str, list[str]]:
        plans = {"forward": self._plan, "backward": self._likely_backward()}
        return {name: plan.launched for name, plan in plans.items() if plan is not None}

    def variants(self) -> list[Any]:
        """The kernels that both passes compile."""
        return self._plan.variants + getattr(self._likely_backward(), "variants", [])

    def load(self) -> "KernelPasses":
        """The first training call of a class also compiles its backward's kernels, and all of them side by side."""
        if self._plan.rehearses or any([not one.is_loaded for one in self._plan.variants]):
            variants = self.variants()
            _kernels().launch.compile_side_by_side(variants)
            for one in variants:
                one.load()
            _kernels().launch.rehearsed.add(self._class)
        out, lse, saved = self._attended
        self._plan.load([out, lse, *(saved or ())])
        self._example = None
        return self

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        out, lse, *saved = self._plan.run(tensors, packings)
        return tuple.__new__(Attended, (out, lse, saved))

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        out, lse, saved = attended
        arguments = grad_out, grad_lse, out, lse, *tensors, *(saved if type(saved) is list else ())
        key = signature(arguments)
        if (plan := self._backwards.get(key)) is None:
            plan, gradients = self._plan_backward(packings, arguments)
            self._backwards[key] = plan.load(gradients)
        return tuple.__new__(Gradients, plan.run(arguments, packings))

    def _plan_backward(self, packings: Packings, arguments: Sequence[Any]) -> tuple[Any, Gradients]:
        plan, count = _kernels().plan.Plan(arguments, self._plan.rehearses), 3 + len(self.form.names)
        grad_out, grad_lse, out, lse, *rest = plan.inputs
        attended = Attended(out, lse, rest[count:] or None)
        return plan, self.form.backward(self._launch_backward, packings, rest[:count], attended, grad_out, grad_lse)

    def _likely_backward(self) -> Any:
        """The plan for gradients that are laid out as the results are."""
        if (call := self._example) is None or not call.training:
            return None
        out, lse, saved = self._attended
        grad_lse = lse.new_empty(lse.shape) if call.return_lse else None
        arguments = out, grad_lse, out, lse, *self._plan.inputs, *(saved or ())
        return self._plan_backward((call.packing, call.kv_packing), arguments)[0]


def compile_together(planned: Sequence[Passes]) -> None:
    """Compiles the kernels of those that have any. One that fails is reported when a call needs it."""
    if variants := [one for passes in planned if isinstance(passes, KernelPasses) for one in passes.variants()]:
        _kernels().launch.compile_side_by_side(variants)
        for one in variants:
            with contextlib.suppress(KernelError):
                one.load()


@functools.cache
def _kernels() -> Any:
    """Imported on first need, since that imports Triton."""
    import anyattn.kernels.plan

    return anyattn.kernels
