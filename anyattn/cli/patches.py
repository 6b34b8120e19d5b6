"""What `anyattn run` does to each library once a process has imported it. Each function takes the run's options."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, cast

from anyattn.core import settings
from anyattn.ops.sdpa.patch import install
from anyattn.platforms.selection import current_platform, init_when_device_starts
from anyattn.shims import flash_registry


def patch_torch(options: list[str]) -> None:
    install()
    init_when_device_starts()
    if PathFinder.find_spec("flash_attn_interface") is None:  # torch's own entry would look for a compiled extension
        flash_registry.register("FA3")


def patch_varlen(options: list[str]) -> None:
    if "varlen_attn" in vars(sys.modules["torch.nn.attention.varlen"]):  # or it is our stand-in, still being filled
        importlib.import_module("anyattn.shims.varlen").patch()


def patch_transformers(options: list[str]) -> None:
    share_prefixes = "share-prefixes" in options
    unpad = share_prefixes or "unpad" in options
    try:
        shim = importlib.import_module("anyattn.shims.transformers")
        shim.register()
    except Exception as error:  # a transformers that is too old, or broken, must run as it would have
        report = warnings.warn if unpad else settings.logger().info
        report(f"anyattn run: this transformers runs without anyattn: {error}")
        return
    if unpad:
        _unpad_new_models(functools.partial(shim.unpad_model, share_prefixes=share_prefixes))


def _unpad_new_models(unpad_model: Callable[[Any], object]) -> None:
    """A model is unpadded once it is whole: after `from_pretrained`, or else at the end of its constructor."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    load, finish = base.from_pretrained.__func__, base.post_init

    def is_part_of_another(model: Any) -> bool:
        frame: Any = sys._getframe(2)
        while frame := frame.f_back:
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
            if frame.f_code is loading or (isinstance(owner, base) and owner is not model):
                return True
        return False

    def unpad(model: Any) -> None:
        if is_part_of_another(model):
            return
        try:
            outcome = unpad_model(model)
            if model.device.type != current_platform().device_type:  # printing the handle would run it on the host
                outcome = "it will be examined at its first call"
        except ValueError as error:
            outcome = f"runs padded: {error}"
        print(f"anyattn run: {type(model).__name__}: {outcome}", file=sys.stderr)

    @functools.wraps(load)
    def from_pretrained(cls: type, *arguments: Any, **keywords: Any) -> Any:
        loaded = load(cls, *arguments, **keywords)
        unpad(loaded[0] if isinstance(loaded, tuple) else loaded)  # a pair, with `output_loading_info`
        return loaded

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        unpad(model)

    loading = cast(Any, from_pretrained).__code__
    base.from_pretrained, base.post_init = classmethod(from_pretrained), post_init
