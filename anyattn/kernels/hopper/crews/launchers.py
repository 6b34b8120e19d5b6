"""Which calls suit the crews, and how their work is shared out."""

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels import attention as plain
from anyattn.kernels.attention.arguments import features, scores, stats
from anyattn.kernels.attention.launchers import sum_sinks
from anyattn.kernels.attention.shares import add_up
from anyattn.kernels.hopper import plans
from anyattn.kernels.hopper.arguments import ROWS, TILE, Sizes
from anyattn.kernels.hopper.copies import blocks_of, strided
from anyattn.kernels.hopper.crews import backward_kernel, forward_kernel
from anyattn.kernels.hopper.crews.backward_crew import SLOTS
from anyattn.kernels.hopper.crews.keys import Spec
from anyattn.kernels.launch import cdiv, launch, target
from anyattn.kernels.tiles import tile_list

_ROWS, _TILE, _SLOTS = ROWS.value, TILE.value, SLOTS.value
_FORWARD_KEYS, _BACKWARD_KEYS = 2048, 512  # with more, the larger tiles of the other kernels win
_NARROW_BAND = 256  # keys beside the diagonal, of which a block of queries meets at most four tiles
_FORWARD_CREWS, _BACKWARD_CREWS = 3, 2  # on a processor
_ROUND_STEPS = 2  # what starting and ending a round costs, in steps, when it writes float32 parts


def _is_padding(mask: Tensor) -> bool:
    """Whether it hides the same keys from every query and head."""
    found = scores(mask)
    return found.CONTIGUOUS and not (found.HEADED or found.ROWS) and mask.shape[-1] <= _FORWARD_KEYS


def _serves(call: Call) -> bool:
    if max(call.q.shape[-1], call.v.shape[-1]) > _ROWS or call.dropout == 1 or call.has_prompts:
        return False
    return call.block_mask is None and (call.mask is None or _is_padding(call.mask))


def suits_forward(call: Call, sizes: Sizes) -> bool:
    short = call.packing is not None or min(sizes.k_len, sizes.left + sizes.right) <= _FORWARD_KEYS
    return _serves(call) and (short or call.dropout > 0)


def _is_windowed(call: Call, sizes: Sizes) -> bool:
    """Whether the backward goes by tiles. Every packed token must then be both a query and a key."""
    if call.packing is None:
        return sizes.left + sizes.right <= _NARROW_BAND and sizes.k_len > _BACKWARD_KEYS
    return sizes.left + sizes.right <= _NARROW_BAND and call.packing is call.kv_packing and sizes.q_len == sizes.k_len


def suits_backward(call: Call, sizes: Sizes, grad_lse: Tensor | None) -> bool:
    """Of other packed calls, the crews take only the short sequences; causal ones are expected to be long."""
    if not _serves(call) or (call.sinks is not None and grad_lse is not None):
        return False
    if _is_windowed(call, sizes):
        return True
    if call.packing is None:
        return sizes.k_len <= _BACKWARD_KEYS and sizes.group <= _SLOTS
    return call.sinks is None and (call.dropout > 0 or (call.left is None and call.right is None))


def _registers(crews: int) -> int:
    """For each thread at the start. A crew's single warps take the room of a warpgroup, and then hand most on."""
    return 2**16 // (crews * 256) // 8 * 8


def _spec(call: Call, fold: int) -> Spec:
    return Spec(call.left is not None, call.right is not None, call.softcap is not None, fold)


def forward(call: Call, sizes: Sizes) -> Attended:
    given = features(call)
    fold = 2 - sizes.group % 2
    tiles = tile_list(call, "q", _TILE, fold)
    sizes = plans.independent(sizes, tiles.size, sizes.heads // fold, 4 * _ROWS * fold / sizes.group)
    out, lse = empty_output(call.q, call.v.shape[-1]), empty_lse(call.q, torch.float32)
    launch(
        forward_kernel.attend_in_crews,
        out.device,
        (min(sizes.tickets, target(out.device).processors * _FORWARD_CREWS),),
        *(blocks_of(x, _ROWS, _ROWS) for x in (*map(with_aligned_rows, call[:3]), out)),
        *(stats(lse), None if call.sinks is None else call.sinks.contiguous(), tiles.table),
        *(lse.new_zeros(1, dtype=torch.int32), given.mask, given.dropout, sizes, plans.scales(call)),
        spec=_spec(call, fold),
        maxnreg=_registers(_FORWARD_CREWS),
    )
    return Attended(out, lse)


def _packed_limit(group: int) -> int:
    """No sequence may keep one crew busy for long, or need more slots than it has."""
    return _BACKWARD_KEYS if group == 1 else 256 if group <= 4 else _TILE


def _shares(sizes: Sizes, crews: int) -> int:
    """Into how many parts to cut each sequence's queries, so that the last crew ends soonest."""
    blocks, units = cdiv(sizes.q_len, _ROWS), sizes.sequences * sizes.kv_heads
    least = 1 if sizes.k_len <= _TILE else cdiv(blocks, _SLOTS // sizes.group)

    def steps(shares: int) -> int:
        return cdiv(units * shares, crews) * (cdiv(blocks, shares) * sizes.group + _ROUND_STEPS * (shares > 1))

    return min(range(least, max(least, min(blocks // 4, 16)) + 1), key=steps)


def _key_gradient(x: Tensor, shares: int) -> Tensor:
    if shares == 1:
        return empty_output(x, x.shape[-1])
    return x.new_empty((shares * len(x), *x.shape[1:]), dtype=torch.float32)


def backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    q, sizes, given = call.q, plans.with_slots(call, sizes, _ROWS), features(call)
    crews, windowed = _BACKWARD_CREWS * target(q.device).processors, _is_windowed(call, sizes)
    limit = _packed_limit(sizes.group)
    tiles = tile_list(call, "k", _TILE) if windowed else tile_list(call, "whole", _TILE, 1, limit)
    sizes = sizes._replace(tickets=tiles.size * sizes.kv_heads, units=sizes.kv_heads)
    shares = _shares(sizes, crews) if call.packing is None and not windowed else 1
    grads = [empty_output(q, q.shape[-1]), _key_gradient(call.k, shares), _key_gradient(call.v, shares)]
    sink_parts = None if call.sinks is None else empty_lse(q, torch.float32).zero_()
    launch(
        backward_kernel.differentiate_in_crews,
        q.device,
        (min(tiles.most * sizes.kv_heads * shares, crews),),
        *(blocks_of(with_aligned_rows(x), _ROWS, _ROWS) for x in (q, call.k, call.v, grad_out, attended.out)),
        *(strided(x) if x.dtype == torch.float32 else blocks_of(x, _ROWS, _ROWS) for x in grads),
        *(stats(attended.lse), None if grad_lse is None else stats(grad_lse)),
        *((None, None) if call.sinks is None or sink_parts is None else (call.sinks.contiguous(), stats(sink_parts))),
        *(tiles.table, q.new_zeros(1 + windowed * sizes.head_slots * sizes.heads, dtype=torch.int32)),
        *(given.mask, given.dropout, sizes, shares if shares > 1 else None, plans.scales(call)),
        spec=_spec(call, 1),
        WINDOW=windowed,
        maxnreg=_registers(_BACKWARD_CREWS),
    )
    if call.packing is not None and not windowed:
        return plain.backward(call, attended, grad_out, grad_lse, plain.Begun(grads, limit))
    if shares > 1:
        grads[1:] = [add_up(x.unflatten(0, (shares, -1)), q.dtype) for x in grads[1:]]
    return Gradients(grads[0], grads[1], grads[2], None, sum_sinks(call, sink_parts))
