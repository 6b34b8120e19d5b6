"""How a call's work is shared out among the programs."""

import math

from anyattn.core.call import Call
from anyattn.core.dropout import kept_scale
from anyattn.kernels.hopper import masks
from anyattn.kernels.hopper.arguments import TILE, BackwardSplit, Config, Scales, Sizes
from anyattn.kernels.launch import cdiv
from anyattn.kernels.portable.arguments import UNBOUNDED, band, head_parts

_TILE = TILE.value
_SHARED_BYTES = 2**23  # of the streamed tensors, that programs read at one time
_CAUSAL_WAVES, _CAUSAL_UNITS = 4, 24  # that advance together; short sequences end evenly, and would only miss L2
_NEIGHBOR_STEPS = 1.5  # by which a tile should trail the one before it: more misses L2, and less waits for its sums
_MASKED_TRAIL = 4  # times as many under a mask, which is likely to leave tiles a fraction of their steps
_LONGEST_WALK = 1024  # steps; the heads of a longer tile are spread over programs
_REUSE_WAVES = 4  # of work ids, after which slots are used again
_NARROW_BAND = 512  # keys; a tile's queries are then few, and are walked head by head to keep their sums in L2
_SHORTEST_PART = 4  # steps
_SHORTEST_WALK = 16  # steps; a tile is shared only if each program gets about as many
_MASKED_WAVES = 8  # of work ids to aim for under a mask, which may leave only a few of them any work


