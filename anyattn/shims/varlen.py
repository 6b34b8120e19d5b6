"""`torch.nn.attention.varlen`, on every platform and every version of torch."""

import importlib
import inspect
from typing import Any, NamedTuple

from torch import Tensor

from anyattn.core.undo import Undo
from anyattn.ops.attention import attention
from anyattn.shims.flash_attn._conventions import keywords_of, sequences_of, to_flash_lse

__all__ = ["AuxRequest", "patch", "varlen_attn"]


class AuxRequest(NamedTuple):
    """What `varlen_attn` returns beside its output."""

    lse: bool = False


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    return_aux: AuxRequest | None = None,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """query: `[T, H, D]`; key, value: `[Tk, Hk, D]` -> `[T, H, D]`, and on request lse `[H, T]`.

    A window of `(-1, 0)` is causal, as is torch 2.10's `is_causal`. Grouped heads are served without the flag.
    `seqused_k` (`[B]`) says how many of each sequence's keys count. With `block_table` (`[B, pages per row]`), key and
    value are `[pages, page size, Hk, D]`. The two maxima are not read. `num_splits=1` makes the call
    deterministic, so that a sequence's result does not depend on its batch.
    """
    key, value, packings = sequences_of(key, value, cu_seq_q, cu_seq_k, seqused_k, block_table)
    with_lse = return_aux is not None and return_aux.lse
    keywords = keywords_of(packings, 0.0, scale, is_causal, window_size, None, None, num_splits == 1, with_lse)
    if keywords["window"] is not None and keywords["window"][1] == 0:
        keywords["causal"] = True
    results = attention(query, key, value, **keywords)
    return (results[0], to_flash_lse(results[1])) if with_lse else results


def patch() -> Undo:
    """Puts `varlen_attn` in place of torch's, for code that imports it later, unless torch's takes more arguments."""
    module: Any = importlib.import_module("torch.nn.attention.varlen")
    original = module.varlen_attn
    if inspect.signature(original).parameters.keys() <= inspect.signature(varlen_attn).parameters.keys():
        module.varlen_attn = varlen_attn
    return Undo(lambda: setattr(module, "varlen_attn", original))
