"""Installs a vendor's stand-in, and lends its backend to the CPU platform."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch

from anyattn.backends import registry
from anyattn.backends.base import import_failure
from anyattn.dispatch import cache
from anyattn.platforms import cpu
from tests.stand_ins import ascend, flash

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins replace parts of torch.cuda")


def install_module(patch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=ModuleSpec(name, None), __path__=[])
    patch.setitem(sys.modules, name, module)
    import_failure.cache_clear()
    return module


@contextlib.contextmanager
def serving(name, capability=(9, 0)):
    """Yields the MonkeyPatch, for further changes that end with it."""
    with contextlib.ExitStack() as undo:
        undo.callback(import_failure.cache_clear)
        undo.callback(cache.clear)
        undo.callback(flash.calls.clear)
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        patch.setitem(vars(cpu.platform), "backends", (registry.backends()[name], registry.backends()["reference"]))
        cache.clear()
        if name == "npu":
            undo.enter_context(ascend.operators())
            if "torch_npu" not in sys.modules:
                install_module(patch, "torch_npu")
        elif name == "flash2":
            install_module(patch, "flash_attn")
            install_module(patch, "flash_attn.flash_attn_interface", **flash.flash2())
        elif name == "flash3":
            undo.enter_context(flash.flash3_operators())
            install_module(patch, "flash_attn_3._C")
        else:
            install_module(patch, "flash_attn.cute.interface", **flash.flash4())
        yield patch
