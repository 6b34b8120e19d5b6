"""`S_dmask`, flash_attn's record of what dropout did."""

from typing import Any

import torch
from torch import Tensor

from anyattn.backends.reference.blocks import blocks
from anyattn.backends.reference.formula import score
from anyattn.core.call import Call, changed
from anyattn.core.dropout import draw_noise
from anyattn.core.integers import MAX_TOKENS
from anyattn.dispatch.placement import placed

_ROUNDING = 128


def replayable(call: Call) -> Call:
    """The call with its dropout drawn, so that any backend that serves it drops the same weights."""
    return changed(call, noise=draw_noise(call.q, call.k) if call.dropout > 0 else None, stateless=True)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys of `S_dmask` share one normalisation: here, all of a row's."""
    return MAX_TOKENS


@torch.no_grad()
def signed_weights(call: Call) -> Tensor:
    """`[sequences, H, Sq, Sk]`, lengths rounded up to 128: `exp(score - the row's largest)`, negative where dropped.

    Without dropout it is empty. `call` must be `replayable`.
    """
    q, k = call.q, call.k
    if call.dropout == 0:
        return q.new_empty(0)
    call = placed(call)
    queries, keys = call.packing, call.kv_packing
    if keys is not None and keys.block_table is not None:
        raise ValueError("return_attn_probs with dropout needs keys that are not paged, got a block_table")
    if queries is None or keys is None:
        count, lengths = q.shape[0], (q.shape[1], k.shape[1])
    else:
        count, lengths = queries.count, (queries.max_length, keys.max_length)
    weights = q.new_zeros(count, q.shape[-2], *(length + -length % _ROUNDING for length in lengths))
    for block in blocks(call):
        scored = score(call, block)
        assert scored.kept is not None
        part = (scored.scores - scored.scores.amax(-1, keepdim=True)).exp_().nan_to_num_(0)
        spans = []
        for span, packing in ((block.queries[1], queries), (block.keys[1], keys)):
            start = 0 if packing is None else packing.host_offsets[block.sequences.start]
            spans.append(slice(span.start - start, span.stop - start))
        weights[block.sequences, :, spans[0], spans[1]] = torch.where(scored.kept > 0, part, -part)
    return weights
