"""ModernBERT of transformers 4.57 on its flash path, which subclasses `RotaryEmbedding`, against its eager one."""

import json
from unittest import mock

import torch
import transformers

with mock.patch("torch.cuda.is_available", return_value=True), mock.patch("torch.version.cuda", "12"):
    assert transformers.utils.is_flash_attn_2_available()  # which it says only beside a GPU
with mock.patch("transformers.utils.is_flash_attn_2_available", return_value=True):
    from transformers.models.modernbert import modeling_modernbert


def results(implementation):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    options = {"local_attention": 8, "initializer_range": 0.2, "reference_compile": False}
    config = transformers.ModernBertConfig(vocab_size=99, pad_token_id=0, **sizes, **options)
    kind = modeling_modernbert.ModernBertModel
    with mock.patch.object(kind, "_check_and_adjust_attn_implementation", return_value=implementation):
        model = kind(config)
    ids, real = torch.randint(1, 99, (3, 20)), torch.arange(20) < torch.tensor([[20], [7], [13]])
    states = model(ids, real.long()).last_hidden_state[real]
    return states, torch.autograd.grad(states, model.layers[0].attn.Wqkv.weight, torch.randn_like(states))[0]


for ours, plain in zip(results("flash_attention_2"), results("eager")):
    assert 0 < (ours - plain).norm() < 0.02 * plain.norm()  # its flash path casts to bfloat16
print(json.dumps(modeling_modernbert.RotaryEmbedding.__module__))
