"""The Gluon kernels build for the H100 on the installed Triton, fit it, and show none of the faults seen so far."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton.experimental.gluon")

from tests import sass


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU adds nothing to it")
def test_the_kernels_build_and_are_sound(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.hopper.offline"]
    command += [] if pytestconfig.getoption("every_build") else ["--sample"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    built = {line.split()[-1] for line in done.stdout.splitlines()}
    assert built == {
        *("attention_forward", "attention_backward", "wide_backward", "short_forward", "short_backward"),
        *("write_logits", "write_weights", "sum_values", "write_score_gradients", "sum_gradients"),
    }


def test_a_descriptor_that_only_the_other_branch_builds_is_found():
    listing = """
        /*0000*/  S2UR UR7, SR_CgaCtaId ;
        /*0010*/  {}
        /*0020*/  @P0 BRA 0x60 ;
        /*0030*/  UMOV UR7, 0x40000040 ;
        /*0040*/  HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24 ;
        /*0050*/  EXIT ;
        /*0060*/  UIADD3.64 UR10, UR6, 0x2, URZ ;
        /*0070*/  HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR8], R24 ;
    """
    assert sass.stray_descriptors(listing.format("UMOV UR7, 0x40000040 ;")) == []
    assert [found.split()[0] for found in sass.stray_descriptors(listing.format("NOP ;"))] == ["70"]


def test_a_copy_of_an_undefined_register_is_found_unless_it_is_overwritten():
    listing = """
        /*0000*/  UMOV UR6, 0x400 ;
        /*0010*/  UMOV UR7, UR45 ;
        /*0020*/  {}
        /*0030*/  HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24 ;
    """
    assert sass.undefined_reads(listing.format("UMOV UR7, 0x40000040 ;")) == []
    assert sass.undefined_reads(listing.format("NOP ;")) == ["0010 UMOV UR7, UR45"]


@pytest.mark.parametrize("running, overwritten", [(0, []), (1, ["10"]), (2, ["0", "10"])])
def test_a_loop_that_overwrites_a_running_products_operand_is_found(running, overwritten):
    listing = f"""
        /*0000*/  LDS.128 R8, [R2] ;
        /*0010*/  LDS.64 R14, [R2+0x800] ;
        /*0020*/  HGMMA.64x32x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
        /*0030*/  HGMMA.64x32x16.F32.BF16 R24, R12, gdesc[UR4], R24, gsb0 ;
        /*0040*/  WARPGROUP.DEPBAR.LE gsb0, 0x{running} ;
        /*0050*/  @P0 BRA 0x0 ;
        /*0060*/  EXIT ;
    """
    assert [found.split()[0] for found in sass.overwritten_operands(listing)] == overwritten
