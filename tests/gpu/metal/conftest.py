import sys

import pytest

from tests.gpu.metal import mock


@pytest.fixture
def metal_mock(request):
    """For tests that need the mock. It also fails any that leaves a violation unclaimed."""
    if mock.library() is None:
        if sys.platform == "linux" and request.config.getoption("implementation") == "metal":
            pytest.fail("the Metal mock is not on PYTHONPATH: use `make test-metal`")
        pytest.skip("needs the Metal mock")
    mock.take_violations()
    yield
    assert mock.take_violations() == []
