"""Unchanged trainers follow the same loss curve under `anyattn run --unpad`, on fewer tokens."""

import pytest

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def runs(program):
    return [program("train.py", "trainers", options=options) for options in (None, ["--unpad"])]


@pytest.mark.parametrize("trainer", ["stock", "sft", "dpo", "embeddings"])
def test_the_loss_curve_is_the_same(runs, trainer):
    padded, unpadded = (run[trainer] for run in runs)
    assert len(set(padded["loss"])) == 3
    assert unpadded["loss"] == pytest.approx(padded["loss"], rel=1e-4)
    assert unpadded["grad_norm"] == pytest.approx(padded["grad_norm"], rel=1e-4)
    assert unpadded["tokens"] < 0.7 * padded["tokens"]


def test_dpo_computes_each_prompt_once_with_shared_prefixes(program, runs):
    padded, unpadded = (run["dpo"] for run in runs)
    shared = program("train.py", "trainers", "dpo", options=["--share-prefixes"])["dpo"]
    for curve in ("loss", "grad_norm"):
        assert shared[curve] == pytest.approx(padded[curve], rel=1e-4)
    assert shared["tokens"] < 0.85 * unpadded["tokens"]
