"""Runs the kernels with 64-byte vectors, to show that they do not depend on the vectors' width."""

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
