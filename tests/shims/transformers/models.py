"""Tiny random models, and the comparison of anyattn with eager."""

import copy
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import DEVICE

transformers = pytest.importorskip("transformers")

from anyattn.shims.transformers import register, unpad_model  # noqa: E402

register()

RELEASE = tuple(map(int, transformers.__version__.split(".")[:2]))
OLD = RELEASE < (5,)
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
    "gemma3n_text": DECODER
    | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    | {"activation_sparsity_pattern": [0.0, 0.0], "layer_types": ["sliding_attention", "full_attention"]},
    "mamba": SMALL | {"state_size": 4},
    "gpt2": SMALL,
    "mixtral": DECODER | EXPERTS | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "cohere": DECODER | {"logit_scale": 0.3},
    "bloom": {"vocab_size": VOCAB, "hidden_size": 32, "n_head": 2, "initializer_range": 0.3},
    "bert": SMALL,
    "roberta": SMALL,
    "modernbert": SMALL | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"vocab_size": VOCAB, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
    "bart": {"vocab_size": VOCAB, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
DECODERS = ["llama", "qwen3", "mistral", "gemma2", "gpt_oss", "phimoe", "llama4_text", "gpt2"]
ENCODERS = ["bert", "modernbert"]


def pair(name, kind=None, first="anyattn", **changes):
    """The same weights on the `first` implementation and on eager."""
    if OLD and first == "anyattn" and name in ("bert", "roberta", "modernbert", "t5", "phimoe"):
        pytest.skip("in transformers 4, this model has attention code of its own")
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name] | changes)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    kind = kind or ("Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if "bert" in name else "CausalLM")
    return pair_of(getattr(transformers, f"AutoModelFor{kind}"), config, first)


def pair_of(kind, config, first="anyattn"):
    experts = {} if OLD else {"experts_implementation": "eager"}
    ours, eager = (kind.from_config(copy.deepcopy(config), attn_implementation=x, **experts) for x in (first, "eager"))
    ours.load_state_dict(eager.state_dict())
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def gemma3():
    """Its image tokens see each other in both directions."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=vision | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=VOCAB - 1,
    )
    models = pair_of(transformers.AutoModelForImageTextToText, config)
    projection = torch.randn(32, 32)
    for model in models:  # it starts as zeros
        model.model.multi_modal_projector.mm_input_projection_weight.data.copy_(projection)
    ids = tokens(2, 10)
    ids[:, 4:8] = VOCAB - 1
    pixels = torch.randn(2, 3, 16, 16, device=DEVICE)
    return models, {"input_ids": ids, "pixel_values": pixels, "token_type_ids": (ids == VOCAB - 1).long()}


def llava():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=DECODER | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        image_token_index=VOCAB - 1,
        vision_feature_layer=-1,
    )
    ids = tokens(2, 10)
    ids[:, 4:8] = VOCAB - 1
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    return pair_of(transformers.AutoModelForImageTextToText, config), inputs


def qwen_vl():
    """Its tower takes offsets only from flash attention, and its positions have three axes."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_scaling" if OLD else "rope_parameters": rope},
        vision_config={"depth": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
        | {"patch_size": 2, "window_size": 4, "fullatt_block_indexes": [1], "initializer_range": 0.3},
        image_token_id=VOCAB - 1,
        vision_start_token_id=VOCAB - 2,
    )
    ids = tokens(2, 10)
    ids[:, 3], ids[:, 4:8] = VOCAB - 2, VOCAB - 1
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.randn(32, 24, device=DEVICE),
        "image_grid_thw": rows("144", "144"),
    }
    inputs |= {} if OLD else {"mm_token_type_ids": (ids == VOCAB - 1).int()}
    return pair_of(transformers.AutoModelForImageTextToText, config), inputs


def tokens(*shape):
    return torch.randint(3, VOCAB - 4, shape).to(DEVICE)


def rows(*texts):
    """`rows("011", "110")` is a padding mask."""
    return torch.tensor([[int(digit) for digit in text] for text in texts], device=DEVICE)


def positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)


PADDINGS = {
    "right": ("1111111000", "1111111111", "1110000000"),
    "left": ("0001111111", "0111111111", "0000000111"),
    "gapped": ("1100111011", "0111111100", "1111000000"),
}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "dropout": 0.0, "dropout_rate": 0.0}
NO_DROPOUT |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def batch(padding="right"):
    """With a label on each real token that follows a real one."""
    mask = rows(*PADDINGS[padding])
    ids = tokens(*mask.shape) * mask
    labelled = (mask * torch.nn.functional.pad(mask[:, :-1], (1, 0))).bool()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~labelled, -100)}


def unpadded(name, kind=None, logits=True, **changes):
    ours, eager = pair(name, kind, "eager" if OLD and name not in DECODERS else "anyattn", **NO_DROPOUT | changes)
    return ours, eager, unpad_model(ours, logits=logits)


def tokens_seen(module):
    """How many tokens each later call of the module's first part gets. A hook on a layer would keep it padded."""
    seen = []
    module = next(x for x in module.modules() if hasattr(x, "weight"))
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    return seen


def last_layer(model, handle):
    return model.get_submodule(handle.unpadded[-1])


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


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result


def syncs(run):
    """The places in our code where `run()` waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]
    return [place for place in places if "site-packages" not in place and "dist-packages" not in place]
