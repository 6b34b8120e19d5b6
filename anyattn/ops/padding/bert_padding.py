"""Padding with the signatures and returns of `flash_attn.bert_padding`."""

import math
from typing import Any

import torch
from torch import Tensor

from anyattn.compat.modes import is_plain
from anyattn.core.integers import as_int, as_integers, on_host, require
from anyattn.core.memo import TensorMemo
from anyattn.core.memory import savable
from anyattn.core.offsets import check_mask, running_offsets
from anyattn.core.packing import Packing
from anyattn.dispatch.padding import check_rank, holds, packing_of_mask
from anyattn.dispatch.padding.host_rows import INDEXABLE
from anyattn.dispatch.padding.rows import gather
from anyattn.platforms.selection import platform_for

# For the indices that `unpad_input` returned: the token at each padded position, `[B, S]`. Only on the host, where an
# edit that torch does not count can still be seen.
_slots: TensorMemo[Tensor] = TensorMemo()


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """hidden_states: `[B, S, ...]`; the masks: `[B, S]`, non-zero at real and at allocated but unused tokens.

    Returns the kept tokens `[T, ...]`, their int64 places `[T]` in the flattened batch, int32 offsets `[B + 1]`, the
    longest length, and int32 `[B]` counts of `attention_mask` alone. A device mask costs one sync.
    """
    _check("hidden_states", hidden_states, 2, "[B, S, ...]")
    mask = _mask("attention_mask", attention_mask, hidden_states)
    kept = mask
    if unused_mask is not None:
        check_mask(mask)
        check_mask(unused_mask := _mask("unused_mask", unused_mask, hidden_states))
        kept = mask.logical_or(unused_mask)
    packing, lengths = packing_of_mask(kept)
    tokens = platform_for(hidden_states.device).unpad(hidden_states, packing)  # the device has idled since the sync
    indices, slots = packing.padded_maps()
    if indices.is_cpu:
        _slots.put(indices, slots)
    used = lengths if unused_mask is None else mask.bool().sum(1, dtype=torch.int32)
    return tokens, indices, packing.parts[0], packing.max_length, used


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """hidden_states: `[T, ...]` -> `[batch, seqlen, ...]`: token `t` at flat place `indices[t]`, zeros elsewhere."""
    return put_rows("hidden_states", hidden_states, indices, (as_int("batch", batch), as_int("seqlen", seqlen)))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """input: `[N, ...]` -> `[len(indices), ...]`. The gradients of a repeated index add up."""
    _check("input", input, 1, "[N, ...]")
    rows = input.shape[0]
    if (slots := _known_slots(indices, (rows,), input)) is not None:
        return gather(input, 1, indices, slots)
    return input.index_select(0, _checked(indices, rows, input))


def rearrange(tensor: Any, pattern: str, **axes_lengths: Any) -> Any:
    """`einops.rearrange`: `rearrange(x, "b s ... -> (b s) ...")` turns `[B, S, ...]` into `[B * S, ...]`."""
    if pattern == "b s ... -> (b s) ..." and not axes_lengths and isinstance(tensor, Tensor) and tensor.dim() >= 2:
        return tensor.flatten(0, 1)  # what precedes `index_first_axis`; einops takes as long as that does
    import einops

    return einops.rearrange(tensor, pattern, **axes_lengths)


def put_rows(name: str, values: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """values: `[T, ...]` -> `[*shape, ...]`, zeros but at the flat places `indices`."""
    slots = _known_slots(indices, shape, values) if isinstance(values, Tensor) else None
    if slots is not None and values.dim() and values.shape[0] == indices.shape[0]:
        return _padded(values, indices, slots)
    _check(name, values, 1, "[T, ...]")
    indices = _checked(indices, math.prod(shape), values)
    if not holds(indices.shape[0] == values.shape[0]):
        raise ValueError(
            f"{name} must have a row for each of the {len(indices)} indices, got shape {tuple(values.shape)}"
        )
    if _too_small_for_a_map(values, math.prod(shape)) and not platform_for(values.device).overrides("pad"):
        places = indices.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        return values.new_zeros(math.prod(shape), *values.shape[1:]).scatter_(0, places, values).unflatten(0, shape)
    tokens = torch.arange(indices.shape[0], device=indices.device)
    slots = indices.new_full((math.prod(shape),), -1).scatter(0, indices, tokens).view(shape)
    return _padded(values, indices, slots)


def _padded(values: Tensor, indices: Tensor, slots: Tensor) -> Tensor:
    """Only a platform's own `pad` needs offsets, which cost more launches than the padding does."""
    if (
        torch.compiler.is_compiling()
        or slots.dim() != 2
        or not (platform := platform_for(values.device)).overrides("pad")
    ):
        return gather(values, 1, slots, indices)
    offsets = running_offsets((slots >= 0).sum(1, dtype=torch.int32), torch.int32)
    return platform.pad(values, Packing.from_maps(indices, slots, offsets))


def _check(name: str, x: Tensor, rank: int, layout: str) -> None:
    check_rank(name, x, rank, layout)
    platform_for(x.device)  # a first use chooses and patches the platform


def _too_small_for_a_map(values: Tensor, rows: int) -> bool:
    """Whether a map of slots would cost the host more than writing the rows twice costs a device."""
    if values.is_cpu or not is_plain(values) or values.dtype not in INDEXABLE:
        return False
    return rows * math.prod(values.shape[1:]) * values.element_size() < 2**24


def _known_slots(indices: Tensor, shape: tuple[int, ...], x: Tensor) -> Tensor | None:
    slots = _slots.get(indices) if isinstance(indices, Tensor) else None
    if slots is None or slots.device != x.device:
        return None
    return slots if slots.shape == shape else slots.view(shape) if slots.numel() == math.prod(shape) else None


def _checked(indices: Tensor, rows: int, x: Tensor) -> Tensor:
    """On a device, torch's own indexing checks the range."""
    indices = as_integers("indices", indices)
    if on_host(indices):
        require((indices >= 0) & (indices < rows), f"indices must be at least 0 and below {rows}", indices)
    if indices.dtype != torch.int64 or indices.device != x.device:
        indices = indices.to(x.device, torch.int64)
    return savable(indices.contiguous())


def _mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    mask = mask if isinstance(mask, Tensor) else torch.as_tensor(mask)
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must be hidden_states' [B, S] = {tuple(hidden_states.shape[:2])}, got shape {tuple(mask.shape)}"
        )
    return mask if mask.device == hidden_states.device else mask.to(hidden_states.device)
