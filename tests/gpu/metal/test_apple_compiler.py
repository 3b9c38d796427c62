"""Apple's own compiler takes the text of every op and dtype. It needs Xcode."""

import subprocess

import pytest

from tests.gpu.metal import paths
from tests.gpu.metal.test_kernels import PAIRS, VARIANTS, plans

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
    for masked, layout in VARIANTS[start % 6 :: 6]:
        launches = next(plans(op, dtype, layout, masked)).launches
        for name, launch in {launch.name: launch for launch in launches}.items():
            assert_compiles(tmp_path / f"{name}.metal", launch.metal_source())


def test_the_probe_compiles(tmp_path):
    probe = '#include "kernels/prelude/matrix_probe.metal"\n'
    assert_compiles(tmp_path / "probe.metal", f'#include "kernels/prelude/metal.h"\n{probe}')
