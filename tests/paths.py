"""Padding, rotary and cross-entropy each have Triton kernels and a plain torch twin."""

import pytest

from anyattn.backends import triton
from tests.harness import DEVICE, device_for


@pytest.fixture(params=["torch", "triton"])
def both_paths(request, monkeypatch):
    """Runs a test on each. Without a GPU the kernels run in the interpreter."""
    if request.param == "triton":
        device_for("triton")
    monkeypatch.setattr(
        triton.backend, "serves", lambda device: request.param == "triton" and device.type == DEVICE.type
    )
    return request.param
