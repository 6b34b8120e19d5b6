"""The shared suites, through the backends on torch's GPU operators, against stand-ins. A GPU runs the real ones."""

import pytest

from tests.backends.test_cases import *  # noqa: F403
from tests.backends.test_conformance import *  # noqa: F403
from tests.stand_ins.torch_gpu import serving
from tests.stand_ins.vendors import needs_no_gpu

pytestmark = needs_no_gpu


@pytest.fixture(params=["cudnn", "torch_flash", "efficient", "torch_flash-rocm", "efficient-rocm", "torch_sdpa"])
def backend(request):
    name, _, rocm = request.param.partition("-")
    with serving(name, hip="6.4" if rocm else None):
        yield name
