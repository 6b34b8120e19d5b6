"""Which weights dropout keeps, defined so that every backend and every pass agrees.

A call draws one random int32 per query token, key token and head from torch's generator, and makes each odd. A weight
is kept when the wrapped product of its three numbers is at least `threshold`. The high bits of such products are
uniform and independent along every row, column and head, and they cost a kernel one multiplication a weight.
"""

import torch
from torch import Tensor

from anyattn.compat.modes import is_transformed


def draw_noise(q: Tensor, k: Tensor) -> Tensor:
    """int32 `[query tokens + key tokens + H]`."""
    return noise_of(noise_size(q, k), q.device)


def noise_size(q: Tensor, k: Tensor) -> int:
    return q.shape[:-2].numel() + k.shape[:-2].numel() + q.shape[-2]


def noise_of(size: int, device: torch.device) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (size,), dtype=torch.int32, device=device)


def split_noise(noise: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views shaped `q.shape[:-2]`, `k.shape[:-2]` and `[H]`."""
    queries, keys, heads = noise.split([q.shape[:-2].numel(), k.shape[:-2].numel(), q.shape[-2]])
    return queries.view(q.shape[:-2]), keys.view(k.shape[:-2]), heads


def scales(queries: Tensor, keys: Tensor, heads: Tensor, dropout: float, dtype: torch.dtype) -> Tensor:
    """Each weight's factor `[..., H, queries, keys]`, from parts of the noise that have been made odd."""
    product, least = queries[..., None, :, None] * heads.view(-1, 1, 1) * keys[..., None, None, :], threshold(dropout)
    # On a CPU, making and converting bools takes five times as long. But vmap has no rule for `ge_`.
    return (product >= least if is_transformed() else product.ge_(least)).to(dtype).mul_(kept_scale(dropout))


def threshold(dropout: float) -> int:
    return min(round(dropout * 2**32), 2**32 - 1) - 2**31


def kept_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0
