"""Notices edits of tensors that their owner has handed out."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anyattn.compat.modes import is_capturing
from anyattn.compat.tensors import as_list, assert_on_device, version

RequireSame = Callable[[Tensor, Tensor], None]

REWRITTEN = "offsets were rewritten outside torch since their last use: write them with copy_, or pass new ones"


def require_same(seen: Tensor, given: Tensor) -> None:
    assert_on_device((seen == given).all(), REWRITTEN)


class Watch:
    """A collective, `.data`, NumPy or a kernel can rewrite a tensor without torch counting it, so values decide.

    Reading a device's values would sync. There torch's count tells of an edit, and the device asserts that none
    went uncounted.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._watched: list[tuple[Tensor, Any, int | None]] = [
            (x, as_list(x) if x.is_cpu else x.clone(), version(x)) for x in tensors
        ]

    def was_edited(self, require: RequireSame = require_same) -> bool:
        for x, seen, count in self._watched:
            if x.is_cpu:
                if as_list(x) != seen:
                    return True
            elif count is None or version(x) != count:
                return True
            elif not is_capturing(x.device):  # a graph is meant to be replayed on other values
                require(seen, x)
        return False
