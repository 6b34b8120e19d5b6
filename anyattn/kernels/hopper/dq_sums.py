"""Under ranges, the passes that clear the slots for dq before the backward, and write dq from them after it.

Elsewhere a piece's last sender finishes it, since tiles of keys reach a block of queries at about the same time. With
ranges they do not: a tree's short branch would hold its SM until the tiles of the long prefix had come by.
"""

import triton
import triton.language as tl
from torch import Tensor

from anyattn.core.call import Call
from anyattn.kernels.common.tiles import tile_list, work
from anyattn.kernels.hopper import fragments, heuristics, masks, scheduler
from anyattn.kernels.hopper.arguments import ROWS, Sizes
from anyattn.kernels.hopper.fragments import LINE, LINES
from anyattn.kernels.plan import plan_of
from anyattn.kernels.portable import memory
from anyattn.kernels.portable.arguments import BlockLists, Rows, rows


def launch(
    call: Call, sizes: Sizes, block: int, lists: BlockLists | None, slots: Tensor, grad_q: Tensor | None
) -> None:
    """Clears the slots or, given `grad_q`, finishes them. A deterministic call adds in order, and needs neither."""
    if call.ranges is not None and not call.deterministic:
        tiles = tile_list(call, "q", block)
        plan_of(call.q).launch(
            _clear_or_finish,
            (tiles.most * sizes.heads,),
            slots=slots,
            grad_q=None if grad_q is None else rows(grad_q),
            table=tiles.table,
            lists=lists,
            sizes=sizes,
            scale=heuristics.scales(call).gradient,
            M=block,
            num_warps=8,
        )


@triton.jit
def _clear_or_finish(
    slots: tl.tensor, grad_q: Rows, table: tl.tensor, lists: BlockLists, sizes: Sizes, scale: tl.tensor, M: tl.constexpr
) -> None:
    """A program for each block of `M` queries and each head. Its two pieces are side by side, or stacked."""
    sizes = scheduler.as_int32(sizes)
    index, head = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    block = work(table, sizes.q_len, sizes.k_len, tl.cdiv(sizes.q_len, M), index, 1, M, False, 2**30)
    if masks.list_of(lists, block, head, block.q_start, block.first)[0] > 1:
        slot = scheduler.sum_slot(table, sizes, block.sequence, block.q_start, block.k_start, block.first, head, M)
        lines, offset = tl.arange(0, LINES)[:, None] * LINE + tl.arange(0, LINE)[None, :], tl.arange(0, ROWS)
        for half in tl.static_range(2):
            piece = slots + (2 * slot + half).to(tl.int64) * (LINES * LINE) + lines
            if grad_q is None:
                tl.store(piece, 0.0)
            else:
                first, column = block.first + half * (M - ROWS), half * (2 * ROWS - M) + offset[None, :]
                tokens = memory.Tokens(block.sequence, block.q_start + first, offset, offset < block.q_len - first)
                total = fragments.in_row_order((tl.load(piece) * scale).to(grad_q.data.dtype.element_ty))  # type: ignore[attr-defined]
                inside = tokens.exists[:, None] & (column < grad_q.SIZE)
                tl.store(memory.pointers_to(grad_q, tokens, head) + column, total, inside)
