"""Compiles the kernels of every op and dtype with Apple's own compiler, which needs Xcode."""

import subprocess

import pytest

from tests.gpu.metal import paths
from tests.gpu.metal.test_kernels import PAIRS, VARIANTS, distinct_launches

pytestmark = pytest.mark.target(name="apple-compiler")

COMMAND = ["xcrun", "-sdk", "macosx", "metal", "-std=metal3.1", "-fno-fast-math", "-c"]


def assert_compiles(source, text):
    source.write_text(text)
    command = [*COMMAND, "-I", paths.ROOT, source, "-o", source.with_suffix(".air")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("op", "dtype"), PAIRS)
def test_text_compiles(op, dtype, tmp_path):
    start = PAIRS.index((op, dtype))
    for variant in VARIANTS[start % 6 :: 6]:
        for launch in distinct_launches(op, dtype, *variant):
            assert_compiles(tmp_path / f"{launch.name}.metal", launch.metal_source())


def test_the_probe_compiles(tmp_path):
    probe = '#include "kernels/prelude/matrix_probe.metal"\n'
    assert_compiles(tmp_path / "probe.metal", f'#include "kernels/prelude/metal.h"\n{probe}')
