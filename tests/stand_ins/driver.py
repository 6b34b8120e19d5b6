"""A GPU driver for CPU tensors, under Triton's own NVIDIA launcher. Like the real one, it is given only addresses."""

import contextlib
import ctypes
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.nvidia import driver as nvidia

from anyattn.dispatch import replay
from anyattn.kernels import launch

_ENDLESS = 2**34  # bytes; the stand-in for Gluon touches only those that a kernel does
_NOWHERE = ctypes.create_string_buffer(16)


def _is_gluon(kernel):
    return type(kernel).__name__.startswith("Gluon")


def _tensor_at(address, like):
    address = address if isinstance(address, int) else address.data_ptr()
    assert (address % 16 == 0) == like.aligned, "the kernel was compiled for another alignment"
    memory = (ctypes.c_char * (_ENDLESS if like.gluon else like.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory if address else _NOWHERE, dtype=like.dtype)


def _form(x, gluon):
    """All that a compiled kernel knows of an argument."""
    if isinstance(x, torch.Tensor):
        return SimpleNamespace(dtype=x.dtype, aligned=x.data_ptr() % 16 == 0, gluon=gluon)
    if hasattr(x, "block_shape"):
        rest = [x.layout] if hasattr(x, "layout") else []
        return SimpleNamespace(kind=type(x), base=_form(x.base, gluon), block_shape=x.block_shape, rest=rest)
    return x._make(_form(field, gluon) for field in x) if hasattr(x, "_fields") else None


def _decoded(form, given):
    """Takes one argument from an iterator over those of Triton's C launcher."""
    x = next(given)
    if form is None:
        return x
    if isinstance(form, tuple):
        fields = iter(x)
        return form._make([_decoded(field, fields) for field in form])
    if not hasattr(form, "block_shape"):
        return _tensor_at(x, form)
    address, swizzle, size, element, box, shape, strides, padding = x
    assert (swizzle, size, element, box, padding) == (3, form.base.dtype.itemsize, 10, form.block_shape, 0)
    assert [next(given) for _ in range(2 * len(box))] == [*shape, *strides]
    return form.kind(_tensor_at(address, form.base), shape, strides, box, *form.rest)


class _Start:
    def __init__(self, state, kernel, forms, constants):
        self.state, self.kernel, self.forms, self.constants = state, kernel, forms, constants

    def __call__(self, x, y, z, stream, function, cooperative, dependent, scratch, profile, metadata, *given):
        expected = self.state.stream, "function", "cooperative", "dependent", None, None, "metadata", None, None, None
        assert (stream, function, cooperative, dependent, scratch, profile, metadata, *given[:3]) == expected
        given = iter(given[3:])
        with _disable_current_modes():
            arguments = [_decoded(form, given) for form in self.forms]
            assert len(list(given)) == len(self.kernel.arg_names) - len(arguments)
            self.state.launches += 1
            if not self.state.computes:
                return
            if _is_gluon(self.kernel):
                from tests.stand_ins import gluon

                return gluon.launch(self.kernel, None, (x,), *arguments, **self.constants)
            constants = {name: launch._interpretable(value) for name, value in self.constants.items()}
            self.kernel[x, y, z](*map(launch._interpretable, arguments), **constants)


def install(patch, bare=True):
    """Returns the driver's state. Unless `bare`, the launcher is one that anyattn does not know the inside of."""
    state, runner = SimpleNamespace(stream=0, launches=0, computes=True, failing_loads=0), launch.runner

    def compile_kernel(kernel, arguments, constants):
        forms = [_form(x, _is_gluon(kernel)) for x in arguments]
        signature = {at: "tensordesc" if hasattr(form, "block_shape") else "other" for at, form in enumerate(forms)}
        maps = [
            {"swizzle": 3, "elem_size": form.base.dtype.itemsize, "elem_type": 8, "block_size": form.block_shape}
            | {"fp4_padded": False}
            for form in forms
            if hasattr(form, "block_shape")
        ]
        run = object.__new__(nvidia.CudaLauncher if bare else type("Other", (nvidia.CudaLauncher,), {}))
        run.launch = nvidia.wrap_handle_tensordesc(_Start(state, kernel, forms, constants), signature, maps)
        run.launch_cooperative_grid, run.launch_pdl = "cooperative", "dependent"
        run.global_scratch_size = run.global_scratch_align = run.profile_scratch_size = run.profile_scratch_align = 0
        metadata = SimpleNamespace(tensordesc_meta=maps)
        compiled = SimpleNamespace(run=run, function=None, packed_metadata="metadata", metadata=metadata)

        def load():
            if state.failing_loads:
                state.failing_loads -= 1
                raise RuntimeError("out of memory")
            compiled.function = "function"

        compiled._init_handles = load
        return compiled, tuple(constants.get(name) for name in kernel.arg_names[len(arguments) :])

    utils = SimpleNamespace(fill_tma_descriptor=lambda *given: given)
    patch.setattr(
        triton.runtime.driver, "_active", SimpleNamespace(utils=utils, get_current_stream=lambda _: state.stream)
    )
    patch.setattr(launch, "_runners", {})
    patch.setattr(launch, "_compile", compile_kernel)
    patch.setattr(launch, "is_interpreted", lambda kernel: False)
    patch.setattr(launch, "runner", lambda kernel, _, *rest: runner(kernel, SimpleNamespace(index=0), *rest))
    patch.setattr(replay, "is_current", lambda x: True)
    patch.setattr(torch.cuda, "device", contextlib.nullcontext)
    patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    return state
