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


@pytest.fixture(scope="module")
def sharing(program):
    return program("train.py", "trainers", "dpo", "grpo", options=["--share-prefixes"])


@pytest.mark.parametrize("trainer", ["dpo", "grpo"])
def test_each_prompt_is_computed_once_with_shared_prefixes(runs, sharing, trainer):
    padded, unpadded, shared = (run[trainer] for run in (*runs, sharing))
    assert min(padded["grad_norm"]) > 0
    assert shared["grad_norm"] == pytest.approx(padded["grad_norm"], rel=1e-4)
    assert shared["loss"] == pytest.approx(padded["loss"], rel=1e-4, abs=1e-6)  # GRPO's advantages add up to 0
    assert shared["tokens"] < 0.85 * unpadded["tokens"]
