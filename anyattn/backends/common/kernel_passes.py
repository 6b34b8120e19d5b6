"""Both passes of a backend that runs our kernels, each as a plan."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor

from anyattn.backends.base import Backend, Passes, replaced
from anyattn.core.call import Attended, Call, Gradients
from anyattn.core.form import Form, Packings
from anyattn.core.signature import kind, signature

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
        self.form, self._launchers, self._rehearses = form, launchers, call.q.is_meta
        self._example: Any = call  # until it is loaded
        self._heads = call.q.shape[-2:], call.k.shape[-2], call.v.shape[-1]
        self._backwards: dict[Hashable, Any] = {}  # saved tensors and gradients can come in any layout

    def kernels(self) -> dict[str, list[str]]:
        return {name: plan.launched for name, plan in zip(("forward", "backward"), self._drafts)}

    def variants(self) -> list[Any]:
        """The kernels that both passes compile."""
        return [one for plan in self._drafts for one in plan.variants]

    def load(self) -> "KernelPasses":
        call = self._example
        signed, packings = signature(self.form.tensors(call)), (call.packing, call.kv_packing)
        self._plans = self._plans_for(0, signed, packings)
        self._run = self._plans.fitted(signed, packings) or self._plans.add(signed, packings, self._loaded_forward)
        self._example = self._drafts = None
        return self

    def refitted(self, packings: Packings, tensors: Sequence[Tensor]) -> "KernelPasses | None":
        run = self._plans.fitted(signature(tensors), packings)
        return run and replaced(self, _run=run, _backwards={}, _rehearses=False)

    def forward(self, packings: Packings, tensors: Sequence[Tensor]) -> Attended:
        out, lse, *saved = self._run(tensors, packings)
        return tuple.__new__(Attended, (out, lse, saved))

    def backward(
        self, packings: Packings, tensors: Sequence[Tensor], attended: Attended, grad_out: Tensor, grad_lse: Any
    ) -> Gradients:
        out, lse, saved = attended
        arguments = grad_out, grad_lse, out, lse, *tensors, *(saved if type(saved) is list else ())
        key = signature(arguments)
        if (run := self._backwards.get(key)) is None:
            plans = self._plans_for(1, key, packings)
            run = self._backwards[key] = plans.fitted(key, packings) or plans.add(
                key, packings, functools.partial(self._loaded_backward, packings, arguments)
            )
        return tuple.__new__(Gradients, run(arguments, packings))

    def _plans_for(self, which: int, signed: tuple[Any, ...], packings: Any) -> Any:
        """Batches of every length share the form's plans."""
        packing, keys = packings
        sequences = keys and (keys.layout, packing is None, packing is keys, keys.knows_lengths)
        key = self._launchers[which], self._heads, sequences, kind(signed)
        return self.form.plans.get(key) or self.form.plans.setdefault(key, _kernels().plan.Plans())

    def _loaded_forward(self, varying: Collection[int]) -> Any:
        """The first training call of a class also compiles its backward's kernels, and all of them side by side."""
        plan, (out, lse, saved) = self._plan_forward(varying)
        if plan.rehearses or any([not one.is_loaded for one in plan.variants]):
            compile_together([self])
            for one in self.variants():
                one.load()
            _kernels().launch.rehearsed.add(self._class)
        return plan.load([out, lse, *(saved or ())])

    def _loaded_backward(self, packings: Packings, arguments: Sequence[Any], varying: Collection[int]) -> Any:
        plan, gradients = self._plan_backward(packings, arguments, varying)
        return plan.load(gradients)

    @functools.cached_property
    def _class(self) -> Hashable:
        return self._launchers[0], self._example.traits().without_sizes(), self.form.heads_first

    @functools.cached_property
    def _drafts(self) -> Any:
        """Plans of both passes, for gradients that are laid out as the results are. They are never run."""
        call, (plan, (out, lse, saved)) = self._example, self._plan_forward(())
        if not call.training:
            return [plan]
        grad_lse = lse.new_empty(lse.shape) if call.return_lse else None
        arguments = out, grad_lse, out, lse, *plan.inputs, *(saved or ())
        return [plan, self._plan_backward((call.packing, call.kv_packing), arguments, ())[0]]

    def _plan_forward(self, varying: Collection[int]) -> tuple[Any, Attended]:
        call = self._example
        self._rehearses = call.q.is_meta or self._class not in _kernels().launch.rehearsed
        plan = _kernels().plan.Plan(self.form.tensors(call), self._rehearses, (call.packing, call.kv_packing), varying)
        return plan, self.form.forward(self._launchers[0], plan.packings, plan.inputs)

    def _plan_backward(
        self, packings: Packings, arguments: Sequence[Any], varying: Collection[int]
    ) -> tuple[Any, Gradients]:
        plan, count = _kernels().plan.Plan(arguments, self._rehearses, packings, varying), 3 + len(self.form.names)
        grad_out, grad_lse, out, lse, *rest = plan.inputs
        attended = Attended(out, lse, rest[count:] or None)
        return plan, self.form.backward(self._launchers[1], plan.packings, rest[:count], attended, grad_out, grad_lse)


def compile_together(planned: Sequence[Passes]) -> None:
    """Compiles the kernels of those that have any. One that fails is reported when a call needs it."""
    if variants := [one for passes in planned if isinstance(passes, KernelPasses) for one in passes.variants()]:
        _kernels().launch.compile_side_by_side(variants)


@functools.cache
def _kernels() -> Any:
    """Imported on first need, since that imports Triton."""
    import anyattn.kernels.plan

    return anyattn.kernels
