"""Runs every text architecture of the installed transformers against "eager", with small random weights, on a CPU.

    python benchmarks/transformers_architectures.py results.jsonl             # continues where the file ends
    python benchmarks/transformers_architectures.py results.jsonl --only llama t5

Each is trained for a step under `unpad_model` on right, left and gapped padding; and on right padding without logits,
and with attn_implementation="anyattn" alone. The real tokens' outputs, the loss and every gradient must be eager's.
"""

import argparse
import copy
import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from anyattn.shims.transformers import register, unpad_model

HEADS = "CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"
MOST_PARAMETERS, LAYERS = 40_000_000, 4
SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size emb_dim dim word_embed_proj_dim projection_dim lru_width "
    "out_hidden_size pooler_hidden_size true_hidden_size intra_bottleneck_size cross_attention_hidden_size "
    "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp dense_intermediate_size d_inner "
    "ffn_hidden_size expert_ffn_hidden_size moe_shared_expert_intermediate_size mlp_dim dff",
    16: "head_dim d_kv d_head v_head_dim global_head_dim kv_lora_rank q_lora_rank o_lora_rank kv_channels qk_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_head mamba_head_dim index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window local_attention mamba_n_heads "
    "mamba_num_heads attention_chunk_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads num_kv_heads "
    "decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads index_n_heads "
    "linear_num_value_heads num_global_key_value_heads encoder_layers decoder_layers num_decoder_layers depth "
    "num_encoder_layers n_shared_experts num_experts_per_token",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups o_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    200: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size entity_vocab_size",
}
UNSET = ["head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "vocab_size"]
EXTRA: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"layer_types": ["full_attention"] * 3},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "xmod": {"default_language": "en_XX"},
}
# Tried in turn. Other settings may assume wider heads, as Qwen-VL's rotary sections do, or refer to a late layer.
ATTEMPTS = [(1, LAYERS), (8, LAYERS), (4, LAYERS), (1, 100)]
MASKS = {
    "right": ["111111111111", "111111100000", "111000000000"],
    "left": ["111111111111", "000001111111", "000000000111"],
    "gapped": ["111111111111", "110001111100", "011100110000"],
}


def shrunk(config: Any, scale: int, layers: int) -> dict[str, Any]:
    """Keywords for a small configuration with the same kinds of layer, and no dropout."""
    sizes = {name: size * scale if 8 <= size <= 32 else size for size, names in SIZES.items() for name in names.split()}
    values, changes = config.to_dict(), {}
    count = next((name for name in ("num_hidden_layers", "num_layers", "n_layer", "n_layers") if name in values), None)
    if "qk_rope_head_dim" in values and values.get("head_dim") == values["qk_rope_head_dim"]:
        sizes["head_dim"] = sizes["qk_rope_head_dim"]
    for name, value in values.items():
        if name in config.sub_configs and value is not None:
            changes[name] = {"model_type": value.get("model_type"), **shrunk(getattr(config, name), scale, layers)}
        elif name in sizes and (type(value) is int or (value is None and name in UNSET)):
            changes[name] = sizes[name]
        elif type(value) is float and any(word in name for word in ("drop", "jitter", "noise")):
            changes[name] = 0.0
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            changes[name] = value if type(value) is int and value < 4 else 1 + (name != "pad_token_id")
        elif count and isinstance(value, list) and len(value) == values[count] > layers:
            kinds = [item for place, item in enumerate(value) if item not in value[:place]]
            changes[name] = (kinds * layers)[:layers]
    return changes | ({count: min(values[count], layers)} if count and type(values[count]) is int else {})


def model_class(name: str) -> Any:
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    if configuration_auto.CONFIG_MAPPING[name].model_type in tables[2]:
        tables = tables[2:]
    elif name in tables[1]:
        tables = tables[1:]
    elif name in tables[3]:
        tables = tables[3:]
    found = next((table[name] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if name in table), None)
    return found and getattr(transformers, found if isinstance(found, str) else found[0], None)


def batch(model: Any, padding: str) -> dict[str, torch.Tensor]:
    mask = torch.tensor([[int(digit) for digit in row] for row in MASKS[padding]])
    ids = torch.randint(10, 100, mask.shape, generator=torch.Generator().manual_seed(0))
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
    inputs = {"input_ids": ids.masked_fill(mask == 0, pad_id or 0), "attention_mask": mask}
    parameters = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": inputs["input_ids"].roll(1, 0), "decoder_attention_mask": mask.roll(1, 0)}
        mask = mask.roll(1, 0)
    if "labels" in parameters and model.get_output_embeddings() is not None:
        inputs["labels"] = ids.masked_fill(mask * torch.nn.functional.pad(mask[:, :-1], (1, 0)) == 0, -100)
    return inputs


