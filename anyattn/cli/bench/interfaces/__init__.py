"""The interfaces suite: every public function and shim, small and large, in wall time with syncs included."""

import importlib.util

import torch

from anyattn.cli.bench import timing
from anyattn.cli.bench.interfaces import attention, padding, shims
from anyattn.cli.bench.interfaces.case import Case
from anyattn.cli.bench.interfaces.startup import Startup
from anyattn.cli.bench.peers import serving
from anyattn.cli.bench.rows import OURS, Row, WorkloadRow
from anyattn.cli.bench.workloads import HEADLINE, Workload

_BY_SIZE = {
    "sdpa": ("sdpa", attention.sdpa),
    "sdpa-masked": ("sdpa", attention.masked_sdpa),
    "patch-sdpa": ("sdpa", attention.patched_sdpa),
    "attention": ("sdpa", attention.dense),
    "attention-window": ("formula", attention.window),
    "attention-softcap": ("formula", attention.softcap),
    "attention-sinks": ("formula", attention.sinks),
    "attention-bias": ("formula", attention.bias),
    "neighborhood": ("formula", attention.neighborhood),
    "spatio-temporal": ("formula", attention.spatio_temporal),
    "topk-blocks": ("sdpa", attention.topk_blocks),
    "merge": ("formula", attention.merge),
    "compiled": ("torch", shims.compiled),
    "flash-dense": ("sdpa", shims.flash_dense),
    "flash-varlen": ("torch", shims.flash_varlen),
    "flash-kvcache": ("sdpa", shims.flash_kvcache),
    "flash-rotary": ("formula", shims.rotary),
    "flash-cross-entropy": ("torch", shims.cross_entropy),
    "transformers": ("sdpa", shims.transformers_llama),
}
_PACKINGS = {
    "from-mask": padding.from_mask,
    "from-position-ids": padding.from_position_ids,
    "from-lengths": padding.from_lengths,
}
_SMALL_PACKED = Workload("packed-small", "packed", 8, 8, 64, True, tokens=300, median=40, seqlen=128)


def rows(seed: int, device: torch.device, tokens: int | None) -> list[Row]:
    """`tokens` is the large size; without it, one that keeps an accelerator busy."""
    sizes = {"small": (2, 72), "large": (1, tokens) if tokens else (8, 4000)}
    found: list[Row] = [Startup(seed), *_packed_rows(seed, device, tokens), *_padding_rows(seed, tokens)]
    for name, (peer, build) in _BY_SIZE.items():
        if name != "transformers" or importlib.util.find_spec("transformers"):
            found += [Case(f"{name}-{size}", seed, peer, build, shape) for size, shape in sizes.items()]
    for name, build in _PACKINGS.items():
        for size, shape in {"small": sizes["small"], "large": (96, tokens or 4000)}.items():
            found.append(Case(f"{name}-{size}", seed, "torch", build, shape))
    return found


def _packed_rows(seed: int, device: torch.device, tokens: int | None) -> list[Row]:
    contenders = OURS, *serving(("torch-fa2", "padded", "loop"), _SMALL_PACKED, device)
    found: list[Row] = [WorkloadRow(_SMALL_PACKED, seed, contenders, timer=timing.wall_ms)]
    if device.type != "cpu":
        return [*found, WorkloadRow(_SMALL_PACKED, seed, contenders, "packed-small-host", timing.host_ms)]
    for workload in HEADLINE:
        if tokens and workload.name in ("encoder-short", "sft-packed"):
            small = workload.shrunk(tokens)
            for peer in contenders[1:]:
                found.append(WorkloadRow(small, seed, (OURS, peer), f"{small.name}-{peer}", timing.wall_ms))
    return found


def _padding_rows(seed: int, tokens: int | None) -> list[Row]:
    large = [(4, tokens, 768)] if tokens else [(128, 512, 768), (16, 4096, 4096), (4, 2048, 151936)]
    small, ids = (4, 72, 96), (64, tokens or 4096, 1)
    shapes = {
        padding.unpad_and_pad: [small, large[0]],
        padding.index_first_axis: [small, large[0]],
        padding.unpad_input: [small, ids, *large],
        padding.pad_input: [small, ids, *large],
        padding.round_trip: [small, *large],
    }
    return [
        Case(f"{build.__name__.replace('_', '-')}-{'x'.join(map(str, shape))}", seed, "gather-scatter", build, shape)
        for build, listed in shapes.items()
        for shape in listed
    ]
