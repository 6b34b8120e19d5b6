"""Imports torch so that a torch-npu without its toolkit, which makes `import torch` raise, breaks nothing.

It can only help where anyattn is imported first, as under the `anyattn` command.
"""

import contextlib
import importlib
import importlib.util
import os
import sys

SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _import_torch() -> None:
    if "torch" in sys.modules or SWITCH in os.environ or importlib.util.find_spec("torch_npu") is None:
        return
    from importlib.metadata import entry_points

    os.environ[SWITCH] = "0"
    try:
        importlib.import_module("torch")
        for extension in entry_points(group="torch.backends"):
            # The npu platform meets torch-npu's error again, and reports it with what to do.
            with contextlib.suppress(Exception) if extension.name == "torch_npu" else contextlib.nullcontext():
                extension.load()()
    finally:
        os.environ.pop(SWITCH, None)


_import_torch()
