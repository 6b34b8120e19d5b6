"""`flash_attn.bert_padding`."""

import torch
from torch import Tensor

from anyattn.core.integers import as_int, as_integers, require
from anyattn.core.packing import Packing
from anyattn.ops.padding.bert_padding import index_first_axis, pad_input, put_rows, rearrange, unpad_input

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """values: `[T, ...]` -> `[first_axis_dim, ...]`, zeros but at `indices`."""
    return put_rows("values", values, indices, (as_int("first_axis_dim", first_axis_dim),))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """input: `[N, ...]` -> `input[indices]`, and input itself."""
    return index_first_axis(input, indices), input


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for `[B, S, ...]` rows that each hold several documents from the left.

    A row of `attention_mask_in_length` (`[B, S]`) lists their lengths: `[[2, 3, 0, 0, 0, 0], [6, 0, 0, 0, 0, 0]]` gives
    the offsets `[0, 2, 5, 11]`.
    """
    lengths = as_integers("attention_mask_in_length", attention_mask_in_length, (2,))
    width, filled = lengths.shape[1], lengths.sum(1, keepdim=True)
    require(filled <= width, f"each row of attention_mask_in_length must add up to at most {width}", filled)
    tokens, indices, *_ = unpad_input(hidden_states, torch.arange(width, device=lengths.device) < filled)
    packing = Packing.from_lengths(lengths[lengths != 0].to(tokens.device))
    return tokens, indices, packing.cu_seqlens, packing.max_length
