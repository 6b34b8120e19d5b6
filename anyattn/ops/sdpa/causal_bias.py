"""Keeps torch's CausalBias working with a `scaled_dot_product_attention` that was imported by name before a patch.

The class recognises only the current `F.scaled_dot_product_attention`. Any other function reads its storage, which is
garbage. Its module imports the compiler, so the class is mended only once someone else has imported it.
"""

import sys
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch.nn.functional as F

from anyattn.dispatch.sdpa.arguments import CAUSAL_BIAS_MODULE, TORCH_SDPA


def mend(undo: ExitStack) -> None:
    """Until `undo` is closed."""
    if module := sys.modules.get(CAUSAL_BIAS_MODULE):
        _mend_class(module.CausalBias, undo)
    else:
        sys.meta_path.insert(0, finder := _Finder(undo))
        undo.callback(lambda: sys.meta_path.remove(finder) if finder in sys.meta_path else None)


def _mend_class(causal_bias: Any, undo: ExitStack) -> None:
    theirs = vars(causal_bias)["__torch_function__"]

    def torch_function(cls: type, function: Any, *arguments: Any, **options: Any) -> Any:
        current = F.scaled_dot_product_attention if function is TORCH_SDPA else function
        return theirs.__func__(cls, current, *arguments, **options)

    causal_bias.__torch_function__ = classmethod(torch_function)
    undo.callback(setattr, causal_bias, "__torch_function__", theirs)


class _Finder:
    def __init__(self, undo: ExitStack) -> None:
        self.undo = undo

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == CAUSAL_BIAS_MODULE else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_then_mend(module: ModuleType) -> None:
                execute(module)
                _mend_class(module.CausalBias, self.undo)

            spec.loader.exec_module = execute_then_mend
        return spec
