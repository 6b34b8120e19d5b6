"""A GPU driver for CPU tensors, under Triton's own NVIDIA launcher. Like the real one, it is given only addresses."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.nvidia import driver as nvidia

from anyattn.compat.triton_launcher import Address
from anyattn.kernels import launch
from anyattn.kernels.common import checks, rows, tiles

_ENDLESS = 2**34  # bytes; the stand-in for Gluon touches only those that a kernel does
_NOWHERE = ctypes.create_string_buffer(16)


def _is_gluon(kernel):
    return type(kernel).__name__.startswith("Gluon")


def _tensor_at(address, like):
    address = address if isinstance(address, int) else address.data_ptr()
    assert address % 16 == 0 or not like.aligned, "the kernel was compiled for another alignment"
    memory = (ctypes.c_char * (_ENDLESS if like.gluon else like.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory if address else _NOWHERE, dtype=like.dtype)


def _form(x, gluon):
    """All that a compiled kernel knows of an argument."""
    if isinstance(x, Address):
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
        assert isinstance(x, tuple)
        fields = iter(x)
        return form._make([_decoded(field, fields) for field in form])
    if not hasattr(form, "block_shape"):
        return _tensor_at(x, form)
    address, swizzle, size, element, box, shape, strides, padding = x
    assert (swizzle, size, element, box, padding) == (3, form.base.dtype.itemsize, 10, form.block_shape, 0)
    assert [next(given) for _ in range(2 * len(box))] == [*shape, *strides]
    return form.kind(_tensor_at(address, form.base), shape, strides, box, *form.rest)


class _Start:
    """Triton's C launcher, whose parameters changed in 3.7."""

    def __init__(self, state, variant, forms):
        self.state, self.variant, self.forms = state, variant, forms

    def __call__(self, x, y, z, *given):
        head, hooks = (self.state.stream, "function", "cooperative", "dependent"), ("metadata", None, None, None)
        if launch.TRITON_VERSION == (3, 6):
            assert given[:10] == (*head, None, None, *hooks)
            given = iter(given[10:])
        else:
            assert given[:-1] == (*head, *hooks, None, None, "annotations", "signature")
            given = iter(given[-1])
        kernel = self.variant.kernel
        with _disable_current_modes():
            arguments = [_decoded(form, given) for form in self.forms]
            arguments = [None if known is None else x for x, known in zip(arguments, self.variant.examples)]
            assert len(list(given)) == len(kernel.arg_names) - len(arguments)
            self.state.launched.append(self.variant.name)
            if _is_gluon(kernel):
                from tests.stand_ins import gluon

                return gluon.interpret(kernel, (x,), arguments, self.variant.constants)
            launch.interpret(kernel, (x, y, z), arguments, self.variant.constants)


def install(patch, bare=True):
    """Returns the driver's state. Unless `bare`, the launcher is one that anyattn does not know the inside of.

    `state.failures` maps a kernel's name to what loading it raises.
    """
    state = SimpleNamespace(stream=0, launched=[], compiled=[], failures={})

    def compile_kernel(variant):
        state.compiled.append(variant)
        forms = [_form(x, _is_gluon(variant.kernel)) for x in variant.examples]
        signature = {at: "tensordesc" if hasattr(form, "block_shape") else "other" for at, form in enumerate(forms)}
        signature |= {len(forms) + at: "constexpr" for at in range(len(variant.rest))}
        maps = [
            {"swizzle": 3, "elem_size": form.base.dtype.itemsize, "elem_type": 8, "block_size": form.block_shape}
            | {"fp4_padded": False}
            for form in forms
            if hasattr(form, "block_shape")
        ]
        run = object.__new__(nvidia.CudaLauncher if bare else type("Other", (nvidia.CudaLauncher,), {}))
        run.launch = nvidia.wrap_handle_tensordesc(_Start(state, variant, forms), signature, maps)
        run.launch_cooperative_grid, run.launch_pdl = "cooperative", "dependent"
        run.global_scratch_size = run.global_scratch_align = run.profile_scratch_size = run.profile_scratch_align = 0
        if launch.TRITON_VERSION > (3, 6):
            run.arg_annotations, run.kernel_signature, run.gsan_enabled = "annotations", "signature", False
        metadata = SimpleNamespace(tensordesc_meta=maps)
        compiled = SimpleNamespace(run=run, function=None, packed_metadata="metadata", metadata=metadata)

        def load():
            if variant.name in state.failures:
                raise state.failures[variant.name]
            compiled.function = "function"

        compiled._init_handles = load
        return compiled

    encoder = "fill_tma_descriptor" if launch.TRITON_VERSION == (3, 6) else "fill_tma_descriptor_tiled"
    utils = SimpleNamespace(**{encoder: lambda *given: given})
    patch.setattr(
        triton.runtime.driver, "_active", SimpleNamespace(utils=utils, get_current_stream=lambda _: state.stream)
    )
    patch.setattr(launch, "_variants", {})
    patch.setattr(launch, "rehearsed", set())
    patch.setattr(launch.Variant, "compile", compile_kernel)
    patch.setattr(launch, "is_interpreted", lambda kernel: False)
    patch.setattr(launch, "gpu_index", lambda device: 0)
    cached = (tiles, "_filler"), (rows, "_mover"), (rows, "_scanners"), (checks, "_validator"), (checks, "comparer")
    for module, name in cached:
        patch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))  # they hold variants
    patch.setattr(torch.cuda, "device", contextlib.nullcontext)
    patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    return state
