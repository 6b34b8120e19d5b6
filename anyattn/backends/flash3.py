"""flash-attn 3, on Hopper. Its operators are called directly: their schemas hold still where its functions do not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyattn.backends.base import import_failure
from anyattn.backends.common.flash_family import FlashFamily, band, new_gradients
from anyattn.core.call import Attended, Call, Gradients, Traits


class Flash3(FlashFamily):
    name = "flash3"
    priority = 65
    reads_neighbors = True

    def unavailable(self) -> str | None:
        return import_failure("flash_attn_3._C")

    def beats_torch(self, call: Call) -> bool:
        return True

    def max_head_size(self, traits: Traits) -> int:
        return 192 if traits.deterministic and traits.training else 256

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if (major := torch.cuda.get_device_capability(traits.device)[0]) != 9:
            yield f"needs compute capability 9, got {major}"

    def run(self, call: Call, offsets: dict[str, Any]) -> Attended:
        out, lse, *_ = torch.ops.flash_attn_3.fwd(call.q, call.k, call.v, **offsets, **_options(call), num_splits=1)
        return Attended(out, lse)

    def run_backward(self, call: Call, offsets: dict[str, Any], attended: Attended, grad_out: Tensor) -> Gradients:
        into = new_gradients(call)
        torch.ops.flash_attn_3.bwd(
            *(grad_out, call.q, call.k, call.v, attended.out, attended.lse),
            **into,
            **offsets,
            **_options(call),
            deterministic=call.deterministic,
        )
        return Gradients(*into.values())


def _options(call: Call) -> dict[str, Any]:
    return {"softmax_scale": call.scale, "is_causal": call.right == 0, "softcap": call.softcap or 0.0, **band(call, -1)}


backend = Flash3()
