"""Reads flex attention's BlockMask as a grid of whole blocks, where that means the same.

Flex shows all of a full block, and of a partial block what its `mask_mod` allows.
"""

from typing import Any

import torch
from torch import Tensor

from anyattn.compat.scopes import never_traced

Band = tuple[int | None, int | None, bool]  # a Call's left, right and top_left
Shape = tuple[int, int, int, int]  # [B, H, Sq, Sk]

_SCORES_AT_ONCE = 2**24


def flex_grid(mask: Any, shape: Shape, band: Band) -> Tensor:
    """Bool `[B or 1, H or 1, query blocks, key blocks]` that hides, within the band, exactly what `mask` does."""
    from torch.nn.attention.flex_attention import noop_mask

    if tuple(mask.seq_lengths) != shape[2:]:
        raise ValueError(f"block_mask was made for lengths {tuple(mask.seq_lengths)}, but q and k have {shape[2:]}")
    columns = -(-shape[3] // mask.BLOCK_SIZE[1])
    partial = _as_grid(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.mask_mod is not noop_mask:
        partial = _wholly_shown(mask, partial, shape, band)
    if mask.full_kv_indices is None:
        return partial
    return partial | _as_grid(mask.full_kv_num_blocks, mask.full_kv_indices, columns)


def _as_grid(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    spare = listed.new_zeros((*listed.shape[:-1], columns + 1))
    grid = spare.scatter(-1, torch.where(listed, indices, columns).long(), True)[..., :columns]
    return grid[(None,) * (4 - grid.dim())]


@never_traced
def _wholly_shown(mask: Any, partial: Tensor, shape: Shape, band: Band) -> Tensor:
    """The partial blocks that `mask_mod` shows. It is an error if it cuts through one inside the band."""
    from torch.nn.attention.flex_attention import create_mask

    if not partial.any():
        return partial
    # Even a mask made for one row or head has its mask_mod asked about all of the call's.
    shown = partial.expand(*(size if own == 1 else -1 for own, size in zip(partial.shape, shape[:2])), -1, -1).clone()
    (q_length, k_length), (left, right, top_left), device = shape[2:], band, partial.device
    rows, keys = map(min, mask.BLOCK_SIZE, shape[2:])
    for chunk in shown.nonzero().split(max(1, _SCORES_AT_ONCE // (rows * keys))):
        b, h, row, column = chunk.unbind(1)
        q_at = (row[:, None] * rows + torch.arange(rows, device=device)).clamp(max=q_length - 1)
        k_at = (column[:, None] * keys + torch.arange(keys, device=device)).clamp(max=k_length - 1)
        allowed = create_mask(_on_blocks(mask.mask_mod, b, h, q_at, k_at), len(chunk), 1, rows, keys, device)[:, 0]
        diagonal = q_at[:, :, None] + (0 if top_left else k_length - q_length)
        inside = k_at[:, None] >= diagonal - (q_length + k_length if left is None else left)
        inside &= k_at[:, None] <= diagonal + (q_length + k_length if right is None else right)
        shows, hides = ((inside & side).flatten(1).any(1) for side in (allowed, ~allowed))
        if (cut := chunk[shows & hides]).numel():
            raise ValueError(
                f"block_mask's mask_mod hides only part of block {tuple(cut[0].tolist())} (batch, head, query block, "
                f"key block), and anyattn does not run a mask_mod: say what it hides with causal= or window=, or pass "
                f"block_mask=anyattn.BlockMask(flex_mask.to_dense().bool(), flex_mask.BLOCK_SIZE) and a token mask="
            )
        shown[b, h, row, column] = shows
    return shown


def _on_blocks(mask_mod: Any, b: Tensor, h: Tensor, q_at: Tensor, k_at: Tensor) -> Any:
    """`mask_mod` with a list of blocks in place of its batch."""
    return lambda block, _, row, key: mask_mod(b[block], h[block], q_at[block, row], k_at[block, key])
