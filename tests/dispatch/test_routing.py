"""Filters, refusals, logging and the variables."""

import logging

import pytest
import torch

import anyattn as aa
from anyattn.backends import registry
from anyattn.core import settings
from anyattn.core.describe import describe
from anyattn.dispatch import cache, routing

X = torch.randn(1, 8, 2, 16)


@pytest.fixture(autouse=True)
def _fresh_routes():
    cache.clear()
    yield
    cache.clear()
    settings.logger.cache_clear()
    logging.getLogger("anyattn").setLevel(logging.NOTSET)


def served_by(**options):
    return routing.route(aa.platforms.cpu.platform, describe(X, X, X, **options).traits(), None).name


@pytest.mark.parametrize(
    "value, expected",
    [("", "cpu"), (" Reference , ", "reference"), ("reference,cpu", "cpu"), ("- CPU", "reference"), ("npu,cpu", "cpu")],
)
def test_the_filter_variable(monkeypatch, value, expected):
    monkeypatch.setenv("ANYATTN_BACKENDS", value)
    assert served_by() == expected


@pytest.mark.parametrize(
    "variable, value",
    [
        ("ANYATTN_BACKENDS", "cpu,-reference"),
        ("ANYATTN_BACKENDS", "cpu,fastest"),
        ("ANYATTN_DISABLE_TRITON", "maybe"),
        ("ANYATTN_LOG", "loud"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, value):
    settings.logger.cache_clear()
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=variable):
        aa.attention(X, X, X)


def test_banning_an_unknown_name_warns():
    with pytest.warns(UserWarning, match="fastest"), aa.use_backends("-fastest"):
        assert served_by() == "cpu"


def test_use_backends_drops_cached_routes_and_undoes_in_any_order():
    assert served_by() == "cpu"
    outer, inner = aa.use_backends("cpu"), aa.use_backends(["reference"])
    outer.undo()
    assert served_by() == "reference"
    assert aa.explain(X, X, X, backend="cpu").backend == "cpu"
    inner.undo()
    assert served_by() == "cpu"


def test_an_error_lists_every_reason():
    with aa.use_backends("cpu"), pytest.raises(aa.BackendError, match="not allowed by use_backends") as raised:
        aa.attention(X, X, X, dropout=0.5)
    assert "dropout" in raised.value.reasons["cpu"]
    with pytest.raises(RuntimeError, match="dropout"):
        aa.attention(X, X, X, dropout=0.5, backend="cpu")


def test_the_interpreter_serves_only_by_name():
    assert "by name" in aa.explain(X, X, X).refusals["triton"]


def test_disabling_triton(monkeypatch):
    monkeypatch.setenv("ANYATTN_DISABLE_TRITON", " True")
    assert "ANYATTN_DISABLE_TRITON" in aa.explain(X, X, X, backend="triton").refusals["triton"]


def test_each_new_route_is_logged_once(monkeypatch, caplog):
    settings.logger.cache_clear()
    monkeypatch.setenv("ANYATTN_LOG", "Debug")
    for _ in range(2):
        aa.attention(X, X, X, dropout=0.5)
    (message,) = caplog.messages
    assert message.startswith("reference serves") and "cpu: supports dropout only in packed calls" in message


def test_falling_to_the_reference_on_an_accelerator_warns_once(monkeypatch):
    monkeypatch.setattr(routing, "_warned", set())
    with pytest.warns(UserWarning, match="triton: too big") as caught:
        for _ in range(2):
            routing.resolve(routing.Route("reference", {"triton": "too big"}), "a call", unasked_on_accelerator=True)
    assert len(caught) == 1


def test_a_name_registered_twice_is_an_error(monkeypatch):
    monkeypatch.setattr(registry, "BUILT_IN", ("cpu", "cpu"))
    with pytest.raises(ValueError, match="registered twice"):
        registry.backends.__wrapped__()


def test_list_backends():
    listed = aa.list_backends()
    assert [info.priority for info in listed] == sorted((info.priority for info in listed), reverse=True)
    assert listed[-1].name == "reference" and listed[-1].available and "sinks" in listed[-1].capabilities
    assert all(info.available == (info.reason is None) for info in listed)
