"""Launches the short-sequence kernels."""

from typing import Any

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels import portable
from anyattn.kernels.common.tiles import tile_list
from anyattn.kernels.hopper import heuristics, renormalize
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, Sizes
from anyattn.kernels.hopper.short import backward_kernel, biases, forward_kernel, key_biases, keys
from anyattn.kernels.hopper.tma_copy import blocks_of, strided
from anyattn.kernels.launch import cdiv, target
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import UNBOUNDED, Dropout, Stats, dropping, scores, slopes_of, stats
from anyattn.kernels.portable.splits import add_up

_ROWS, _TILE = ROWS.value, TILE.value
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = 3, 2  # on an SM
_ABREAST = 24 * 512  # queries that advance together, so that a tile starts about a step after the one before it
_CHAIN = 512  # keys; with more, the tiles must trail further, or the last would wait for all the others' turns
_ROUND_STEPS = 2  # what starting and ending a round costs, in steps, when it writes float32 parts


def _is_padding(mask: Tensor) -> bool:
    """Whether it hides the same keys from every query and head."""
    found = scores(mask)
    return found.CONTIGUOUS and not (found.HEADED or found.ROWS)


def serves(call: Call) -> bool:
    if max(call.q.shape[-1], call.v.shape[-1]) > _ROWS or call.dropout == 1 or call.ranges is not None:
        return False
    if call.block_mask is not None or (call.alibi_slopes is not None and call.bias is not None):
        return False
    if call.bias is not None and not (key_biases.fits(call) or biases.fits(call, call.bias)):
        return False
    return call.mask is None or _is_padding(call.mask)


def serves_dense(call: Call) -> bool:
    return call.packing is None and serves(call)


def serves_any_length(call: Call) -> bool:
    """In a packed call, every token must be both a query and a key."""
    return serves(call) and heuristics.is_dense_or_self_packed(call)


def serves_packed(call: Call) -> bool:
    return call.packing is not None and call.sinks is None and serves(call)


def _registers(programs: int) -> int:
    """For each thread at the start. A program's single warps take the room of a warpgroup, and then hand most on."""
    return 2**16 // (programs * 256) // 8 * 8


def _config(call: Call, pack_gqa: int, backward: bool) -> Config:
    left, right = call.left is not None, call.right is not None
    adds = call.bias is not None or call.alibi_slopes is not None
    long_code = left or right or adds or (backward and call.dropout > 0)  # more would miss its cache
    return heuristics.config(call, backward)._replace(
        PACK_GQA=pack_gqa, BIAS_ROWS=0, LEFT=left, RIGHT=right, NARROW=not long_code
    )


def _noise(call: Call) -> Dropout | None:
    """As it was drawn: the kernels make it odd."""
    return None if call.noise is None else dropping(call, call.noise)


def _descriptors(**tensors: Tensor) -> dict[str, Any]:
    return {name: blocks_of(with_aligned_rows(x), _ROWS, _ROWS) for name, x in tensors.items()}


