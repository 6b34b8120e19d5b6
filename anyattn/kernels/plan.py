"""A plan is data: the buffers that a pass allocates, and the launches that it makes, with their constants bound.

A launcher fills one in. It is given a `Buffer` for each tensor, declares more with `new_empty`, and calls
`plan_of(x).launch`. Other lengths then cost only the plan's `formulas`, and a run only allocates and launches.
"""

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn.compat.modes import dispatch_modes
from anyattn.compat.scopes import without_dispatch_modes
from anyattn.compat.tensors import current_gpu, empty_on_gpu, reinterpret
from anyattn.kernels import launch
from anyattn.kernels.buffer import Buffer, Sequences, contiguous_strides
from anyattn.kernels.formulas import Deferred, Formulas, Getter
from anyattn.kernels.launch import Grid, Variant

Run = Callable[..., Sequence[Any]]  # given the arguments, and any packings

_NO_PACKINGS: Any = None, None
_MOST_PLANS = 32  # of one kind


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def _bind_context(device: torch.device) -> None:
    """The driver encodes a TMA descriptor only on a thread that has used the GPU, as autograd's may not have."""
    with without_dispatch_modes():
        torch.zeros(1, device=device)
    _thread.has_context = True


def plan_of(x: Tensor) -> "Plan":
    """Launchers are annotated with Tensor, so that they can share the helpers that only read a layout."""
    return x.plan  # type: ignore[attr-defined]


def _numbers(signed: Sequence[Any], packings: Sequence[Any]) -> tuple[Any, ...]:
    """All that may differ between calls of one kind. A tensor's part of `signed` begins with its shape and strides."""
    numbers: list[Any] = []
    for x in signed:
        if type(x) is tuple:
            numbers += x[0]
            numbers += x[1]
        elif type(x) is int:
            numbers.append(x)
    if (keys := packings[1]) is not None:
        table = keys.parts[3]
        numbers += keys.count, keys.sorted_lengths() if packings[0] is keys else None, table is None or table.shape[1]
    return tuple(numbers)


class Plans:
    """A launcher's plans for one `core.signature.kind` of arguments. A number becomes a `Length` once it has varied."""

    def __init__(self) -> None:
        self._plans: list[Plan] = []
        self._first: tuple[Any, ...] = ()
        self._varying: set[int] = set()

    def fitted(self, signed: Sequence[Any], packings: Sequence[Any]) -> Run | None:
        """The run for this signature, if a plan fits it."""
        numbers = _numbers(signed, packings)
        for at, plan in enumerate(plans := self._plans):
            if (values := plan.formulas.evaluate(numbers)) is not None:
                if at:  # the likeliest come first
                    self._plans = [plan, *plans[:at], *plans[at + 1 :]]
                return plan.bound(values)
        return None

    def add(self, signed: Sequence[Any], packings: Sequence[Any], make: Callable[[set[int]], "Plan"]) -> Run:
        """The run of a new plan for it, which `make(varying)` gives, loaded."""
        numbers = _numbers(signed, packings)
        self._first = self._first or numbers
        self._varying = self._varying | {at for at, first in enumerate(self._first) if first != numbers[at]}
        plan = make(self._varying)
        self._plans = [plan, *self._plans[: _MOST_PLANS - 1]]
        return plan.run


class _Slot(NamedTuple):
    alignment: int
    tensor: Callable[[], Deferred]  # so that memory which no step uses is neither allocated nor fetched
    address: Callable[[], Deferred]
    allocated: Any  # the shape, strides and dtype, if each run allocates it


