"""Which calls suit the short-sequence kernels, and their launches."""

from typing import Any

import torch
from torch import Tensor

from anyattn.core.alignment import with_aligned_rows
from anyattn.core.call import Attended, Call, Gradients, empty_lse, empty_output
from anyattn.kernels import portable as portable
from anyattn.kernels.common.tiles import tile_list
from anyattn.kernels.hopper import heuristics
from anyattn.kernels.hopper.arguments import ROWS, TILE, Config, Sizes
from anyattn.kernels.hopper.short import backward_kernel, biases, forward_kernel, keys
from anyattn.kernels.hopper.tma_copy import blocks_of, strided
from anyattn.kernels.launch import cdiv, target
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable.arguments import Dropout, Stats, dropping, scores, stats
from anyattn.kernels.portable.splits import add_up

_ROWS, _TILE = ROWS.value, TILE.value
_FORWARD_KEYS, _BACKWARD_KEYS = 2048, 512  # with more, the larger tiles of the other kernels win
_NARROW_BAND = 256  # keys beside the diagonal, of which a block of queries meets at most four tiles
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS = 3, 2  # on an SM
_ABREAST = 24 * 512  # queries that advance together, so that a tile starts about a step after the one before it
_ROUND_STEPS = 2  # what starting and ending a round costs, in steps, when it writes float32 parts


def _is_padding(mask: Tensor) -> bool:
    """Whether it hides the same keys from every query and head."""
    found = scores(mask)
    return found.CONTIGUOUS and not (found.HEADED or found.ROWS) and mask.shape[-1] <= keys.MOST_MASKED.value


def _serves(call: Call) -> bool:
    if max(call.q.shape[-1], call.v.shape[-1]) > _ROWS or call.dropout == 1 or call.ranges is not None:
        return False
    if call.bias is not None and not (biases.fits(call, call.bias) and call.k.shape[1] <= _BACKWARD_KEYS):
        return False
    return call.block_mask is None and (call.mask is None or _is_padding(call.mask))


def suits_forward(call: Call, sizes: Sizes) -> bool:
    short = call.packing is not None or min(sizes.k_len, sizes.left + sizes.right) <= _FORWARD_KEYS
    return _serves(call) and (short or call.dropout > 0)


def _is_windowed(call: Call, sizes: Sizes) -> bool:
    """Whether the backward takes sequences of any length. Every packed token must then be both a query and a key."""
    if call.packing is None:
        return sizes.left + sizes.right <= _NARROW_BAND and sizes.k_len > _BACKWARD_KEYS
    return sizes.left + sizes.right <= _NARROW_BAND and call.packing is call.kv_packing and sizes.q_len == sizes.k_len


def suits_backward(call: Call, sizes: Sizes, grad_lse: Tensor | None) -> bool:
    """Of other packed calls, it takes only the short sequences; causal ones are expected to be long."""
    if not _serves(call) or (call.sinks is not None and grad_lse is not None):
        return False
    if _is_windowed(call, sizes):
        return True
    if call.packing is None:
        return sizes.k_len <= _BACKWARD_KEYS
    return call.sinks is None and (call.dropout > 0 or (call.left is None and call.right is None))


def _registers(programs: int) -> int:
    """For each thread at the start. A program's single warps take the room of a warpgroup, and then hand most on."""
    return 2**16 // (programs * 256) // 8 * 8


def _with_band(config: Config, call: Call, backward: bool) -> Config:
    left, right = call.left is not None, call.right is not None
    long_code = left or right or call.bias is not None or (backward and call.dropout > 0)  # more would miss its cache
    return config._replace(LEFT=left, RIGHT=right, NARROW=not long_code)


def _noise(call: Call) -> Dropout | None:
    """As it was drawn: the kernels make it odd."""
    return None if call.noise is None else dropping(call, call.noise)


def _descriptors(**tensors: Tensor) -> dict[str, Any]:
    return {name: blocks_of(with_aligned_rows(x), _ROWS, _ROWS) for name, x in tensors.items()}


