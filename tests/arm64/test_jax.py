"""Runs the package in an arm64 Python, with the arm64 jaxlib."""

import subprocess
import sys

import pytest

from tests.arm64 import build
from tests.gpu.metal import paths

pytestmark = pytest.mark.target(name="arm64")


def python(*arguments):
    run = subprocess.run([build.PYTHON, *arguments], cwd=paths.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_check_passes():
    """This leaves out the XLA forms. XLA's compiler is slow under qemu, so they would take three
    times as long."""
    build.main()
    assert "SIMD level neon" in python("-m", "jax_metal_ops", "check", "--implementation", "cpu")


def test_the_core_of_the_suite_passes():
    files = [f"tests/ops/{p}" for p in ("random", "softmax/test_values.py", "reduce/test_cases.py")]
    files += ["tests/ops/pairwise/test_values.py", "tests/formulas/test_floats.py"]
    options = ["-m", "also_on_arm64 and not exhaustive", "-p", "no:cacheprovider", "--assert=plain"]
    assert "passed" in python("-m", "pytest", "-q", *options, *files)


def test_xla_sees_f16_arithmetic_and_the_kernels_neon():
    """If this fails, the other tests here do not show what a Mac would do."""
    script = """
import _jax_metal_ops, jax, numpy as np
x = np.float16(1 + 2**-10)
print(jax.jit(lambda a, b, c: a * b + c)(x, x, np.float16(-1 - 2**-9)) == 2**-20)
print(*_jax_metal_ops.instruction_sets())
"""
    assert python("-c", script) == "True\nneon\n"
