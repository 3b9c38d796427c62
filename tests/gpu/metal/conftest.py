import sys

import pytest

from tests.gpu.metal import mock


@pytest.fixture
def metal_mock(request):
    """Skips a test if the mock is not loaded, and fails one that leaves a violation unread."""
    if mock.library() is None:
        if sys.platform == "linux" and request.config.getoption("implementation") == "metal":
            pytest.fail("the Metal mock is not on PYTHONPATH: use `make test-metal`")
        pytest.skip("needs the Metal mock")
    mock.take_violations()
    yield
    assert mock.take_violations() == []
