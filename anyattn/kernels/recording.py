"""Records a launcher's allocations, torch operations and launches as a function in which only addresses vary."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_aten = torch.ops.aten
_guards: Any = torch._C._dynamo.guards
_EMPTY = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_ZEROS = {_aten.zeros, _aten.zeros_like, _aten.new_zeros}
SCALARS = frozenset((type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format))


class Later(NamedTuple):
    """In a launch's arguments: `function(*arguments)`, called anew for each launch."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Value(NamedTuple):
    """A tensor of the program. It starts `offset` bytes into `root`, which is itself unless it is a view."""

    name: str
    root: str
    offset: int
    tensor: weakref.ref[Tensor]


class _Line(NamedTuple):
    text: str
    reads: set[str]
    makes: Sequence[str] = ()
    optional: bool = False  # it does nothing but make these


class _Unrepeatable(Exception):
    pass


def record(
    function: Callable[[], Any], inputs: Sequence[Tensor], may_hold: bool
) -> tuple[Any, Callable[..., Any] | None]:
    """What `function()` returns, and `program(*inputs)`, which repeats it on other tensors; or None if none can.

    The inputs are distinct objects on one device, which is current whenever the program runs. Later ones must have
    their shapes, strides, dtypes and alignment. The program holds any other tensor that is read, if it `may_hold`.
    """
    recorder = _Recorder(inputs, may_hold)
    # As entering a TorchDispatchMode, which would import Dynamo and set flags that all threads share.
    torch._C._push_on_torch_dispatch_stack(recorder)  # type: ignore[arg-type]
    try:
        results = function()
    finally:
        torch._C._pop_torch_dispatch_stack(None)
    return results, recorder.program(results)


def note_launch(describe: Callable[[], Later | None]) -> None:
    """Adds a launch to this thread's recording, if there is one. Its tensors stand for their addresses."""
    depth = torch._C._len_torch_dispatch_stack()
    if depth and isinstance(recorder := torch._C._get_dispatch_stack_at(depth - 1), _Recorder):
        recorder.attempt(recorder.add_launch, describe())


def forbid() -> None:
    """Keeps this thread's recording, if there is one, from becoming a program."""
    note_launch(lambda: None)