def step(model: Any, padding: str) -> dict[str, torch.Tensor]:
    inputs = batch(model, padding)
    model.zero_grad()
    torch.manual_seed(0)
    out, real = model(**inputs), inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
    results = {name: x for name, x in out.items() if isinstance(x, torch.Tensor) and x.is_floating_point()}
    results.pop("encoder_last_hidden_state", None)
    results = {name: x[real] if x.shape[:2] == real.shape else x for name, x in results.items()}
    loss = results["loss"] if "loss" in results else sum(x.sin().mean() for x in results.values())
    loss.backward()
    gradients = [(x.grad if x.grad is not None else torch.zeros_like(x)).flatten() for x in model.parameters()]
    return {name: x.detach() for name, x in results.items()} | {"gradients": torch.cat(gradients)}


def differences(got: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> Iterator[str]:
    for name in expected.keys() & got.keys() if "loss" in got else expected:
        error = (got[name] - expected[name]).norm() / expected[name].norm().clamp(min=1e-20)
        if not error < 1e-3:
            yield f"{name} by {error:.1e}"


def build(kind: Any, name: str, seed: int, *size: int) -> tuple[Any, dict[str, dict[str, torch.Tensor]]]:
    """The eager model, and its results for each padding on which they are finite."""
    default = configuration_auto.CONFIG_MAPPING[name]
    config = default(**shrunk(default(), *size) | EXTRA.get(name, {}))
    with torch.device("meta"):
        count = sum(x.numel() for x in kind._from_config(copy.deepcopy(config)).state_dict().values())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count} parameters")
    torch.manual_seed(seed)
    model = kind._from_config(config, attn_implementation="eager").float().train()
    with torch.no_grad():  # no weight stays 0 or negligible, which would hide a path between tokens
        for x in model.parameters():
            x += torch.randn_like(x) * (0.5 * x.shape[-1] ** -0.5 if x.dim() > 1 else 0.01 + 0.05 * x.abs())
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    expected = {padding: step(model, padding) for padding in MASKS}
    usable = {padding: x for padding, x in expected.items() if all(y.isfinite().all() for y in x.values())}
    weights = [x.data for x in model.parameters()]
    for x in model.parameters():
        x.data = x.data * (1 + 1e-7 * torch.randn_like(x))
    if any(differences(step(model, "right"), usable["right"])):
        raise RuntimeError("eager's own results do not survive rounding")
    for x, before in zip(model.parameters(), weights):
        x.data = before
    return model, usable


def check(name: str) -> dict[str, Any]:
    try:
        kind = model_class(name)
        if kind is None or not {"input_ids", "attention_mask"} <= inspect.signature(kind.forward).parameters.keys():
            return {"outcome": "not text"}
    except Exception:
        return {"outcome": "not text"}
    errors = []
    for size in ATTEMPTS:
        try:
            built = build(kind, name, 0, *size)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}"[:120])
            continue
        # Rounding can tip a ReLU or a router, which other weights do not repeat.
        result = compare_all(*built)
        return result if not result["wrong"] else compare_all(*build(kind, name, 1, *size)) | {"first": result["wrong"]}
    return {"outcome": "does not run on eager", "why": errors[0]}


def compare_all(model: Any, expected: dict[str, dict[str, torch.Tensor]]) -> dict[str, Any]:
    wrong: list[str] = []

    def compare(how: str, paddings: list[str]) -> None:
        for padding in filter(expected.__contains__, paddings):
            try:
                wrong.extend(f"{how}, {padding}: {x}" for x in differences(step(model, padding), expected[padding]))
            except Exception as error:
                wrong.append(f"{how}, {padding}: {type(error).__name__}: {error}"[:200])

    with unpad_model(model) as handle:
        compare("unpadded", ["left", "gapped", "right"])
        layers, reasons, last_call = len(handle.unpadded), handle.padded, handle.last_call
        with unpad_model(model, logits=False):
            compare("without logits", ["right"])
    model.set_attn_implementation("anyattn")
    compare("anyattn", ["right"])
    text = Counter(reason for reason in reasons.values() if not layers or not reason.startswith("it is not run"))
    outcome = "wrong" if wrong else "padded" if not layers or last_call else "partly unpadded" if text else "unpadded"
    return {"outcome": outcome, "layers": layers, "padded": text, "call": last_call, "wrong": wrong}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a line of JSON is added for each architecture")
    parser.add_argument("--only", nargs="+", help="model types to run, even if the file has them")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    register()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    results = {row["name"]: row for row in map(json.loads, lines)}
    for name in args.only or [name for name in configuration_auto.CONFIG_MAPPING_NAMES if name not in results]:
        results[name] = {"name": name, **check(name)}
        with args.results.open("a") as file:
            print(json.dumps(results[name]), file=file)
    counts = Counter(row["outcome"] for row in results.values())
    print(f"transformers {transformers.__version__}: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    for row in results.values():
        if row["outcome"] == "wrong":
            print(row["name"], *row["wrong"], sep="\n  ")


if __name__ == "__main__":
    main()
