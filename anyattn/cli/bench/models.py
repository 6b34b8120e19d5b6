"""Attention calls as real models make them, and seeded draws from the space that such models span."""

import dataclasses
import random
from typing import Any

from anyattn.cli.bench.workloads import Workload

DRAWN = "drawn"  # what the name of each drawn call starts with
DRAWS = 40

# fmt: off
REAL = [
    Workload("chat-small-fp16", "packed", 14, 2, 64, True, tokens=16384, median=300, seqlen=4096, dtype="float16"),
    Workload("gemma3-local", "packed", 8, 4, 256, True, tokens=16384, median=1200, seqlen=8192, window=1024),
    Workload("mla-packed", "packed", 16, 16, 192, True, tokens=16384, median=1500, seqlen=8192, value_dim=128),
    Workload("oss-full", "packed", 64, 8, 64, True, tokens=16384, median=2000, seqlen=8192, sinks=True),
    Workload("phi-packed", "packed", 32, 32, 96, True, tokens=16384, median=600, seqlen=4096),
    Workload("vl-vision", "packed", 16, 16, 80, False, tokens=32768, median=1024, seqlen=5120),
    Workload("modernbert-local", "packed", 12, 12, 64, False, tokens=65536, median=400, seqlen=8192, window=65),
    Workload("alibi-packed", "packed", 16, 16, 128, True, tokens=16384, median=600, seqlen=2048, alibi=True),
    Workload("minilm-packed", "packed", 12, 12, 32, False, tokens=65536, median=40, seqlen=256, dropout=0.1),
    Workload("head512", "dense", 8, 2, 512, True, batch=2, seqlen=4096),
    Workload("gpt2-dropout", "dense", 12, 12, 64, True, batch=32, seqlen=1024, dropout=0.1),
    Workload("siglip", "dense", 16, 16, 72, False, batch=64, seqlen=729),
    Workload("whisper-encoder", "dense", 20, 20, 64, False, batch=16, seqlen=1500, dtype="float16"),
    Workload("video-cross", "padded", 40, 40, 128, False, batch=1, seqlen=32760, kv_seqlen=512, median=100),
    Workload("dit-masked", "padded", 24, 24, 128, False, batch=2, seqlen=4352, median=4000, additive=True),
    Workload("bert-additive", "padded", 16, 16, 64, False, batch=64, seqlen=384, median=150, additive=True,
             dropout=0.1),
    Workload("t5-train", "padded", 12, 12, 64, False, batch=32, seqlen=512, median=250, bias=True, dropout=0.1),
    Workload("t5-long", "dense", 16, 16, 64, False, batch=8, seqlen=1024, bias=True),
    Workload("swin", "dense", 4, 4, 32, False, batch=4096, seqlen=49, bias=True),
    Workload("triangle", "padded", 4, 4, 32, False, batch=384, seqlen=384, median=350, bias=True),
    Workload("vit-float32", "dense", 6, 6, 64, False, batch=128, seqlen=257, dtype="float32"),
]
# fmt: on


def draw(seed: int, count: int = DRAWS) -> list[Workload]:
    """Two decoders for each text encoder, vision or audio encoder, and diffusion model. More extends the same list."""
    rng, families = random.Random(f"{DRAWN}/{seed}"), (_decoder, _text_encoder, _decoder, _vision, _diffusion)
    drawn = (_sized(rng, families[index % len(families)](rng)) for index in range(count))
    return [dataclasses.replace(one, name=f"{DRAWN}{index:02}-{_label(one)}") for index, one in enumerate(drawn)]


def _pick(rng: random.Random, *choices: Any) -> Any:
    return rng.choice(choices)


def _decoder(rng: random.Random) -> Workload:
    head_dim = _pick(rng, 64, 64, 64, 80, 96, 128, 128, 128, 128, 128, 192, 256, 256)
    pairs = [(kv * group, kv) for kv in (1, 2, 3, 4, 8, 10, 12, 16, 32) for group in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)]
    pairs = [(heads, kv) for heads, kv in pairs if 512 <= heads * head_dim <= 8192 and heads <= 64]
    heads, kv_heads = rng.choice([(heads, kv) for heads, kv in pairs if head_dim != 192 or heads == kv])
    layout = _pick(rng, "packed", "packed", "packed", "dense", "dense", "masked")
    window, dropout = {"window": _pick(rng, 128, 512, 1024, 4096)}, {"dropout": 0.1}
    if layout == "masked":
        seqlen, options = _pick(rng, 512, 768, 1100, 2048), _pick(rng, {}, {}, {"additive": True}, dropout)
    else:
        seqlen = _pick(rng, 1024, 2048, 3000, 4096, 8192, 16384)
        options = _pick(rng, *[{}] * 7, window, window, {"softcap": 50.0}, {"sinks": True}, {"alibi": True}, dropout)
    value_dim = 128 if head_dim == 192 else 0  # latent attention
    return Workload("", layout, heads, kv_heads, head_dim, True, seqlen=seqlen, value_dim=value_dim, **options)


