"""Runs Gluon kernels' Python source on the CPU, in float16. Gluon has no interpreter of its own.

Each partition of each program is a thread. One runs at a time, and a seeded scheduler picks the next thread or
pending copy at every barrier, so a missing wait gives NaN or stale data, and a deadlock is an error. Layouts are
ignored: this checks a kernel's logic, and not what the compiler makes of it.
"""

import collections
import functools
import operator
import random
import threading
import types

import numpy as np
import torch
import triton.language as tl

_NO_LAYOUT = types.SimpleNamespace(layout=None)


class Value(np.ndarray):
    type = _NO_LAYOUT
    __iadd__, __isub__, __imul__, __iand__, __ior__ = (
        functools.partialmethod(lambda self, other, apply: apply(self, other), apply=apply)
        for apply in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_)
    )

    def __floordiv__(self, other):
        quotient = np.asarray(self - self % other) // np.asarray(other)
        return value(quotient).astype(np.result_type(self, other))

    def __mod__(self, other):
        assert np.all(other != 0), "division by zero"
        return np.fmod(self, other)

    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else self.astype(dtype)

    def permute(self, *order):
        return self.transpose(*order)

    def split(self):
        return self[..., 0], self[..., 1]


def value(x):
    return np.asarray(x, {int: np.int32, float: np.float32}.get(type(x))).view(Value)


