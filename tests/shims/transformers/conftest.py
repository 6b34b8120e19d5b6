import sys

import pytest


@pytest.fixture
def calls(monkeypatch):
    """The queries' shape and the options of each call that reaches `anyattn.attention`."""
    module, seen = sys.modules["anyattn.shims.transformers.layer"], []
    attention = module.attention

    def spy(q, k, v, **options):
        if "backend" not in options:  # `unpad_model` examines a model on the reference
            seen.append({"q": q.shape, "k": k.shape, **options})
        return attention(q, k, v, **options)

    monkeypatch.setattr(module, "attention", spy)
    return seen
