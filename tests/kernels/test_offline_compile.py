"""Every kernel family builds for every target, and every row of the tile tables fits the target's shared memory.

Triton checks that only when it loads a kernel, so on a GPU that we do not have it would be the user who found out.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from anyattn.kernels.launch import Target
from anyattn.kernels.portable import tables
from anyattn.kernels.portable.tables import CLASSES, TABLES, TARGETS
from tests.sass import undefined_reads

BUILT = {
    *("forward", "query_gradient", "key_gradients", "_fill_table", "_classify", "_classify_ranges", "_add_up"),
    *("_list", "_gather", "_count", "_number", "merge_forward", "merge_backward", "_rotate", "_statistics"),
    *("_gradient", "_block_means", "_block_merits", "_best_blocks"),
}
ASSERTING = {"_cache_offsets", "_same_offsets", "_valid_offsets"}
AFTER_ASSERTS = {"_append"}  # like them, it runs on NVIDIA alone
TENSOR_MEMORY_COLUMNS = 512
# ComfyUI-Zluda sets the first, and the second is Triton 3.10's default. Neither may reach our kernels.
HOSTILE = {"TRITON_DEBUG": "1", "TRITON_DEFAULT_FP_FUSION": "0"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it takes minutes, and a GPU adds nothing to it")
@pytest.mark.parametrize("table", TABLES)
def test_the_kernels_build_and_fit(table, tmp_path, pytestconfig):
    # sm86 has sm89's table, shared memory and instructions, and the oldest and newest Triton build for it.
    targets = [arch for arch, (name, _) in TARGETS.items() if name == table and arch != "sm86"]
    rows = set(TABLES[table])
    if not pytestconfig.getoption("every_build"):
        targets, rows = targets[:1], {128}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.offline", *targets, "--rows", *map(str, rows)],
        env=environment | HOSTILE | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    for arch in targets:
        own = [one for one in kernels if one["target"] == arch]
        built = {one["kernel"] for one in own if "spilled_bytes" in one}
        assert built >= BUILT | (AFTER_ASSERTS if arch[:2] == "sm" else set())
        for name in ("forward", "query_gradient", "key_gradients", "bias_gradient"):
            assert {one["row"] for one in own if one["kernel"] == name and one["shared"] > 0} >= rows
        assert [one for one in own if one["shared"] > TARGETS[arch][1]] == []
        assert [one for one in own if (one["tensor_memory"] or 0) > TENSOR_MEMORY_COLUMNS] == []
        classes = {(row, case) for family, row, case in CLASSES if family == table and row in rows}
        assert {(one["row"], one["case"]) for one in own} >= classes
        assert [one for one in own if one.get("faults")] == []
        assert [one for one in own if one.get("registers", 255) <= 32 and one["spilled_bytes"] > 256] == []
        assert {one["kernel"] for one in own if one.get("asserts")} == (ASSERTING if arch[:2] == "sm" else set())
        assert all(one.get("fused", True) for one in own)
        assert {one["case"] for one in own if "spilled_bytes" in one} >= {"decoding", "cross"}
        assert any(one.get("wgmma") for one in own) == (arch == "sm90")


@pytest.mark.parametrize("arch", ["gfx803", "gfx900", "gfx906", "gfx90c"])
def test_chips_that_triton_cannot_compile_for_are_refused(arch, monkeypatch):
    monkeypatch.setattr(tables, "target", lambda device: Target("hip", arch, 60))
    assert arch in tables.unsupported(torch.device("meta"))


@pytest.mark.parametrize("arch", ["gfx908", "gfx90a", "gfx942", "gfx1031", "gfx1200"])
def test_other_amd_chips_are_served(arch, monkeypatch):
    monkeypatch.setattr(tables, "target", lambda device: Target("hip", arch, 60))
    assert tables.unsupported(torch.device("meta")) is None


def test_a_descriptor_from_an_unwritten_register_is_found():
    listing = """
        /*0010*/  R2UR UR4, R2 ;
        /*0020*/  UIADD3 UR6, UR4, 0x2, URZ ;
        /*0030*/  {}
        /*0040*/  @P0 HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24 ;
    """
    assert undefined_reads(listing.format("UMOV UR7, 0x40000040 ;")) == []
    assert undefined_reads(listing.format("UMOV UR7, UR9 ;")) == ["0030 UMOV UR7, UR9"]
    assert undefined_reads(listing.format("NOP ;"))[0].startswith("0040 HGMMA")


def test_an_undefined_value_is_followed_through_copies():
    listing = """
        /*0010*/  UMOV UR6, 0x2 ;
        /*0020*/  UMOV UR20, UR9 ;
        /*0030*/  MOV R7, UR20 ;
        /*0040*/  UMOV UR20, 0x1 ;
        /*0050*/  R2UR UR7, R7 ;
        /*0060*/  {}
        /*0070*/  HGMMA.64x32x16.F32.BF16 R24, R32, gdesc[UR4], R24 ;
    """
    assert undefined_reads(listing.format("NOP ;")) == ["0020 UMOV UR20, UR9"]
    assert undefined_reads(listing.format("UMOV UR7, 0x40000040 ;")) == []


@pytest.mark.parametrize(
    "instruction, reads_it",
    [
        ("LDL.LU R9, [R1+0x60]", False),
        ("STL [R1+0x60], R6", False),
        ("STL.64 [R1+0x60], R6", True),
        ("SYNCS.ARRIVE.TRANS64 RZ, [UR24+0x20], R0", False),
        ("SYNCS.ARRIVE.TRANS64 RZ, [UR24+0x20], R7", True),
    ],
)
def test_a_spill_or_an_arrival_reads_only_its_own_registers(instruction, reads_it):
    listing = f"""
        /*0010*/  UMOV UR20, UR9 ;
        /*0020*/  MOV R7, UR20 ;
        /*0030*/  UMOV UR20, 0x1 ;
        /*0040*/  {instruction} ;
    """
    assert undefined_reads(listing) == ["0010 UMOV UR20, UR9"] * reads_it


def test_amd_kernels_are_not_specialised_to_small_tensors():
    """A compiled kernel serves every later tensor of its dtype, so it must not assume 32-bit offsets."""
    from triton.backends.amd.compiler import HIPBackend

    from anyattn.kernels.buffer import Buffer
    from anyattn.kernels.launch import _example

    small = torch.ones(4)
    assert HIPBackend.is_within_2gb(small)
    assert not HIPBackend.is_within_2gb(_example(Buffer(mock.MagicMock(), 0, small.shape, (1,), small.dtype), 3))
