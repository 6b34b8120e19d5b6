"""The language-model head and its loss, on the rows that need them.

Between the head and the end of `forward`, the model holds a `Logits` in place of a tensor. That follows what heads do
to their logits: a scale, a softcap, a shift, a reshape, cross-entropy. Anything else gets the padded tensor.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anyattn.compat.modules import hook_count, map_nested
from anyattn.core.integers import require
from anyattn.ops.cross_entropy import Labelling, cross_entropy
from anyattn.shims.transformers.calls import running
from anyattn.shims.transformers.unpadding.batch import Batch

IGNORED = -100
CHUNK_ELEMENTS = {"cpu": 2**22}  # of logits at a time: a CPU wants them in cache, and an accelerator few launches
ACCELERATOR_CHUNK_ELEMENTS = 2**29

_TORCH_LOSS = {"cpu"}  # elsewhere ours saves a float32 copy of the logits

Operation = Callable[[Tensor], Tensor]


def before_head(head: nn.Module, args: tuple[Any, ...]) -> Any:
    """A forward pre-hook. It gives the head only the rows that are computed at once."""
    call = None if torch.compiler.is_compiling() else running.call
    if call is None or call.step.unpadding is None or len(args) != 1 or not isinstance(args[0], Tensor):
        return None
    return call.step.unpadding.before_head(head, args[0])


def after_head(head: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    call = None if torch.compiler.is_compiling() else running.call
    return None if call is None or call.step.unpadding is None else call.step.unpadding.after_head(head, output)


class Source:
    """A head and its padded input. With `labelled`, the loss is computed in chunks, on those rows alone."""

    def __init__(self, head: nn.Module, states: Tensor, real: Batch | None, labelled: Batch | None) -> None:
        self.head, self.states, self.real, self.labelled = head, states, real, labelled
        # Sharding hooks communicate on each call, and ranks would differ in their number of chunks.
        self.deferred = labelled is not None and not (
            dist.is_available() and dist.is_initialized() and hook_count(head) > 2
        )
        self.needs_grad = torch.is_grad_enabled()

    def first_rows(self) -> Tensor:
        """What the model's own call of the head gets. One row is enough to learn the logits' width and dtype."""
        if self.deferred:
            return self.states[:1, :1]
        rows = self.labelled or self.real
        assert rows is not None
        return rows.flatten(self.states, 0)

    def call_head(self, rows: Tensor) -> Tensor:
        call, running.call = running.call, None  # so that our hooks let it through
        try:
            return self.head(rows)
        finally:
            running.call = call

    def chunks(self, width: int) -> tuple[tuple[Tensor, ...], Operation]:
        """The labelled rows in pieces `[1, n, D]`, and the head to apply to each."""
        assert self.labelled is not None
        size = max(CHUNK_ELEMENTS.get(self.states.device.type, ACCELERATOR_CHUNK_ELEMENTS) // width, 128)
        pieces = self.labelled.flatten(self.states, 0).tensor_split(-(-self.labelled.total // size), 1)
        head = self.head
        if len(pieces) <= 2 or type(head) is not nn.Linear or hook_count(head) > 2 or "forward" in vars(head):
            return pieces, self.call_head
        # Through a float32 copy, the pieces' gradients add up in float32.
        weight: Tensor = head.weight
        bias: Tensor | None = head.bias
        dtype = weight.dtype
        if weight.requires_grad and dtype.itemsize < 4:
            weight, bias = weight.float(), None if bias is None else bias.float()
        return pieces, lambda rows: F.linear(rows, weight.to(dtype), None if bias is None else bias.to(dtype))


class Logits:
    """Stands for the head's padded output, after `per_row` operations on its values and `moves` of its rows."""

    def __init__(self, source: Source, first: Tensor) -> None:
        self._source, self._first = source, first
        self._per_row: tuple[Operation, ...] = ()
        self._moves: tuple[Operation, ...] = ()  # each acts on any tensor `[B, S, n]`, and keeps the last axis
        self._upcast: torch.dtype | None = None  # put off, since cross-entropy works in float32 anyway
        self._places = torch.empty((*source.states.shape[:2], 0), device="meta")
        self._dense: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self._places.shape[:-1] + self._first.shape[-1:]

    @property
    def dtype(self) -> torch.dtype:
        return self._upcast or self._first.dtype

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def ndim(self) -> int:
        return self._places.dim()

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Logits":
        return self

    def float(self) -> "Logits":
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        target = self._first.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if target.device == self.device and torch.promote_types(self.dtype, target.dtype) == target.dtype:
            return self._with(_upcast=target.dtype)
        return self._on_rows(lambda x: x.to(target))

    def tanh(self) -> "Logits":
        return self._on_rows(torch.tanh)

    def reshape(self, *shape: Any) -> Any:
        sizes = torch.empty((), device="meta").expand(self.shape).reshape(*shape).shape
        if len(sizes) < 2 or sizes[-1] != self.shape[-1]:
            return self.dense().reshape(sizes)
        return self._moved(lambda x: x.reshape(*sizes[:-1], x.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice) or part is Ellipsis for part in parts):
            return self.dense()[index]
        at = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
        rest = parts[at + 1 :]
        *leading, last = parts[:at] + [slice(None)] * (self.ndim - at - len(rest)) + rest
        moved = self._moved(lambda x: x[tuple(leading)])
        return moved if last == slice(None) else moved._on_rows(lambda x: x[..., last])

    def _arithmetic(self, function: Any, other: Any) -> Any:
        same_for_each_row = isinstance(other, (int, float)) or (
            isinstance(other, Tensor) and other.dim() <= 2 and other.numel() in (1, *other.shape[-1:])
        )
        if not same_for_each_row:
            return function(self.dense(), other.dense() if isinstance(other, Logits) else other)
        return self._on_rows(lambda x: function(x, other))

    def _with(self, **changes: Any) -> "Logits":
        changed = object.__new__(Logits)
        vars(changed).update(vars(self), _dense=None, **changes)
        return changed

    def _moved(self, move: Operation) -> "Logits":
        return self._with(_moves=(*self._moves, move), _places=move(self._places))

    def _on_rows(self, operation: Operation) -> "Logits":
        dtype = self.dtype

        def step(x: Tensor) -> Tensor:
            return operation(x.to(dtype))

        return self._with(_per_row=(*self._per_row, step), _first=step(self._first), _upcast=None)

    def dense(self) -> Tensor:
        """The tensor that this stands for."""
        source = self._source
        if source.needs_grad and not torch.is_grad_enabled() and self._first.requires_grad:
            raise RuntimeError("this model's loss reads its logits in a way that unpad_model cannot follow")
        if self._dense is None:
            values, real = self._first, source.real
            if source.labelled is not None:
                rows = source.states if real is None else real.flatten(source.states, 0)
                values = _apply(self._per_row, source.call_head(rows))
            values = values.to(self.dtype)
            self._dense = _apply(self._moves, values if real is None else real.restore(values, 0))
        return self._dense

    def _cross_entropy(
        self, target: Tensor, weight: Any = None, ignore_index: int = IGNORED, reduction: str = "mean", **others: Any
    ) -> Tensor | None:
        """None if the options, or the target's form, need the tensor."""
        usual = weight is None and ignore_index == IGNORED and reduction in ("mean", "sum") and not any(others.values())
        if not usual or self.ndim != 2 or target.shape != self.shape[:1] or target.is_floating_point():
            return None
        source = self._source
        rows = source.labelled or source.real
        assert rows is not None
        # Each target goes to the padded position whose logits it meets, and from there to that position's row.
        count = rows.shape[0] * rows.shape[1]
        places = _apply(self._moves, torch.arange(count, device=target.device).view(*rows.shape, 1)).flatten()
        labels = rows.flatten(target.new_full((count,), IGNORED).scatter(0, places, target).view(rows.shape), 0)[0]
        if source.deferred:
            pieces, head = source.chunks(self.shape[-1])

            def loss_of(piece: Tensor, piece_labels: Tensor) -> Tensor:
                return _summed_loss(_apply(self._per_row, head(piece)), piece_labels)

            *early, last = zip(pieces, labels.tensor_split(len(pieces)))
            # `F.linear_cross_entropy` is no faster on a CPU, returns a 16-bit sum, and takes no softcap.
            # The last piece's backward runs first, so it alone may keep its logits.
            losses = [checkpoint(loss_of, *piece, use_reentrant=False) for piece in early]
            total = sum(losses, loss_of(*last))
        else:
            total = _summed_loss(self._first, labels)
        total = total / (target != IGNORED).sum() if reduction == "mean" else total
        return total if torch.is_autocast_enabled(self.device.type) else total.to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and len(args) == 2 and isinstance(args[0], Logits):
            if (loss := args[0]._cross_entropy(args[1], **kwargs)) is not None:
                return loss
        elif function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = map_nested(Logits, Logits.dense, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_"):  # it edits the tensor, so nothing may be derived from the rows any more
            return getattr(self._become_dense(), name)
        return getattr(self.dense(), name)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._become_dense()[index] = value

    def _become_dense(self) -> Tensor:
        whole = Batch(torch.ones((1, self.shape[:-1].numel()), dtype=torch.bool), self.device, exact=True)
        dense, sizes = self.dense().contiguous(), self.shape[:-1]
        first = dense.view(1, -1, dense.shape[-1])
        self.__init__(Source(self._source.head, first, whole, None), first)  # type: ignore[misc]
        vars(self).update(vars(self._moved(lambda x: x.reshape(*sizes, x.shape[-1]))), _dense=dense)
        return dense


def _binary(function: Any, reflected: bool) -> Callable[[Logits, Any], Any]:
    return lambda logits, other: logits._arithmetic((lambda x, y: function(y, x)) if reflected else function, other)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda logits, *others: getattr(logits.dense(), name)(*map_nested(Logits, Logits.dense, others))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    setattr(Logits, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
    setattr(Logits, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "matmul", "len", "iter"):  # `__getattr__` misses these
    setattr(Logits, f"__{_name}__", _on_dense(f"__{_name}__"))


def _apply(operations: tuple[Operation, ...], x: Tensor) -> Tensor:
    return functools.reduce(lambda value, operation: operation(value), operations, x)


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """logits: `[1, N, V]`, labels: `[N]` -> a scalar of at least float32."""
    logits = logits.squeeze(0)
    labels = labels.to(logits.device)
    if running.probe is not None or logits.device.type in _TORCH_LOSS:
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction="sum")
    require((labels == IGNORED) | ((labels >= 0) & (labels < logits.shape[1])), "a label is outside the vocabulary")
    return cross_entropy(logits, labels, None, Labelling(1.0, 1.0, 0.0, IGNORED, 0), 0.0, False, None)[0].sum()