class Plan:
    """Its memory is a list of slots: the inputs, what a batch shares, and what each run allocates. It holds no tensor.

    Attributes:
        inputs: the arguments that it was made for, with buffers in place of the tensors.
        packings: likewise, with `Sequences`.
        rehearses: whether it is the first of its class, and so also compiles the launches whose grid is empty. A
            launcher makes one of those for each kernel that other lengths would need.
        variants: the kernels that it compiles.
        launched: the names of those that it runs, in order.
    """

    def __init__(
        self,
        arguments: Sequence[Any],
        rehearses: bool = True,
        packings: Sequence[Any] = _NO_PACKINGS,
        varying: Collection[int] = (),
    ) -> None:
        """The first argument is a tensor. `varying` is what `Plans` has found."""
        self.device, self.rehearses = arguments[0].device, rehearses
        self.slots: list[_Slot] = []
        self.variants: list[Variant] = []
        self.launched: list[str] = []
        self._gpu, self._on_gpu = launch.gpu_index(self.device), self.device.type == "cuda"
        self._allocations: list[tuple[int, Getter]] = []
        self._work: list[Callable[[], object]] = []
        layouts = [(x.shape, x.stride()) if isinstance(x, (Tensor, Buffer)) else x for x in arguments]
        self.formulas = Formulas(_numbers(layouts, packings), varying, 3 + len(arguments))
        self.stream, *self._packings = self.formulas.given[:3]
        numbers = iter(self.formulas.numbers)
        self.inputs = [self._input(x, given, numbers) for x, given in zip(arguments, self.formulas.given[3:])]
        (packing, keys), self.packings = packings, _NO_PACKINGS
        if keys is not None:
            own = Sequences(self, keys.layout, *numbers)
            queries = own if packing is keys else packing and Sequences(self, packing.layout, own.count, None, 0)
            self.packings = queries, own

    def empty(self, shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        def allocate() -> Deferred:
            tensor, layout = self.formulas.vacancy(), [self.operand(tuple(shape)), self.operand(tuple(strides)), dtype]
            self._allocations.append((tensor.place, self.formulas.getter(layout)))
            return tensor

        return self._new_slot(shape, strides, dtype, 0, allocate, (tuple(shape), strides, dtype))

    def shared(
        self, fetch: Callable[..., Tensor], shape: Sequence[int], dtype: torch.dtype, *given: Any, aligned: bool = True
    ) -> Any:
        """A contiguous tensor of the batch's, such as its work list: each run's `fetch(*packings, *given)`."""

        def fetched() -> Deferred:
            return self.formulas.defer(fetch, *self._packings, *map(self.operand, given))

        return self._new_slot(shape, contiguous_strides(shape), dtype, 0 if aligned else dtype.itemsize, fetched)

    def launch(self, kernel: Any, grid: Grid, **arguments: Any) -> None:
        """Adds a launch, whose arguments are as `launch.variant` describes them."""
        if 0 in grid and not self.rehearses:
            return
        variant, values = launch.variant(kernel, self.device, arguments)
        self.variants.append(variant)
        if 0 not in grid:
            self.launched.append(variant.name.lstrip("_"))
            self._work.append(lambda: variant.bind(self, grid, values))

    def rehearse(self, launcher: Callable[..., object], *arguments: Any) -> None:
        """Compiles the kernels of a launcher that other lengths would take. Nothing of it is allocated or run."""
        if self.rehearses:
            count, launches = len(self._work), len(self.launched)
            launcher(*arguments)
            del self._work[count:], self.launched[launches:]

    def apply(self, function: Callable[..., object], *buffers: Any) -> None:
        """Adds `function(*tensors)`: torch operations that write their results into the first of them."""
        self._work.append(lambda: self.formulas.defer(function, *map(self.tensor, buffers)))

    def summed(self, x: Any, axes: int | tuple[int, ...], like: Any) -> Any:
        """A new buffer shaped and typed as `like`: x, summed over these axes in its own precision."""
        total = like.new_empty(like.shape)
        self.apply(lambda total, x: total.copy_(x.sum(axes)), total, x)
        return total

    def tensor(self, x: Any) -> Any:
        """A buffer as each run's tensor. Anything else stays as it is."""
        if type(x) is not Buffer:
            return x
        slot = self.slots[x.slot]
        if not x.offset and slot.allocated == (x.shape, x.strides, x.dtype):
            return slot.tensor()
        layout = self.operand(tuple(x.shape)), self.operand(x.strides), x.offset // x.dtype.itemsize
        return self.formulas.defer(_view, slot.tensor(), *layout, x.dtype)

    def operand(self, x: Any) -> Any:
        """A kernel's argument as its launcher takes it, with addresses in place of buffers."""
        if type(x) is Buffer:
            address = self.slots[x.slot].address()
            return self.formulas.defer(int.__add__, address, x.offset) if x.offset else address
        return self.formulas.pack([*map(self.operand, x)]) if isinstance(x, tuple) else x

    def load(self, results: Sequence[Any]) -> "Plan":
        """Ends the plan, and compiles what it lacks. A run returns these buffers; None stays None."""
        for variant in self.variants:
            variant.load()
        for add_steps in () if self.device.type == "meta" else self._work:
            add_steps()
        self._results = self.formulas.getter([*map(self.tensor, results)])
        self._steps = self.formulas.steps
        self._stream = None if self._gpu is None else launch.stream_getter()
        self.formulas.is_open, self.inputs, self.slots, self._work = False, [], [], []
        self.run = self.bound(self.formulas.values)
        return self

    def bound(self, values: list[Any]) -> Run:
        """`values` are what `formulas` gave for a batch's numbers."""
        return functools.partial(self._run, values[len(self.formulas.given) :])

    def _run(
        self, values: list[Any], arguments: Sequence[Any], packings: Sequence[Any] = _NO_PACKINGS
    ) -> Sequence[Any]:
        gpu, stream = self._gpu, None
        if gpu is not None:
            if gpu != current_gpu():
                with torch.cuda.device(gpu):
                    return self._run(values, arguments, packings)
            if not _thread.has_context:
                _bind_context(self.device)
            stream = self._stream(gpu)  # type: ignore[misc]
        values = [stream, *packings, *arguments, *values]
        empty = empty_on_gpu if self._on_gpu and not dispatch_modes() else self._empty
        for place, layout in self._allocations:
            values[place] = empty(*layout(values))
        for place, function, operands in self._steps:
            values[place] = operands(values) if function is None else function(*operands(values))
        return self._results(values)

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _input(self, x: Any, given: Deferred, numbers: Any) -> Any:
        if not isinstance(x, (Tensor, Buffer)):
            return next(numbers) if type(x) is int else x
        address, shape, strides = x.data_ptr(), tuple(islice(numbers, x.dim())), tuple(islice(numbers, x.dim()))
        if x.device != self.device:
            raise ValueError(f"a kernel's tensors must be on one device, got {self.device} and {x.device}")
        if not address and isinstance(x, Tensor) and not x.is_meta and all(shape):
            raise ValueError(f"a tensor of shape {shape} has no memory: it was freed, or never had any")
        return self._new_slot(shape, strides, x.dtype, address % 16, lambda: given)

    def _new_slot(
        self, shape: Sequence[int], strides: Any, dtype: torch.dtype, alignment: int, make: Any, allocated: Any = None
    ) -> Buffer:
        tensor = functools.cache(make)
        address = functools.cache(lambda: self.formulas.defer(Tensor.data_ptr, tensor()))
        self.slots.append(_Slot(alignment, tensor, address, allocated))
        return Buffer(self, len(self.slots) - 1, shape, strides, dtype)


def _view(x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], skipped: int, dtype: torch.dtype) -> Tensor:
    x = reinterpret(x, shape, strides, skipped)
    return x if x.dtype is dtype else x.view(dtype)