def _text_encoder(rng: random.Random) -> Workload:
    heads, head_dim = _pick(rng, 6, 8, 12, 12, 16, 20, 32), _pick(rng, 32, 64, 64, 64, 128)
    if rng.random() < 0.5:
        layout, seqlen = "packed", _pick(rng, 128, 256, 512, 2048, 8192)
        options = _pick(rng, {}, {}, {"dropout": 0.1}, {"window": _pick(rng, 65, 129, 257)}, {"alibi": True})
    else:
        layout, seqlen = "padded", _pick(rng, 77, 128, 200, 384, 512, 1024)
        options = _pick(rng, {}, {"additive": True}, {"bias": True}) | _pick(rng, {}, {"dropout": 0.1})
    return Workload("", layout, heads, heads, head_dim, False, seqlen=seqlen, **options)


def _vision(rng: random.Random) -> Workload:
    heads, head_dim = _pick(rng, 3, 6, 8, 12, 16, 16, 24), _pick(rng, 32, 64, 64, 64, 72, 80, 88, 96, 128)
    if rng.random() < 0.2:  # images at their own resolutions
        return Workload("", "packed", heads, heads, head_dim, False, seqlen=_pick(rng, 1024, 4096, 9216))
    seqlen = _pick(rng, 49, 64, 144, 197, 257, 499, 577, 729, 1025, 1370, 1500, 4096)
    bias = seqlen < 600 and rng.random() < 0.4
    return Workload("", "dense", heads, heads, head_dim, False, seqlen=seqlen, bias=bias)


def _diffusion(rng: random.Random) -> Workload:
    unets = (8, 40), (8, 80), (8, 160), (10, 64), (20, 64), (1, 512)
    heads, head_dim = _pick(rng, *unets, (16, 72), (24, 64), (30, 64), (12, 128), (24, 128), (24, 96))
    seqlen = _pick(rng, 256, 1024, 1178, 4096, 4429, 9216, 17776)
    keys = _pick(rng, 0, 0, 0, 77, 120, 300, 512) if heads > 1 else 0
    layout = "padded" if heads > 1 and rng.random() < 0.4 else "dense"
    additive = layout == "padded" and rng.random() < 0.6
    return Workload("", layout, heads, heads, head_dim, False, seqlen=seqlen, kv_seqlen=keys, additive=additive)


def _sized(rng: random.Random, workload: Workload) -> Workload:
    """With a dtype, lengths, and a batch whose queries hold 2^24 to 2^26 elements."""
    tokens = max(workload.seqlen, int(2 ** rng.uniform(24, 26)) // (workload.heads * workload.head_dim))
    float32 = ["float32"] * (not workload.causal and not workload.ragged and workload.seqlen <= 1500)
    sizes: dict[str, Any] = {"tokens": tokens} if workload.ragged else {"batch": tokens // workload.seqlen}
    if workload.layout != "dense":
        sizes["median"] = round((workload.kv_seqlen or workload.seqlen) * rng.uniform(0.06, 0.6))
    return dataclasses.replace(workload, dtype=_pick(rng, *["bfloat16"] * 4, "float16", *float32), **sizes)


def _label(workload: Workload) -> str:
    """Such as `packed-s4096-h32kv8-d128-causal-window512`."""
    lengths = f"s{workload.seqlen}" + (f"k{workload.kv_seqlen}" if workload.kv_seqlen else "")
    heads = f"h{workload.heads}" + (f"kv{workload.kv_heads}" if workload.kv_heads != workload.heads else "")
    size = f"d{workload.head_dim}" + (f"v{workload.value_dim}" if workload.value_dim else "")
    flags = ("causal", "additive", "bias", "alibi", "softcap", "sinks", "dropout")
    words = [workload.layout, lengths, heads, size, *(flag for flag in flags if getattr(workload, flag))]
    words += [f"window{workload.window}"] if workload.window else []
    return "-".join(words if workload.dtype == "bfloat16" else [*words, workload.dtype])
