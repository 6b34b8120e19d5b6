"""The imports are late, so that a Triton without Gluon skips these tests."""

import pytest


@pytest.fixture
def kernels(monkeypatch, poisoned):
    from tests.kernels.hopper.running import use_kernels

    use_kernels(monkeypatch)


@pytest.fixture
def bias_gradients(monkeypatch):
    from tests.kernels.hopper.running import spy_on_bias_gradients

    return spy_on_bias_gradients(monkeypatch)
