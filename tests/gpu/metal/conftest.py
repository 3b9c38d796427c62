import sys

import pytest

from tests.gpu.metal import double


@pytest.fixture
def metal_double(request):
    """For tests that need the double. It also fails any that leaves a violation unclaimed."""
    if double.library() is None:
        if sys.platform == "linux" and request.config.getoption("implementation") == "metal":
            pytest.fail("the Metal double is not on PYTHONPATH: use `make test-metal`")
        pytest.skip("needs the Metal double")
    double.take_violations()
    yield
    assert double.take_violations() == []
