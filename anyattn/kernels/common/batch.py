"""What a launcher needs of a call's neighbourhood, as buffers that each run fetches."""

from typing import Any

from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.plan import plan_of


def neighborhood_layout(call: Call, block: int) -> Any:
    """`Neighborhood.layout`. A plan that held its tables would keep them from ever being freed."""
    near: Any = call.neighborhood
    plan, device = plan_of(call.q), call.q.device

    def fetched(at: int, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        return plan.shared(lambda *_: near.layout(block, device)[at], like.shape, like.dtype)

    layout = near.layout(block, device)
    return layout._make(map(fetched, range(len(layout)), layout))
