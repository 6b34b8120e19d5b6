"""Serves torch's `scaled_dot_product_attention` contract on a platform, by torch's own function where that is best."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyattn.core.sdpa import only_torch_serves, restore, translate

if TYPE_CHECKING:
    from anyattn.platforms.base import Platform

# Not `F.scaled_dot_product_attention`, which may be patched to lead here.
torch_sdpa = torch._C._nn.scaled_dot_product_attention


def run(platform: "Platform", query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    mask, dropout_p, is_causal, scale, enable_gqa = options
    if only_torch_serves(query, key, value, mask) or not (query.numel() and key.numel() and value.numel()):
        return torch_sdpa(query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    call, leading = translate(query, key, value, *options)
    return restore(platform.attend(call)[0], leading)
