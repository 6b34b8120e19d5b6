"""Python runs this at the start of every process under `anyattn run`.

Neither it nor its two neighbours import torch or anyattn, so that a program can still set its variables first, and one
that never uses torch pays nothing. It then runs the sitecustomize that it stands in front of.
"""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_hidden_sitecustomize() -> None:
    places = [os.path.abspath(entry) for entry in sys.path]
    later = [place for place in places[places.index(_HERE) :] if place != _HERE]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036, since a child may be any Python
        import _anyattn_stand_ins
        import _anyattn_triggers

        _options = os.environ.get("ANYATTN_RUN", "").split(",")
        _anyattn_triggers.install(_options)
        _anyattn_stand_ins.install(_options)
    _run_hidden_sitecustomize()
