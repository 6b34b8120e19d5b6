import importlib.util
import sys

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _unpad_even_tiny_models(monkeypatch):
    """On a GPU, the host bounds them."""
    monkeypatch.setattr("anyattn.shims.transformers.unpadding.saving.HOST_SECONDS_PER_MODULE", 1e-30)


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
