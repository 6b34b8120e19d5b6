"""The shared suites, through the backends for Ascend and flash-attn, against stand-ins for the vendors' operators."""

import pytest

from anyattn.backends import registry
from tests.backends.test_cases import *  # noqa: F403
from tests.backends.test_conformance import *  # noqa: F403
from tests.stand_ins.vendors import needs_no_gpu, serving

pytestmark = needs_no_gpu


@pytest.fixture(params=["npu", "flash2", "flash3", "flash4"])
def backend(request):
    with serving(request.param):
        assert registry.backends()[request.param].unavailable() is None
        yield request.param
