"""`anyattn doctor` must be able to fail."""

import copy
import json

import pytest
import torch

from anyattn.backends import registry
from anyattn.cli import main
from anyattn.dispatch import cache
from tests.stand_ins import gpus
from tests.stand_ins.vendors import needs_no_gpu, serving

pytestmark = needs_no_gpu


@pytest.fixture(autouse=True)
def patch():
    with gpus.unchosen() as patch:
        patch.setenv("ANYATTN_DISABLE_TRITON", "1")
        yield patch


def report(capsys, *flags):
    status = main(["doctor", "--json", *flags])
    found = json.loads(capsys.readouterr().out)
    assert found["ok"] == (status == 0)
    return found


def outcomes(found, subject):
    return {one["case"]: one["status"] for one in found["self_tests"] if one["subject"] == subject}


def test_a_healthy_machine(capsys):
    state = torch.get_rng_state()
    found = report(capsys)
    assert found["ok"] and found["platform"] == "cpu" and torch.equal(state, torch.get_rng_state())
    assert list(found["platforms"]) == ["npu", "zluda", "rocm", "cuda", "xpu", "mps", "generic", "cpu"] and all(
        found["platforms"].values()
    )
    assert found["variables"]["ANYATTN_DISABLE_TRITON"] == "1" and found["versions"]["torch"] == torch.__version__
    assert found["operators"]["merge"] == {"triton": "ANYATTN_DISABLE_TRITON is set", "reference": None}
    tested = {one["subject"] for one in found["self_tests"] if one["status"] == "ok"}
    assert tested == {"pad, unpad", "sdpa", *(info["name"] for info in found["backends"] if info["available"])}


@pytest.mark.parametrize("fault", ["ignores_the_band", "gradient", "nan", "raises"])
def test_a_faulty_backend_fails_the_command_until_it_is_banned(capsys, patch, fault):
    backend = registry.backends()["cpu"]
    sound = copy.copy(backend)
    forward, backward = sound.forward, sound.backward
    faults = {
        "ignores_the_band": ("forward", lambda call: forward(call._replace(left=None, right=None))),
        "gradient": ("backward", lambda *given: (found := backward(*given))._replace(k=found.k * 1.05)),
        "nan": ("forward", lambda call: (found := forward(call))._replace(out=found.out * torch.nan)),
        "raises": ("forward", lambda call: 1 / 0),
    }
    patch.setitem(vars(backend), *faults[fault])
    patch.setitem(vars(backend), "specialized", lambda call: backend)
    assert main(["doctor"]) == 1
    assert "cpu (packed)" in capsys.readouterr().out.split("Failed: ")[1]
    patch.setenv("ANYATTN_BACKENDS", "-cpu")
    cache.clear()
    assert report(capsys)["ok"]


def test_an_ascend_operator_is_tested_in_every_mode_that_we_use(capsys):
    with serving("npu"):
        found = outcomes(report(capsys), "npu")
    assert found == dict.fromkeys(["dense", "causal", "mask", "packed", "window"], "ok")


def test_a_refusal_is_listed_and_is_no_failure(capsys):
    with serving("flash2"):
        found = report(capsys)
    assert found["ok"] and outcomes(found, "flash2")["mask"] == "refused"


@pytest.mark.parametrize("variable", ["PLATFORM", "BACKENDS", "BACKENDS_MERGE", "DISABLE_TRITON"])
def test_a_bad_variable_is_reported_beside_the_rest(capsys, patch, variable):
    patch.setenv(f"ANYATTN_{variable}", "nonsense")
    found = report(capsys)
    assert not found["ok"] and f"ANYATTN_{variable}" in found["errors"][0] and found["platforms"]["rocm"]


def test_devices_and_patches_are_listed(capsys, patch):
    gpus.pretend(patch, gpus.RADEON, cuda="11.8")
    assert main(["doctor", "--no-tests"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("Radeon RX 7900 XT, ", "HIP streams", "DISABLE_ADDMM_CUDA_LT '1'"))