def measure(call: Call) -> Sizes:
    """All but the fields that depend on a kernel's tiles."""
    q_shape, k_shape = call.q.shape, call.k.shape
    sequences = q_shape[0] if call.packing is None else call.packing.count
    left, right = band(call)
    heads, kv_heads, top_left = q_shape[-2], k_shape[-2], int(call.top_left)
    return Sizes(sequences, q_shape[-3], k_shape[-3], heads, kv_heads, heads // kv_heads, left, right, top_left)


def scales(call: Call) -> Scales:
    if call.softcap is None:
        logits, tanh = call.scale if call.bias is None else 1.0, 0.0
    else:
        logits, tanh = call.softcap, call.scale / call.softcap
    kept = kept_scale(call.dropout)
    return Scales(logits, tanh, call.scale, kept, call.scale * kept)


def padded_sizes(call: Call) -> tuple[int, int]:
    """Of the buffers for keys and for values; TMA fills the rest with zeros."""
    size, value_size = call.q.shape[-1], call.v.shape[-1]
    larger = max(size, value_size)
    return (64, 64) if larger <= 64 else (128, 128) if larger <= 128 else (256, 128 if value_size <= 128 else 256)


def _width(size: int) -> int:
    """A part starts on a panel of 64 columns, and has at least the 16 of a wgmma."""
    return sum(head_parts(size, 16)) if size > 32 else 32


def config(call: Call, backward: bool) -> Config:
    return Config(
        SOFTCAP=call.softcap is not None,
        HEAD_WIDTH=_width(call.q.shape[-1]),
        VALUE_WIDTH=_width(call.v.shape[-1]),
        RANGES=0 if call.ranges is None else call.ranges.shape[2],
        POSITIONS=call.is_tree and call.left is not None,
        SPOILED=masks.finds_spoiled(call),
        BITS=call.mask is not None,
        EXACT_SCALE=backward and math.frexp(call.softcap or call.scale)[0] == 0.5,
        BIAS_ROWS=0 if call.bias is None else masks.bias_rows(call.bias),
    )


def is_narrow(sizes: Sizes) -> bool:
    return sizes.left + sizes.right + _TILE <= _NARROW_BAND


def independent(sizes: Sizes, tiles: int, units: int, token_bytes: float, least: int = 0) -> Sizes:
    """For tiles that add to no common sum. `token_bytes` is what a unit streams for a token, less what others share."""
    together = min(max(int(_SHARED_BYTES / token_bytes), least), UNBOUNDED)
    return Sizes(*sizes[:-3], tiles * units, units, together)


def _is_triangular(call: Call) -> bool:
    """Ranges are expected to hide about as much as causality does."""
    return call.left is None and (call.right is not None or call.ranges is not None)


def causal_tokens(call: Call, num_sms: int, pack_gqa: int) -> int:
    """So many must advance together, or an SM is still on the last heavy tile when the others have ended."""
    triangular = call.packing is None and _is_triangular(call)
    return min(_CAUSAL_WAVES * num_sms * _TILE // pack_gqa, _CAUSAL_UNITS * call.q.shape[1]) if triangular else 0


def slots(call: Call, sizes: Sizes, length: int, block: int) -> int:
    """Room for one head's blocks of a token axis, when each sequence starts a new one."""
    return sizes.sequences * cdiv(length, block) if call.packing is None else length // block + sizes.sequences


def with_slots(call: Call, sizes: Sizes, block: int) -> Sizes:
    """Makes room for `schedule.sum_slot`."""
    head_slots = slots(call, sizes, sizes.q_len, block)
    if call.packing is not None:
        head_slots = min(head_slots, sizes.q_len // block + sizes.k_len // _TILE)
    return sizes._replace(head_slots=head_slots)


def one_pass(
    call: Call, sizes: Sizes, tiles: int, block: int, planes: int, num_sms: int
) -> tuple[Sizes, BackwardSplit, int]:
    """The schedule of the backward whose programs add up the queries' gradient, and how many key tiles are shared."""
    packing, width = call.packing, sizes.left + sizes.right + _TILE
    length = sizes.q_len // (1 if packing is None else packing.count or 1)
    blocks, whole = cdiv(min(length, width), block), tiles * sizes.kv_heads
    spread = sizes.group if planes > 1 else 1
    if planes == 1 and (packing is None or not call.deterministic):  # a sequence's bits must not depend on the others
        most = _LONGEST_WALK // (2 if call.is_tree else 1)  # a tree's few long tiles would end last
        for spread in (factor for factor in range(1, sizes.group + 1) if sizes.group % factor == 0):
            steps = blocks * sizes.group // spread
            if steps <= most and (whole * spread >= 4 * num_sms or steps < 4 * _SHORTEST_PART):
                break
    heads, work_count = sizes.group // spread, whole * spread
    triangular = _is_triangular(call)
    together = int(_NEIGHBOR_STEPS * num_sms * block * (2 if triangular else 1) / heads)
    together *= 1 if call.mask is None and call.bias is None else _MASKED_TRAIL
    abreast, per_unit = max(together // max(min(length, width), _TILE), 1), cdiv(sizes.k_len, _TILE)
    longest = 0
    if packing is not None and spread > 1 and not call.is_tree:  # about what one SM has to do in all
        per_sm = tiles * sizes.heads * blocks // num_sms
        longest = min(max(per_sm, _SHORTEST_WALK), _LONGEST_WALK)
    unmasked = packing is None and not masks.is_masked(call)
    # The last tiles are cut into parts, or the SMs that do not get one would idle.
    cut, parts = 0, 1
    even = packing is None and spread == 1 and call.left is None and call.right is None
    if even and unmasked:
        cut = work_count % num_sms
        parts = min(num_sms // max(cut, 1), blocks * heads // _SHORTEST_PART, blocks)
    elif even and work_count < 4 * num_sms and blocks >= 4 * _SHORTEST_WALK:
        cut, parts = work_count, min(_MASKED_WAVES * num_sms // work_count, blocks // (2 * _SHORTEST_WALK))
    elif packing is None and spread == 1 and blocks >= 4 * _SHORTEST_PART and per_unit * abreast <= num_sms:
        cut, parts = min(round(num_sms / (per_unit * abreast)) * per_unit * abreast, work_count), heads
    intact, parts = (work_count - cut, parts) if parts > 1 else (work_count, 1)
    reuse_after, key_slots = 1, sizes.head_slots * sizes.heads
    if unmasked:
        # The slots must hold the units that advance together, and should hold all that run at one time.
        reuse_after = min((2 * abreast + _REUSE_WAVES * cdiv(num_sms, per_unit)) * heads, sizes.sequences * sizes.heads)
        key_slots = reuse_after * cdiv(sizes.q_len, block)
    key_slots = 0 if packing is None and per_unit == 1 else key_slots  # a single tile adds to no sum
    return (
        Sizes(*sizes[:-3], work_count, sizes.kv_heads * spread, together),
        BackwardSplit(
            spread, longest, intact, parts, int(is_narrow(sizes)), int(call.deterministic), reuse_after, key_slots
        ),
        whole if spread > 1 else work_count - intact,
    )


def is_dense_or_self_packed(call: Call) -> bool:
    return call.packing is None or (call.packing is call.kv_packing and call.q.shape[0] == call.k.shape[0])
