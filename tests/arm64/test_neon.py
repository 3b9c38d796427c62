"""Runs the NEON kernels, which are the CPU kernels of a Mac, through the driver under qemu."""

import pytest

from tests.arm64 import build
from tests.cpu.driver import Driver
from tests.cpu.suite import KernelSuite


@pytest.fixture(scope="module")
def driver():
    with Driver([*build.QEMU, build.DRIVER, "neon"]) as running:
        yield running


@pytest.mark.target(name="arm64")
class TestNeon(KernelSuite):
    pass