class _Recorder:
    def __init__(self, inputs: Sequence[Tensor], may_hold: bool) -> None:
        self.device, self.may_hold, self.failed = inputs[0].device, may_hold, False
        self.values: dict[int, _Value] = {}
        self.storages: set[int] = set()
        self.constants: list[Any] = []
        self.lines: list[_Line] = []
        self.reads: set[str] = set()  # by the line that is being written
        self.count = 0
        self.parameters = [self._define(x) for x in inputs]

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        results = op(*arguments, **options or {})
        self.attempt(self._add_operation, op, arguments, options or {}, results)
        return results

    def attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        if not self.failed:
            try:
                step(*arguments)
            except _Unrepeatable:
                self.failed = True

    def add_launch(self, launch: Later | None) -> None:
        if launch is None:
            raise _Unrepeatable
        self._write(self._argument(launch) or "")

    def program(self, results: Any) -> Callable[..., Any] | None:
        self.attempt(lambda: self._write(f"return {self._expression(results)}"))
        if self.failed:
            return None
        # From the end: views that only launches read are dropped, and a tensor is let go after its last use.
        body, alive = [self.lines[-1].text], self.lines[-1].reads
        for line in self.lines[-2::-1]:
            if not line.optional or not alive.isdisjoint(line.makes):
                body += [f"del {name}" for name in sorted(line.reads - alive) if name not in self.parameters]
                body.append(line.text)
                alive |= line.reads
        return _compiled(len(self.constants), ", ".join(self.parameters), "\n  ".join(body[::-1]))(*self.constants)

    def _add_operation(self, op: Any, arguments: Any, options: dict[str, Any], results: Any) -> None:
        made = results if isinstance(results, (tuple, list)) else () if results is None else (results,)
        if not all(type(x) is Tensor and x.device == self.device for x in made):
            if any(map(self._varies, (*arguments, *options.values()))):
                raise _Unrepeatable  # the host reads the device's values
            return
        kind = op.overloadpacket
        if kind in _EMPTY or kind in _ZEROS:
            # Inductor's allocator, which skips torch's argument parser and dispatcher.
            allocate = getattr(_guards, f"_empty_strided_{self.device.type}")
            form = tuple(results.shape), results.stride(), results.dtype
            name, zero = self._define(results), ".zero_()" if kind in _ZEROS else ""
            return self._write(f"{name} = {self._constant(allocate)}(*{self._constant(form)}){zero}", [name], True)
        if kind is _aten.as_strided or torch.Tag.dynamic_output_shape in op.tags:
            raise _Unrepeatable
        # By the schema alone, `contiguous` would be a view.
        is_view = op.is_view and all(_storage(x) == _storage(arguments[0]) for x in made)
        if kind is _aten.transpose and is_view and not self._known(results):
            return self._add_view(results, arguments[0])
        given = [*map(self._expression, arguments), *(f"{key}={self._expression(x)}" for key, x in options.items())]
        names = ["_" if self._known(x) else self._define(x, arguments[0] if is_view else None) for x in made]
        targets = ", ".join(names) + ("," if made is results else "") or "_"
        text = f"{targets} = {self._constant(op)}({', '.join(given)})"
        self._write(f"with {self._constant(torch._C._DisableAutocast)}(): {text}", names, is_view)

    def _add_view(self, view: Tensor, viewed: Tensor) -> None:
        source, form = self._expression(viewed), self._constant((tuple(view.shape), view.stride(), 0))
        name = self._define(view, viewed)
        self._write(f"{name} = {self._constant(_guards._reinterpret_tensor)}({source}, *{form})", [name], True)

    def _varies(self, x: Any) -> bool:
        if isinstance(x, Tensor):
            return _storage(x) in self.storages
        return isinstance(x, (tuple, list)) and any(map(self._varies, x))

    def _write(self, text: str, makes: Sequence[str] = (), optional: bool = False) -> None:
        self.lines.append(_Line(text, self.reads, makes, optional))
        self.reads = set()

    def _define(self, x: Tensor, viewed: Tensor | None = None) -> str:
        self.count += 1
        name = root = f"t{self.count}"
        offset = 0
        if viewed is None:
            self.storages.add(_storage(x))
        else:
            source = self._value(viewed)
            root, offset = source.root, source.offset + x.data_ptr() - viewed.data_ptr()
        self.values[id(x)] = _Value(name, root, offset, weakref.ref(x))
        return name

    def _known(self, x: Tensor) -> _Value | None:
        value = self.values.get(id(x))
        return value if value is not None and value.tensor() is x else None

    def _value(self, x: Tensor) -> _Value:
        if known := self._known(x):
            return known
        if not self.may_hold or x.device != self.device or self._varies(x):
            raise _Unrepeatable
        name = self._constant(x)
        value = self.values[id(x)] = _Value(name, name, 0, weakref.ref(x))
        return value

    def _constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def _read(self, name: str) -> str:
        if name[0] == "t":
            self.reads.add(name)
        return name

    def _expression(self, x: Any) -> str:
        """Source that builds an operation's argument, or the results."""
        if type(x) in SCALARS:
            return self._constant(x)
        if isinstance(x, Tensor):
            return self._read(self._value(x).name)
        if not isinstance(x, (tuple, list)):
            raise _Unrepeatable
        items = "".join(f"{self._expression(item)}, " for item in x)
        if hasattr(x, "_fields"):
            return f"{self._constant(tuple.__new__)}({self._constant(type(x))}, ({items}))"
        return f"[{items}]" if isinstance(x, list) else f"({items})"

    def _argument(self, x: Any) -> str | None:
        """Source that builds a launch's argument, or None if it is the same for every launch."""
        if isinstance(x, Tensor):
            if not x.data_ptr():
                return "0"
            value = self._value(x)
            address = f"{self._read(value.root)}.data_ptr()"
            return f"{address} + {self._constant(value.offset)}" if value.offset else address
        if type(x) is Later:
            return f"{self._constant(x.function)}({self._items(x.arguments) or '*' + self._constant(x.arguments)})"
        items = self._items(x) if isinstance(x, tuple) and not SCALARS.issuperset(map(type, x)) else None
        return items and f"({items},)"

    def _items(self, values: tuple[Any, ...]) -> str | None:
        parts, done = [], 0
        for at, x in enumerate(values):
            if type(x) not in SCALARS and (text := self._argument(x)):
                parts += [f"*{self._constant(values[done:at])}", text] if at > done else [text]
                done = at + 1
        if parts and done < len(values):
            parts.append(f"*{self._constant(values[done:])}")
        return ", ".join(parts) or None


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


@functools.lru_cache(maxsize=512)
def _compiled(constants: int, parameters: str, body: str) -> Callable[..., Callable[..., Any]]:
    """No size is in the source, so a batch of new lengths finds it compiled."""
    names = ", ".join(f"c{at}" for at in range(constants))
    scope: dict[str, Any] = {}
    exec(f"def bind({names}):\n def program({parameters}):\n  {body}\n return program", scope)
    return scope["bind"]