class Pointer:
    __array_ufunc__, type = None, _NO_LAYOUT

    def __init__(self, memory, at):
        self.memory, self.at, self.dtype = memory, at, types.SimpleNamespace(element_ty=memory.dtype)

    @classmethod
    def to_tensor(cls, x):
        return cls(x.new_empty(0).set_(x.untyped_storage()).numpy(), np.int64(x.storage_offset()))

    def __add__(self, offset):
        return Pointer(self.memory, self.at + np.asarray(offset, np.int64))

    def to(self, dtype):
        return Pointer(self.memory.view(dtype), self.at * self.memory.itemsize // np.dtype(dtype).itemsize)

    def _selected(self, mask, *others):
        at, mask, *others = np.broadcast_arrays(self.at, mask, *others)
        assert ((at[mask] >= 0) & (at[mask] < len(self.memory))).all(), "an access is out of bounds"
        return at[mask], mask, *others

    def load(self, mask=True, other=0, cache_modifier=None):
        at, mask = self._selected(mask)
        loaded = np.full(mask.shape, other, self.memory.dtype)
        loaded[mask] = self.memory[at]
        return value(loaded)

    def store(self, x, mask=True, cache_modifier=None):
        at, mask, x = self._selected(mask, x)
        self.memory[at] = x[mask]

    def add(self, x, mask=True, sem=None):
        before = self.load(mask)
        self.store(before + x, mask)
        return before


class Buffer:
    def __init__(self, data):
        self.data, self.shape, self.dtype, self.layout = data, data.shape, data.dtype, None

    def index(self, index):
        assert 0 <= index < len(self.data)
        return Buffer(self.data[int(index)])

    def slice(self, start, length, dim=0):
        return Buffer(self.data[(slice(None),) * dim + (slice(start, start + length),)])

    def permute(self, order):
        return Buffer(self.data.transpose(order))

    def load(self, layout):
        return value(self.data.copy())

    def store(self, x):
        assert x.shape == self.shape and x.dtype == self.dtype
        self.data[...] = x

    def view(self, dtype, shape, layout):
        if dtype == np.int32:  # by lines: the hardware keeps panels of 64 columns one after another
            rows = len(self.data)
            panels = self.data.view(dtype).reshape(rows, -1, 32)
            return types.SimpleNamespace(index=lambda line: Buffer(panels[int(line) % rows, int(line) // rows]))
        return Buffer(self.data.reshape(-1).view(dtype).reshape(shape))


def _allocate(dtype, shape, layout):
    if dtype == np.int64:
        return Buffer(np.full(shape, None))
    return Buffer(np.full(shape, -(2**30) if dtype == np.int32 else np.nan, dtype))


class Descriptor:
    def __init__(self, given):
        self.given, self.base, self.shape = given, Pointer.to_tensor(given.base), given.shape
        self.block_shape, self.dtype, self.layout = given.block_shape, self.base.memory.dtype, None
        self.block_type = types.SimpleNamespace(nbytes=int(np.prod(given.block_shape)) * self.dtype.itemsize)

    def box(self, corner):
        """Its elements, and which of them are inside the tensor. Addresses wrap around, as the hardware's do."""
        corner, strides = [int(x) for x in corner], self.given.strides
        start = (sum(map(operator.mul, corner, strides)) + 2**61) % 2**62 - 2**61
        axes = np.ix_(*map(np.arange, self.block_shape))
        inside = [(a + x >= 0) & (a + x < size) for a, x, size in zip(axes, corner, self.given.shape)]
        return self.base + (start + sum(map(operator.mul, axes, strides))), functools.reduce(operator.and_, inside)


class Barrier:
    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0

    def update(self, arrivals, change):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + change
        assert self.missing >= 0, "a barrier has too many arrivals"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase ^ 1


class Matmul:
    def __init__(self, a, b, total):
        self.operands, self.total, self.result = (a, b), total, None
        self.at_issue = self._read()

    def _read(self):
        return [np.array(x.data if isinstance(x, Buffer) else x, np.float32) for x in self.operands]

    def finish(self):
        a, b = self._read()
        assert all(np.array_equal(*pair, equal_nan=True) for pair in zip((a, b), self.at_issue)), "an operand changed"
        self.result = value(a @ b + (self.total.result if isinstance(self.total, Matmul) else self.total))


class Machine:
    def __init__(self, programs, seed):
        self.programs, self.random, self.own = programs, random.Random(seed), threading.local()
        self.waiting, self.paused, self.errors = [], threading.Semaphore(0), []
        self.scopes, self.numbered = {}, collections.defaultdict(lambda: [0, 0])

    def run(self, kernel, arguments):
        for program in range(self.programs):
            self._spawn(program, functools.partial(self._translate(kernel), **arguments))
        while self.waiting and not self.errors:
            ready = [item for item in self.waiting if item[0]()]
            assert ready, "deadlock"
            # Some go slowly throughout, so that the others get as far ahead as they can.
            item = self.random.choices(ready, [pace for _, _, pace in ready])[0]
            self.waiting.remove(item)
            item[1]()
        if self.errors:
            raise self.errors[0]

    def _resume(self, turn):
        turn.release()
        self.paused.acquire()

    def _spawn(self, program, function, warps=4):
        turn, pace = threading.Semaphore(0), self.random.choice([1, 10, 100])

        def body():
            turn.acquire()
            vars(self.own).update(program=program, warps=warps, turn=turn, pace=pace, matmuls=[], seen=None)
            self.own.copies, self.own.issued = [], []
            try:
                with np.errstate(all="ignore"):
                    function()
                assert not self.own.copies and not self.own.matmuls, "a partition ends with work under way"
            except Exception as error:
                self.errors.append(error)
            self.paused.release()

        threading.Thread(target=body, daemon=True).start()
        self.waiting.append((lambda: True, lambda: self._resume(turn), pace))

    def _until(self, condition):
        if condition() and self.random.random() < 0.8:  # changing threads is slow on a busy machine
            return
        turn = self.own.turn
        self.waiting.append((condition, lambda: self._resume(turn), self.own.pace))
        self.paused.release()
        turn.acquire()

    def _later(self, action):
        self.waiting.append((lambda: True, action, self.random.choice([1, 100])))

    def _specialize(self, partitions, warps, registers):
        for (function, arguments), count in zip(partitions, [4, *warps]):
            self._spawn(self.own.program, functools.partial(function, *arguments), count)

    def _arrive_at(self, number, threads):
        """Gives the barrier, as its arrivals and completions, and the latter before this arrival."""
        assert number < 16
        barrier = self.numbered[self.own.program, int(number)]
        barrier[0], before = barrier[0] + 32 * self.own.warps, barrier[1]
        assert barrier[0] <= threads, "a numbered barrier has too many arrivals"
        if barrier[0] == threads:
            barrier[:] = 0, before + 1
        return barrier, before

    def _meet_at(self, number, threads):
        barrier, before = self._arrive_at(number, threads)
        self.own.seen = None
        self._until(lambda: barrier[1] > before)

    def _copy_in(self, descriptor, corner, barrier, buffer):
        def arrive():
            elements, inside = descriptor.box(corner)
            buffer.store(elements.load(inside))
            barrier.data[0].update(0, -descriptor.block_type.nbytes)

        buffer.data[...] = np.nan
        self._later(arrive)

    def _copy_out(self, write, descriptor, corner, buffer):
        elements, inside = descriptor.box(corner)
        copies = self.own.copies
        copies.append(buffer)
        self.own.issued.append(buffer)
        self._later(lambda: (write(elements, buffer.data, inside), copies.remove(buffer)))

    def _store_wait(self, pending):
        copies = self.own.copies
        earlier = self.own.issued[: max(len(self.own.issued) - pending, 0)]
        self._until(lambda: not any(copy in earlier for copy in copies))

    def _multiply(self, a, b, total, use_acc=True, is_async=True):
        self.own.matmuls.append(Matmul(a, b, total if use_acc else 0))
        return self.own.matmuls[-1]

    def _wait_matmuls(self, pending, deps):
        self._until(lambda: True)
        while len(self.own.matmuls) > pending:
            self.own.matmuls.pop(0).finish()
        results = [x.result if isinstance(x, Matmul) else x for x in deps]
        assert all(x is not None for x in results), "a matmul is used while it runs"
        return results[0] if len(results) == 1 else tuple(results)

    def _observe(self, counter):
        """Looking again and again is waiting for a change."""
        seen = self.own.seen
        self._until(lambda: (int(counter.at), int(counter.load())) != seen)
        self.own.seen = int(counter.at), int(counter.load())
        return counter.load()

    def _wait(self, barrier, phase):
        self.own.seen = None
        self._until(lambda: barrier.data[0].phase != phase)

    @functools.cached_property
    def _library(self):
        def nothing(*arguments, **options):
            return None

        def lifted(function):
            return lambda *arguments: value(
                function(*(x if isinstance(x, np.ndarray) else value(x) for x in arguments))
            )

        language = types.SimpleNamespace(
            **{name: getattr(np, name) for name in ("int16", "int32", "int64", "uint32", "float32")},
            **{name: lifted(getattr(np, name)) for name in ("where", "minimum", "exp2", "abs")},
            **dict.fromkeys(("BlockedLayout", "SliceLayout", "DotOperandLayout", "num_warps"), nothing),
            join=lambda a, b: value(np.stack((a, b), -1)),
            fma=lambda a, b, c: value(
                np.asarray(np.float64(a) * np.float64(np.float32(b)) + np.float64(c), np.float32)
            ),
            int1=np.bool_,
            shared_memory_descriptor=Buffer,
            maximum=lifted(np.fmax),
            min=lambda x, axis: value(np.min(x, axis)),
            max=lambda x, axis: value(np.fmax.reduce(x, axis)),
            sum=lambda x, axis: value(np.sum(x, axis, x.dtype)),
            to_tensor=value,
            cast=Value.to,
            cdiv=lambda a, b: (a + b - 1) // b,
            arange=lambda start, end, layout=None: value(np.arange(start, end, dtype=np.int32)),
            full=lambda shape, x, dtype, layout: value(np.full(shape, x, dtype)),
            zeros=lambda shape, dtype, layout: value(np.zeros(shape, dtype)),
            zeros_like=np.zeros_like,
            convert_layout=lambda x, layout, assert_trivial=False: x,
            constexpr=lambda x: x,
            pointer_type=lambda dtype: dtype,
            static_range=range,
            load=Pointer.load,
            store=Pointer.store,
            atomic_add=Pointer.add,
            program_id=lambda axis: value(self.own.program),
            num_programs=lambda axis: value(self.programs),
            allocate_shared_memory=_allocate,
            warp_specialize=self._specialize,
        )
        mbarrier = types.SimpleNamespace(
            MBarrierLayout=nothing,
            init=lambda barrier, count: barrier.data.fill(Barrier(count)),
            expect=lambda barrier, size, pred=True: barrier.data[0].update(int(pred), size * int(pred)),
            arrive=lambda barrier, pred=True: barrier.data[0].update(int(pred), 0),
            wait=self._wait,
        )
        return {
            "gl": language,
            "tl": language,
            "mbarrier": mbarrier,
            "tma": types.SimpleNamespace(store_wait=self._store_wait, tensor_descriptor=Descriptor),
            "range": lambda *bounds: map(value, range(*map(int, bounds))),
            **dict.fromkeys(
                ("fence_async_shared", "sync_warps", "settle", "prefetch", "layout", "_line_layout"), nothing
            ),
            "warpgroup_mma": self._multiply,
            "warpgroup_mma_wait": self._wait_matmuls,
            "copy_in": self._copy_in,
            "copy_out": functools.partial(self._copy_out, Pointer.store),
            "add_out": functools.partial(self._copy_out, Pointer.add),
            "add_vectors": Pointer.add,
            "publish": lambda pointers, words: self._later(lambda: pointers.store(words.astype(np.int32))),
            "collect": lambda pointers: (self._until(lambda: pointers.load().all()), pointers.load())[1],
            "discard": lambda lines: (Pointer(lines.memory, lines.at[:, None]) + np.arange(32)).store(np.nan),
            "view": Buffer.view,
            "arrive_at": self._arrive_at,
            "meet_at": self._meet_at,
            "if_kept": lambda x, rows, columns, least, other=0: value(np.where(rows * columns >= least, x, other)),
            "tanh": np.tanh,
            "log2": np.log2,
            "observe": self._observe,
            "count_when_written": lambda counter: (self._store_wait(0), counter.add(1)),
        }

    def _scope(self, names):
        if names["__name__"] not in self.scopes:
            scope = self.scopes[names["__name__"]] = {}
            scope.update({name: self._translate(x) for name, x in names.items()} | self._library)
        return self.scopes[names["__name__"]]

    def _translate(self, x):
        if isinstance(x, tl.constexpr):
            return x.value
        if isinstance(x, types.ModuleType) and x.__name__.startswith("anyattn."):
            return type("Module", (), {"__getattr__": lambda _, name: self._scope(vars(x))[name]})()
        if isinstance(source := getattr(x, "fn", None), types.FunctionType):
            return types.FunctionType(source.__code__, self._scope(source.__globals__), None, source.__defaults__)
        return x


def _argument(x, integer=np.int32):
    if isinstance(x, torch.Tensor):
        return Pointer.to_tensor(x)
    if hasattr(x, "_fields"):
        return x._make(item if name.isupper() else _argument(item, np.int64) for name, item in x._asdict().items())
    if hasattr(x, "block_shape"):
        return Descriptor(x)
    return x if x is None else value(integer(x) if isinstance(x, int) else x)


def interpret(kernel, grid, values, constants):
    """As `anyattn.kernels.launch.interpret`. The order of events follows torch's seed."""
    named = dict(zip(kernel.arg_names, values)) | {name: x for name, x in constants.items() if name in kernel.arg_names}
    named = {name: x if name.isupper() or name == "spec" else _argument(x) for name, x in named.items()}
    Machine(grid[0], torch.randint(2**31, ()).item()).run(kernel, named)
