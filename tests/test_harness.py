"""The checks that every other test leans on can fail."""

import re
from pathlib import Path

import pytest
import torch

from anyattn.backends import registry
from tests import duties, harness


@pytest.mark.parametrize("magnitude", [1e-4, 1e-2, 1, 1e4])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_bound_is_relative(dtype, magnitude):
    exact = magnitude * torch.randn(1000, dtype=torch.float64)
    harness.assert_close(exact.to(dtype), exact, exact.to(dtype))
    with pytest.raises(AssertionError, match="is above"):
        harness.assert_close(exact * (1 + 3 * harness.SLACK[dtype]), exact, exact.to(dtype))


@pytest.mark.parametrize("failure", [torch.nan, torch.inf, 5.0])
def test_a_failure_of_plain_torch_excuses_nothing(failure):
    exact = torch.full((4,), 0.01, dtype=torch.float64)
    with pytest.raises(AssertionError, match="is above"):
        harness.assert_close(2 * exact, exact, torch.full((4,), failure))


def test_a_refusal_fails_unless_it_is_excused(monkeypatch):
    tensors = harness.inputs("cpu", (1, 8))
    with pytest.raises(pytest.skip.Exception, match="dropout"):
        harness.attend("cpu", *tensors, dropout=0.5)
    monkeypatch.setattr(registry.backends()["cpu"], "capabilities", ("dense",))
    with pytest.raises(pytest.fail.Exception, match="causal"):
        harness.attend("cpu", *tensors, causal=True)


def test_only_real_backends_are_excused():
    assert duties.MAY_REFUSE.keys() < registry.backends().keys() - {"reference"}


def test_no_test_is_skipped_for_want_of_our_own_modules():
    skips_ours = re.compile(r"importorskip\(\s*\"(anyattn|tests)\b")
    assert not [path for path in Path(__file__).parent.rglob("*.py") if skips_ours.search(path.read_text())]