def forward(call: Call, sizes: Sizes) -> Attended:
    call, terms = key_biases.prepare(call)
    pack_gqa = 2 - sizes.group % 2
    tiles = tile_list(call, "q", _TILE, pack_gqa)
    sizes = heuristics.independent(sizes, tiles.size, sizes.heads // pack_gqa, 4 * _ROWS * pack_gqa / sizes.group)
    out, lse = empty_output(call.q, call.v.shape[-1]), empty_lse(call.q, torch.float32)
    (counter, padding), gains = keys.start(call, 1), renormalize.allocate(call)
    plan_of(out).launch(
        forward_kernel.short_forward,
        (min(sizes.work_count, target(out.device).num_sms * _FORWARD_PROGRAMS),),
        **_descriptors(q=call.q, k=call.k, v=call.v, out=out),
        bias_blocks=None if call.bias is None or terms else biases.blocks_of(call.bias),
        terms=terms,
        slopes=slopes_of(call),
        lse=stats(lse),
        gains=gains,
        sinks=None if call.sinks is None else call.sinks.contiguous(),
        table=tiles.table,
        counter=counter,
        padding=padding,
        noise=_noise(call),
        sizes=sizes,
        scales=heuristics.scales(call),
        spec=_config(call, pack_gqa, backward=False),
        maxnreg=_registers(_FORWARD_PROGRAMS),
    )
    return Attended(out, lse, renormalize.saved_with(None, gains))


def _splits(sizes: Sizes, programs: int) -> int:
    """Into how many parts to cut each tile's queries, so that the last program ends soonest."""
    blocks, tiles = cdiv(sizes.q_len, _ROWS), sizes.sequences * sizes.kv_heads * cdiv(sizes.k_len, _TILE)

    def steps(splits: int) -> int:
        return cdiv(tiles * splits, programs) * (cdiv(blocks, splits) * sizes.group + _ROUND_STEPS * (splits > 1))

    return 1 if tiles >= 4 * programs else min(range(1, max(1, min(blocks // 4, 16)) + 1), key=steps)


def _key_gradient(x: Tensor, splits: int) -> Tensor:
    if splits == 1:
        return empty_output(x, x.shape[-1])
    return x.new_empty((splits * x.shape[0], *x.shape[1:]), dtype=torch.float32)


def dense_backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Any) -> Gradients:
    splits = _splits(sizes, _BACKWARD_PROGRAMS * target(call.q.device).num_sms)
    sizes = sizes._replace(together=int(min(_ABREAST * max(sizes.k_len / _CHAIN, 1) ** 2, UNBOUNDED)))
    plan_of(call.q).rehearse(_backward, call, sizes, attended, grad_out, grad_lse, 1 if splits > 1 else 2)
    return _backward(call, sizes, attended, grad_out, grad_lse, splits)


def windowed_backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Any) -> Gradients:
    """Neighbouring tiles start together, since they meet their common queries at different steps."""
    return _backward(call, sizes._replace(together=0), attended, grad_out, grad_lse)


def self_packed_backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Any) -> Gradients:
    """All of a sequence's heads advance together, so that each one's tiles start as far apart as they can."""
    return _backward(call, sizes._replace(together=UNBOUNDED), attended, grad_out, grad_lse)


def packed_backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Any) -> Gradients:
    """The portable kernels take the sequences whose tiles would keep one program busy for long."""
    limit = _CHAIN if sizes.group == 1 else 256 if sizes.group <= 4 else _TILE
    grads = _backward(call, sizes._replace(together=_ABREAST), attended, grad_out, grad_lse, limit=limit)
    return portable.backward(call, attended, grad_out, grad_lse, portable.Begun(list(grads[:3]), limit))


def _backward(
    call: Call,
    sizes: Sizes,
    attended: Attended,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    splits: int = 1,
    limit: int = 0,
) -> Gradients:
    """With a `limit`, only of the sequences that have up to so many keys."""
    call, terms = key_biases.prepare(call)
    q, bias, noise = call.q, None if terms else call.bias, _noise(call)
    tiles, sizes = (
        tile_list(call, "whole" if limit else "k", _TILE, 1, limit),
        heuristics.with_slots(call, sizes, _ROWS),
    )
    sizes = sizes._replace(work_count=tiles.size * sizes.kv_heads, units=sizes.kv_heads)
    grads = [empty_output(q, q.shape[-1]), _key_gradient(call.k, splits), _key_gradient(call.v, splits)]
    slots = sizes.head_slots * sizes.heads if (limit or sizes.k_len) > _TILE else 0
    spec = _config(call, 1, backward=True)._replace(OWN_BIAS=biases.is_own(call))
    dq_sums = q.new_empty((max(slots, 1), _ROWS, spec.HEAD_WIDTH), dtype=torch.float32)
    # Each starts on 16 bytes, so that no size compiles another kernel.
    blocks = heuristics.slots(call, sizes, sizes.q_len, _ROWS) * (call.sinks is not None)
    lengths = slots * _ROWS + 4, cdiv(blocks * sizes.heads, 2) * 4, 1 + slots
    zeros, padding = keys.start(call, sum(lengths))
    deltas, sink_parts, counters = zeros.split(lengths)
    per_sequence = cdiv(sizes.q_len, _ROWS) if call.packing is None else 1
    by_block = Stats(sink_parts.view(torch.float32), 2 * per_sequence, 2 * blocks)
    learned = biases.prepare(call, sizes) if call.bias_grad else None
    plan_of(q).launch(
        backward_kernel.short_backward,
        (min(tiles.most * sizes.kv_heads * splits, _BACKWARD_PROGRAMS * target(q.device).num_sms),),
        **_descriptors(q=q, k=call.k, v=call.v, grad_out=grad_out, out=attended.out, grad_q=grads[0]),
        grad_k=strided(grads[1]),
        grad_v=strided(grads[2]),
        stray=strided(grads[0]) if call.packing is not None and not limit else None,
        bias_blocks=None if bias is None else biases.blocks_of(bias),
        learned=learned,
        terms=terms,
        slopes=slopes_of(call),
        gains=renormalize.gains(call, sizes, attended),
        lse=stats(attended.lse),
        grad_lse=None if grad_lse is None else stats(grad_lse),
        sinks=None if call.sinks is None else call.sinks.contiguous(),
        sink_parts=None if call.sinks is None else by_block,
        slots=dq_sums,
        deltas=deltas,
        table=tiles.table,
        counters=counters,
        padding=padding,
        noise=noise,
        sizes=sizes,
        splits=splits if splits > 1 else None,
        scales=heuristics.scales(call),
        spec=spec,
        maxnreg=_registers(_BACKWARD_PROGRAMS),
    )
    if splits > 1:
        parts, grads[1:] = grads[1:], [x.new_empty(x.shape) for x in call[1:3]]
        add_up(parts, grads[1:], splits)
    grad_bias = grad_sinks = None
    if call.sinks is not None:
        by_head = by_block.data[: 2 * blocks * sizes.heads].view((sizes.heads, 2 * blocks))
        grad_sinks = plan_of(q).summed(by_head, 1, like=call.sinks)
    if bias is not None and learned is not None:
        grad_bias = biases.gradient(call, bias, sizes, learned)
    return Gradients(grads[0], grads[1], grads[2], grad_bias, grad_sinks)
