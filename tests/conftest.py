"""Without a GPU, the real kernels run in Triton's interpreter. ANYATTN_TEST_BACKENDS names those that must run."""

import dataclasses
import importlib.util
import os

import pytest
import torch

from anyattn.compat.tensors import empty_on_gpu
from anyattn.dispatch import cache

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ["ANYATTN_PROFILE"] = "off"  # the tests are of the built-in choices, whatever this machine has measured
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
if lender := os.environ.get("ANYATTN_TEST_TARGET", "").strip().lower():  # Hopper runs its tiles, by `mma.sync`
    from anyattn.kernels.portable.tables import TARGETS

    os.environ["DISABLE_MMA_V3"], TARGETS["sm90"] = "1", TARGETS[lender]


def _patch_the_language_once_a_launch():
    """The interpreter rewrites triton.language at every nested call, which is most of its time on our kernels."""
    from triton.runtime import interpreter

    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in done:
            done[function.__module__] = patch(function)
        return done[function.__module__]

    def launch_afresh(*arguments, **options):
        done.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    _patch_the_language_once_a_launch()


def pytest_addoption(parser):
    parser.addoption("--every-build", action="store_true", help="compile every case for every GPU, and not a sample")


def pytest_collection_modifyitems(items):
    """The offline builds are the longest tests. Started last, one would leave the other workers idle."""
    items.sort(key=lambda item: not item.name.startswith("test_the_kernels_build"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_is_remembered():
    cache.clear()


@pytest.fixture
def asserting(monkeypatch):
    """The kernels, in an interpreter that keeps their assertions. On a GPU a failed one would end the process."""
    from anyattn.backends import triton
    from tests.harness import device_for

    if device_for("triton").type != "cpu":
        pytest.skip("needs Triton's interpreter")
    from triton.runtime import errors, interpreter

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, debug=True, sanitize_overflow=False))
    monkeypatch.setattr(triton.backend, "serves", lambda device: True)
    return errors.InterpreterError


@pytest.fixture
def rehearsals():
    """Asks for the kernels of other lengths to be compiled too, as they are outside the tests."""


@pytest.fixture(autouse=True)
def _only_its_own_kernels(request, monkeypatch):
    """Compiling is most of a GPU test's time."""
    if torch.cuda.is_available() and "rehearsals" not in request.fixturenames:
        monkeypatch.setattr("anyattn.kernels.plan.Plan.rehearse", lambda *given: None)
        monkeypatch.setattr("anyattn.dispatch.routing.for_other_sizes", lambda *given: [])


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh tensors hold NaN, or -1, so that a read of what nothing wrote shows on every run."""

    def poisoning(allocate):
        def allocate_poisoned(*arguments, **options):
            tensor = allocate(*arguments, **options)
            tensor.untyped_storage().fill_(255)
            return tensor

        return allocate_poisoned

    for owner, name in ((torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
    monkeypatch.setattr(torch, "empty_strided", poisoning(torch.empty_strided))
    if importlib.util.find_spec("triton"):
        for module in ("plan", "launch"):
            monkeypatch.setattr(f"anyattn.kernels.{module}.empty_on_gpu", poisoning(empty_on_gpu))
