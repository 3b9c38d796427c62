"""Nothing above an instruction set's header depends on the width of its vectors."""

import platform

import pytest

from tests.cpu import build
from tests.cpu.driver import Driver
from tests.cpu.suite import KernelSuite

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="arm64 builds no baseline"),
]


@pytest.fixture(scope="module")
def driver():
    with Driver([build.with_wide_vectors(), "baseline"]) as running:
        yield running


class TestWideVectors(KernelSuite):
    pass
