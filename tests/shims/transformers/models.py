"""Tiny random models, and the comparison of anyattn with eager."""

import copy

import pytest
import torch

from tests.harness import DEVICE

transformers = pytest.importorskip("transformers")

from anyattn.shims.transformers import register  # noqa: E402

register()

VOCAB = 64
SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": DECODER | EXPERTS | {"sliding_window": 4},
    "phimoe": DECODER | EXPERTS | {"sliding_window": 4},  # its window is only in the mask
    "llama4_text": DECODER | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 32},
    "gpt2": SMALL,
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"vocab_size": VOCAB, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "bart": {"vocab_size": VOCAB, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
DECODERS = ["llama", "qwen3", "mistral", "gemma2", "gpt_oss", "phimoe", "llama4_text", "gpt2"]
ENCODERS = ["bert", "modernbert"]


def pair(name, **changes):
    """The same weights on anyattn and on eager."""
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
        return pair_of(transformers.AutoModelForSeq2SeqLM, config)
    return pair_of(transformers.AutoModelForMaskedLM if name in ENCODERS else transformers.AutoModelForCausalLM, config)


def pair_of(kind, config):
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=name, experts_implementation="eager")
        for name in ("anyattn", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def tokens(*shape):
    return torch.randint(3, VOCAB - 4, shape).to(DEVICE)


def rows(*texts):
    """`rows("011", "110")` is a padding mask."""
    return torch.tensor([[int(digit) for digit in text] for text in texts], device=DEVICE)


def positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)


def separately(model, ids, lengths):
    """The logits of each document run alone, end to end in the shape of `ids`."""
    logits = [model(part[None]).logits[0] for part in ids.flatten().split(lengths)]
    return torch.cat(logits).unflatten(0, ids.shape)


def assert_near(got, expected, name="", tolerance=2e-4, scale=None):
    assert got.shape == expected.shape
    error, scale = (got - expected).abs().max(), scale or expected.abs().max()
    assert error <= tolerance * scale, f"{name}: error {error:.3g} at scale {scale:.3g}"


def assert_same(ours, got, eager, expected, tolerance=2e-4):
    """Two models' outputs agree, and so do their parameters' gradients."""
    assert_near(got, expected, "output", tolerance)
    weights = torch.randn_like(expected)
    for model, output in ((ours, got), (eager, expected)):
        model.zero_grad()
        output.backward(weights)
    largest = max(x.grad.abs().max() for x in eager.parameters() if x.grad is not None)
    for (name, a), b in zip(ours.named_parameters(), eager.parameters()):
        assert (a.grad is None) == (b.grad is None), name
        if b.grad is not None:
            assert_near(a.grad, b.grad, name, 10 * tolerance, b.grad.abs().max().clamp(min=1e-3 * largest))


def assert_match(ours, eager, where=..., **inputs):
    assert_same(ours, ours(**inputs).logits[where], eager, eager(**inputs).logits[where])
