"""cuDNN's attention through torch. Dense only: its packed call costs tens of milliseconds of host time."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from anyattn.backends.common.torch_gpu import GpuBackend, aligned
from anyattn.backends.efficient import backend as efficient
from anyattn.backends.torch_flash import backend as torch_flash
from anyattn.compat import operators
from anyattn.core.call import Attended, Call, Gradients, Traits, empty_output

_MOST_ELEMENTS = 2**31
_TILE = 128


class Cudnn(GpuBackend):
    name = "cudnn"
    priority = 60
    kernel = SDPBackend.CUDNN_ATTENTION
    capabilities = ("dense", "training", "causal", "sinks")
    equal_sizes = False

    def constraints(self, traits: Traits) -> Iterator[str]:
        yield from super().constraints(traits)
        if traits.causal and not (traits.square or traits.top_left):
            yield "aligns a causal mask top-left, so here it needs as many keys as queries"
        if min(traits.q_length, traits.k_length) < 2:
            yield "needs at least 2 queries and 2 keys"
        if traits.deterministic and traits.training:
            yield "is not deterministic"
        tokens = traits.sequences * max(traits.q_length, traits.k_length)
        if (elements := tokens * traits.heads * max(traits.head_size, traits.value_size)) > _MOST_ELEMENTS:
            yield f"up to {elements} elements in a tensor is above {_MOST_ELEMENTS}"

    def attend(self, call: Call) -> Attended:
        q, k, v = map(_operand, call[:3])
        out, lse, *_ = operators.cudnn_forward(q, k, v, None, True, 0.0, call.right == 0, scale=call.scale)
        return Attended(out.transpose(1, 2), lse.view(q.shape[:3]).transpose(1, 2))

    def differentiate(self, call: Call, attended: Attended, grad_out: Tensor) -> Gradients:
        if call.k.shape[1] % _TILE:
            # Its backward gives the keys that fill up the last tile a logit of 0. Beside very low ones that is NaN.
            top_left = call.right == 0 and call.q.shape[1] != call.k.shape[1]  # which flash's mask is not
            return (efficient if top_left else torch_flash).backward(call, attended, grad_out, None)
        q, k, v = map(_operand, call[:3])
        # Plans are cached by the strides of q, k and v alone, so these two must always be laid out as q is.
        out, grad_out = (_laid_out_like(q.transpose(1, 2), x).transpose(1, 2) for x in (attended.out, grad_out))
        lse = attended.lse.transpose(1, 2).contiguous().view(*q.shape[:3], *_lse_tail())
        unused = q.new_empty((), dtype=torch.int64)
        gradients = operators.cudnn_backward(
            grad_out=grad_out,
            query=q,
            key=k,
            value=v,
            out=out,
            logsumexp=lse,
            philox_seed=unused,
            philox_offset=unused,
            attn_bias=None,
            cum_seq_q=None,
            cum_seq_k=None,
            max_q=q.shape[2],
            max_k=k.shape[2],
            dropout_p=0.0,
            is_causal=call.right == 0,
            scale=call.scale,
        )
        return Gradients(*(x.transpose(1, 2) for x in gradients))


def _operand(x: Tensor) -> Tensor:
    """`[B, S, H, D]` as `[B, H, S, D]`, with the batch outermost in memory."""
    if len(x) > 1 and x.stride(0) < max(x.stride(1), x.stride(2)):
        x = x.contiguous()
    return aligned(x).transpose(1, 2)


def _laid_out_like(q: Tensor, x: Tensor) -> Tensor:
    ordered = x.transpose(1, 2) if q.stride(2) > q.stride(1) else x
    return x if ordered.is_contiguous() and aligned(x) is x else empty_output(q, x.shape[-1]).copy_(x)


@functools.cache
def _lse_tail() -> tuple[int, ...]:
    """Later releases of torch end the LSE with an axis of 1."""
    x = torch.empty(1, 1, 2, 8, device="meta")
    return operators.cudnn_forward(x, x, x, None, True)[1].shape[3:]


backend = Cudnn()
