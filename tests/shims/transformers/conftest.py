import sys

import pytest


@pytest.fixture(autouse=True)
def _unpad_even_short_rows(request, monkeypatch):
    if "short" not in request.node.name:
        monkeypatch.setattr("anyattn.shims.transformers.layout.SHORT_ROW", 0)
        monkeypatch.setattr("anyattn.shims.transformers.layout.SHORT_KERNEL_ROW", 0)


@pytest.fixture
def calls(monkeypatch):
    """The queries' shape and the options of each call that reaches `anyattn.attention`."""
    module, seen = sys.modules["anyattn.shims.transformers.layer"], []
    attention = module.attention

    def spy(q, k, v, **options):
        seen.append({"q": q.shape, "k": k.shape, **options})
        return attention(q, k, v, **options)

    monkeypatch.setattr(module, "attention", spy)
    return seen
