"""The bias's gradient. A program owns a tile of it and sums over the broadcast axes on chip, in a fixed order.

Where tiles are few, the grid's second axis splits that sum into float32 `parts`, which are laid out as the gradient is.
"""

import triton
import triton.language as tl

from anyattn.kernels.common.tiles import Work
from anyattn.kernels.portable import memory, scores, scratch, walk
from anyattn.kernels.portable.arguments import Config, Features, Rows, Scalars, Scores, Scratch
from anyattn.kernels.portable.key_tiles import pairs


@triton.jit
def _split(owned: tl.tensor, step: tl.tensor, size: tl.tensor, SUMMED: tl.constexpr) -> tl.tuple:
    """Takes one axis's index from the loop's counter if the axis is summed over, and else from the program's."""
    if SUMMED:
        index, step = step % size, step // size
    else:
        index, owned = owned % size, owned // size
    return index, owned, step


@triton.jit
def _block(step: tl.tensor, scalars: Scalars, grad: Scores, config: Config) -> tl.tuple:
    q_len, k_len = tl.cast(scalars.q_len, tl.int32), tl.cast(scalars.k_len, tl.int32)
    key, owned, step = _split(tl.program_id(0), step, tl.cdiv(k_len, config.BLOCK_N), grad.KEYS == 0)
    row, owned, step = _split(owned, step, tl.cdiv(q_len, config.BLOCK_M), grad.ROWS == 0)
    head, owned, step = _split(owned, step, config.HEADS, not grad.HEADED)
    sequence = owned + step  # what is left of one of them, as the other is 0 by now
    zero = key * 0
    return (
        Work(zero, q_len, zero, k_len, sequence, key * config.BLOCK_N, head // config.GROUP),
        row * config.BLOCK_M,
        head,
    )


@triton.jit
def bias_gradient(
    q: Rows,
    k: Rows,
    v: Rows,
    grad_out: Rows,
    grad: Scores,
    parts: tl.tensor,
    part_size: tl.int64,
    row_stats: Scratch,
    scalars: Scalars,
    features: Features,
    steps: tl.tensor,
    config: Config,
) -> None:
    own, own_row, own_head = _block(steps * 0, scalars, grad, config)
    if config.RIGHT and (grad.ROWS > 0 and grad.KEYS > 0):
        last_key = own_row + config.BLOCK_M - 1 + walk.diagonal_shift(own, config) + tl.cast(scalars.right, tl.int32)
        steps = tl.where(own.first > last_key, 0, steps)
    # A key past the end spoils only its own column, which is not stored.
    BANDED: tl.constexpr = config.LEFT or config.RIGHT
    GIVEN: tl.constexpr = (features.mask is not None or features.grid is not None) or features.ranges is not None
    MASKED: tl.constexpr = (BANDED or grad.KEYS == 0) or GIVEN
    total = tl.zeros([config.BLOCK_M, config.BLOCK_N], tl.float32)
    first, end = walk.split(steps)
    for step in range(first, end):
        tile, row, head = _block(step + steps * 0, scalars, grad, config)
        readers = memory.locate(
            features, tile.sequence, tile.q_start, tile.q_len, row, tl.arange(0, config.BLOCK_M), False
        )
        tokens = memory.locate(
            features, tile.sequence, tile.k_start, tile.k_len, tile.first, tl.arange(0, config.BLOCK_N), True
        )
        seen = walk.live_only(tokens, tile.head, features)
        queries, upstream = memory.load(q, readers, head, True), memory.load(grad_out, readers, head, True)
        keys, values = memory.load(k, seen, tile.head, True), memory.load(v, seen, tile.head, True)
        lse, delta, gain = scratch.read(row_stats, tile, row, head, config)
        weights, _, grad_weights, _ = scores.recompute(
            memory.matmul_nt(queries, keys, config.PRECISION),
            memory.matmul_nt(upstream, values, config.PRECISION),
            lse[:, None],
            gain[:, None],
            MASKED,
            pairs(tile, head, row, config, False),
            scalars,
            features,
            config,
            True,
            False,
        )
        total += weights * (grad_weights - delta[:, None])
    if grad.ROWS == 0:
        total = tl.sum(total, 0)[None, :]
    if grad.KEYS == 0:
        total = tl.sum(total, 1)[:, None]
    at, exists = scores.offsets(grad, pairs(own, own_head, own_row, config, False))
    if tl.num_programs(1) == 1:
        tl.store(grad.data + at, total, exists)
    else:
        tl.store(parts + memory.aligned(tl.program_id(1) * part_size, grad.ALIGN) + at, total, exists)
