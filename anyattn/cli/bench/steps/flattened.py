"""The peer that skips padding by hand: a collator joins the rows, and torch's packed attention keeps them apart."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyattn.cli.bench.steps.models import Batch
from anyattn.compat.operators import flash_forward

_NAME = "torch-packed"


def switch(model: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)
    model.set_attn_implementation(_NAME)


def collate(batch: Batch) -> Batch:
    """No row's first token has a causal label, so the shift of the labels crosses no border."""
    real = batch["attention_mask"].bool()
    lengths, positions = real.sum(1), real.cumsum(1) - 1
    tokens = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": positions}
    offsets = {"cu_seq_lens_q": F.pad(lengths.cumsum(0), (1, 0)).int(), "max_length_q": int(lengths.max())}
    return {name: x[real][None] for name, x in tokens.items()} | offsets


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> tuple[Tensor, None]:
    """q, k, v: `[1, H, T, D]` -> `[1, T, H, D]`. FlashAttention-2 on a GPU; elsewhere one call a sequence."""
    offsets, longest, dropout = options["cu_seq_lens_q"], options["max_length_q"], options["dropout"]
    if q.device.type == "cuda":
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        arguments = offsets, offsets, longest, longest, dropout, module.is_causal, False
        return flash_forward(q, k, v, *arguments)[0][None], None
    lengths = offsets.diff().tolist()
    outputs = [
        F.scaled_dot_product_attention(*sequence, None, dropout, module.is_causal, enable_gqa=True).transpose(1, 2)
        for sequence in zip(q.split(lengths, 2), k.split(lengths, 2), v.split(lengths, 2))
    ]
    return torch.cat(outputs, 1), None
