"""The work list covers every token once, whether or not the host knows the lengths."""

import random

import pytest
import torch

import anyattn as aa
from anyattn.core.describe import describe
from anyattn.core.packing import Snapshot
from tests.harness import device_for, inputs


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("known", [False, True])
def test_tiles_cover_each_sequence_longest_first(seed, known):
    device, rng = device_for("triton"), random.Random(seed)
    from anyattn.kernels.common.tiles import tile_list
    from anyattn.kernels.plan import Plan

    lengths = [rng.choice([0, 1, 64, 65, rng.randint(0, 2500)]) for _ in range(rng.choice([1, 20, 300]))]
    spare, fold, short = rng.choice([0, 130]), rng.choice([1, 3]), rng.choice([0, 64, 192])
    packing = aa.Packing.from_lengths(lengths).to(device)
    packing = packing.snapshot(packing.device) if known else Snapshot(packing.cu_seqlens)
    call = describe(*inputs(device, (sum(lengths) + spare,), heads=1, kv_heads=1, size=1), packing=packing)

    starts = packing.cu_seqlens.tolist()
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    runs = [(starts[index], lengths[index]) for index in order if lengths[index] > short] + [(starts[-1], spare)]
    expected = {
        "q": [[start, length, place] for start, length in runs for place in range(-(-length * fold // 64))],
        "whole": [
            [starts[index], lengths[index], place]
            for index in order
            if lengths[index] <= short
            for place in range(-(-lengths[index] // 64))
        ],
    }
    for axis, rows in expected.items():
        plan = Plan(call[:2], packings=(packing, packing))
        call = call._replace(packing=plan.packings[0], kv_packing=plan.packings[1])
        table, size = tile_list(call._replace(q=plan.inputs[0]), axis, 64, fold if axis == "q" else 1, short)
        (table,) = plan.load([table]).run(call[:2], (packing, packing))
        assert size == len(table) > len(rows)
        assert table[: len(rows), [0, 1, 5]].tolist() == rows
        assert torch.count_nonzero(table[len(rows) :]) == 0
