"""A plan is data: the buffers that a pass allocates, and the launches that it makes, with their constants bound.

A launcher fills one in, once for each signature. It is given a `Buffer` for each tensor, declares more with
`new_empty`, and calls `plan_of(x).launch`. `run` then only allocates, fills in addresses, and launches.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import dispatch_modes
from anyattn.compat.scopes import without_dispatch_modes
from anyattn.compat.tensors import current_gpu, empty_on_gpu, reinterpret
from anyattn.core.signature import CONSTANTS
from anyattn.kernels import launch
from anyattn.kernels.buffer import Buffer, contiguous_strides
from anyattn.kernels.launch import Grid, Variant

Step = Callable[[list[Any], list[int], Any], object]  # given each slot's tensor and address, and the stream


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


class Plan:
    """Its memory is a list of slots: the inputs, what a batch shares, and what each run allocates. It holds no tensor.

    Attributes:
        inputs: the arguments that it was made for, with buffers in place of the tensors.
        rehearses: whether it is the first of its class, and so also compiles the launches whose grid is empty. A
            launcher makes one of those for each kernel that other lengths would need.
        variants: the kernels that it compiles.
        launched: the names of those that it runs, in order.
    """

    def __init__(self, arguments: Sequence[Any], rehearses: bool = True) -> None:
        """The first argument is a tensor. Runs must bring arguments of the same `core.signature`."""
        self.device, self.rehearses = arguments[0].device, rehearses
        self.alignments: list[int] = []
        self.variants: list[Variant] = []
        self.launched: list[str] = []
        self._gpu, self._on_gpu = launch.gpu_index(self.device), self.device.type == "cuda"
        self._allocations: list[tuple[int, tuple[int, ...], tuple[int, ...], torch.dtype]] = []
        self._shared: list[tuple[int, Callable[..., Tensor]]] = []
        self._work: list[Callable[[], Step]] = []
        self._lock = threading.Lock()  # a run writes its addresses into the steps
        self.inputs = [self._input(x) for x in arguments]

    def empty(self, shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        buffer = self._new_slot(torch.Size(shape), strides, dtype, 0)
        self._allocations.append((buffer.slot, tuple(shape), strides, dtype))
        return buffer

    def shared(
        self, fetch: Callable[..., Tensor], shape: Sequence[int], dtype: torch.dtype, aligned: bool = True
    ) -> Any:
        """A contiguous tensor of the batch's, such as its work list. Each run gets it from `fetch(*packings)`."""
        buffer = self._new_slot(torch.Size(shape), contiguous_strides(shape), dtype, 0 if aligned else dtype.itemsize)
        self._shared.append((buffer.slot, fetch))
        return buffer

    def launch(self, kernel: Any, grid: Grid, **arguments: Any) -> None:
        """Adds a launch, whose arguments are as `launch.variant` describes them."""
        if 0 in grid and not self.rehearses:
            return
        variant, values = launch.variant(kernel, self.device, arguments)
        self.variants.append(variant)
        if 0 not in grid:
            self.launched.append(variant.name.lstrip("_"))
            self._work.append(lambda: variant.bind(grid, values))

    def rehearse(self, launcher: Callable[..., object], *arguments: Any) -> None:
        """Compiles the kernels of a launcher that other lengths would take. Nothing of it is allocated or run."""
        if self.rehearses:
            lists: tuple[list[Any], ...] = self._allocations, self._shared, self._work, self.launched
            lengths = [len(listed) for listed in lists]
            launcher(*arguments)
            for listed, length in zip(lists, lengths):
                del listed[length:]

    def apply(self, function: Callable[..., object], *buffers: Any) -> None:
        """Adds `function(*tensors)`: torch operations that write their results into the first of them."""
        getters = [self.getter(x) for x in buffers]
        self._work.append(lambda: lambda tensors, addresses, stream: function(*[get(tensors) for get in getters]))

    def summed(self, x: Any, axes: int | tuple[int, ...], like: Any) -> Any:
        """A new buffer shaped and typed as `like`: x, summed over these axes in its own precision."""
        total = like.new_empty(like.shape)
        self.apply(lambda total, x: total.copy_(x.sum(axes)), total, x)
        return total

    def getter(self, x: Buffer) -> Callable[[list[Any]], Tensor]:
        """What makes a buffer's tensor from those of the slots."""
        slot, shape, strides, dtype, skipped = x.slot, tuple(x.shape), x.strides, x.dtype, x.offset // x.dtype.itemsize
        return lambda tensors: _typed(reinterpret(tensors[slot], shape, strides, skipped), dtype)

    def load(self, results: Sequence[Any]) -> "Plan":
        """Ends the plan, and compiles what it lacks. A run returns these buffers; None stays None."""
        for variant in self.variants:
            variant.load()
        self._steps = [] if self.device.type == "meta" else [bind() for bind in self._work]
        self._results, self._views = [-1 if x is None else x.slot for x in results], []
        whole = {slot: (shape, strides, dtype) for slot, shape, strides, dtype in self._allocations}
        for at, x in enumerate(results):
            if x is not None and (x.offset or whole.get(x.slot) != (x.shape, x.strides, x.dtype)):
                self._views.append((at, self.getter(x)))
        self._vacant = [None] * (len(self.alignments) - len(self.inputs) + 1)  # the last stands for None
        self._stream = None if self._gpu is None else launch.stream_getter()
        self.inputs, self._work = [], []
        return self

    def run(self, arguments: Sequence[Any], packings: Sequence[Any] = ()) -> list[Any]:
        gpu, stream = self._gpu, None
        if gpu is not None:
            if gpu != current_gpu():
                with torch.cuda.device(gpu):
                    return self.run(arguments, packings)
            if not _thread.has_context:
                _bind_context(self.device)
            stream = self._stream(gpu)  # type: ignore[misc]
        tensors: list[Any] = [*arguments, *self._vacant]
        for slot, fetch in self._shared:
            tensors[slot] = fetch(*packings)
        empty = empty_on_gpu if self._on_gpu and not dispatch_modes() else self._empty
        for slot, shape, strides, dtype in self._allocations:
            tensors[slot] = empty(shape, strides, dtype)
        addresses = [0 if type(x) in CONSTANTS else x.data_ptr() for x in tensors]
        with self._lock:
            for step in self._steps:
                step(tensors, addresses, stream)
        results = [tensors[slot] for slot in self._results]
        for at, get in self._views:
            results[at] = get(tensors)
        return results

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _input(self, x: Any) -> Any:
        if not isinstance(x, (Tensor, Buffer)):
            self.alignments.append(0)
            return x
        address = x.data_ptr()
        if x.device != self.device:
            raise ValueError(f"a kernel's tensors must be on one device, got {self.device} and {x.device}")
        if not address and isinstance(x, Tensor) and x.numel() and not x.is_meta:
            raise ValueError(f"a tensor of shape {tuple(x.shape)} has no memory: it was freed, or never had any")
        return self._new_slot(x.shape, x.stride(), x.dtype, address % 16)

    def _new_slot(self, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, alignment: int) -> Buffer:
        self.alignments.append(alignment)
        return Buffer(self, len(self.alignments) - 1, shape, strides, dtype)


def _typed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.view(dtype)