def forward(call: Call, sizes: Sizes) -> Attended:
    pack_gqa = 2 - sizes.group % 2
    tiles = tile_list(call, "q", _TILE, pack_gqa)
    sizes = heuristics.independent(sizes, tiles.size, sizes.heads // pack_gqa, 4 * _ROWS * pack_gqa / sizes.group)
    out, lse = empty_output(call.q, call.v.shape[-1]), empty_lse(call.q, torch.float32)
    counter, padding = keys.start(call, 1)
    plan_of(out).launch(
        forward_kernel.short_forward,
        (min(sizes.work_count, target(out.device).num_sms * _FORWARD_PROGRAMS),),
        **_descriptors(q=call.q, k=call.k, v=call.v, out=out),
        bias_blocks=None if call.bias is None else biases.blocks_of(call.bias),
        lse=stats(lse),
        sinks=None if call.sinks is None else call.sinks.contiguous(),
        table=tiles.table,
        counter=counter,
        padding=padding,
        noise=_noise(call),
        sizes=sizes,
        scales=heuristics.scales(call),
        spec=_with_band(Config(SOFTCAP=call.softcap is not None, PACK_GQA=pack_gqa), call, backward=False),
        maxnreg=_registers(_FORWARD_PROGRAMS),
    )
    return Attended(out, lse)


def _packed_limit(group: int) -> int:
    """No tile may keep one program busy for long."""
    return _BACKWARD_KEYS if group == 1 else 256 if group <= 4 else _TILE


def _splits(sizes: Sizes, programs: int) -> int:
    """Into how many parts to cut each tile's queries, so that the last program ends soonest."""
    blocks = cdiv(sizes.q_len, _ROWS)

    def steps(splits: int) -> int:
        return cdiv(sizes.work_count * splits, programs) * (
            cdiv(blocks, splits) * sizes.group + _ROUND_STEPS * (splits > 1)
        )

    return min(range(1, max(1, min(blocks // 4, 16)) + 1), key=steps)


def _key_gradient(x: Tensor, splits: int) -> Tensor:
    if splits == 1:
        return empty_output(x, x.shape[-1])
    return x.new_empty((splits * len(x), *x.shape[1:]), dtype=torch.float32)


def backward(call: Call, sizes: Sizes, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    q, bias, noise = call.q, call.bias, _noise(call)
    sizes, spec = (
        heuristics.with_slots(call, sizes, _ROWS),
        _with_band(heuristics.backward_config(call), call, backward=True),
    )
    programs, windowed = _BACKWARD_PROGRAMS * target(q.device).num_sms, _is_windowed(call, sizes)
    limit = 0 if call.packing is None or windowed else _packed_limit(sizes.group)
    tiles = tile_list(call, "whole" if limit else "k", _TILE, 1, limit)
    together = 0 if windowed else _ABREAST
    sizes = sizes._replace(work_count=tiles.size * sizes.kv_heads, units=sizes.kv_heads, together=together)
    splits = _splits(sizes, programs) if call.packing is None and not windowed else 1
    grads = [empty_output(q, q.shape[-1]), _key_gradient(call.k, splits), _key_gradient(call.v, splits)]
    slots = sizes.head_slots * sizes.heads if (limit or sizes.k_len) > _TILE else 0
    dq_sums = q.new_empty((max(slots, 1), _ROWS, _ROWS), dtype=torch.float32)
    # Each starts on 16 bytes, so that no size compiles another kernel.
    blocks = heuristics.slots(call, sizes, sizes.q_len, _ROWS) * (call.sinks is not None)
    lengths = slots * _ROWS + 4, cdiv(blocks * sizes.heads, 2) * 4, 1 + slots
    zeros, padding = keys.start(call, sum(lengths))
    deltas, sink_parts, counters = zeros.split(lengths)
    per_sequence = cdiv(sizes.q_len, _ROWS) if call.packing is None else 1
    by_block = Stats(sink_parts.view(torch.float32), 2 * per_sequence, 2 * blocks)
    learned = None if bias is None else biases.prepare(call, bias, sizes, attended.lse, spec)
    plan_of(q).launch(
        backward_kernel.short_backward,
        (min(tiles.most * sizes.kv_heads * splits, programs),),
        **_descriptors(q=q, k=call.k, v=call.v, grad_out=grad_out, out=attended.out, grad_q=grads[0]),
        grad_k=strided(grads[1]),
        grad_v=strided(grads[2]),
        stray=strided(grads[0]) if windowed and call.packing is not None else None,
        bias_blocks=None if bias is None else biases.blocks_of(bias),
        learned=learned,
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
    if limit:
        return portable.backward(call, attended, grad_out, grad_lse, portable.Begun(grads, limit))
    if splits > 1:
        parts, grads[1:] = grads[1:], [x.new_empty(x.shape) for x in call[1:3]]
        add_up(parts, grads[1:], splits)
    grad_bias = grad_sinks = None
    if call.sinks is not None:
        by_head = by_block.data[: 2 * blocks * sizes.heads].view((sizes.heads, 2 * blocks))
        grad_sinks = plan_of(q).summed(by_head, 1, like=call.sinks)
    if bias is not None and learned is not None:
        grad_bias = biases.gradient(bias, sizes, learned, noise.scale if noise else 1.0)
    return Gradients(grads[0], grads[1], grads[2], grad_bias, grad_sinks)
