"""Apple's own compiler takes the text of every op and dtype. It needs Xcode."""

import subprocess

import pytest

from tests.gpu.metal.test_kernels import PAIRS, VARIANTS, plans

pytestmark = pytest.mark.apple

COMMAND = ["xcrun", "-sdk", "macosx", "metal", "-std=metal3.1", "-fno-fast-math", "-c"]


@pytest.mark.parametrize(("op", "dtype"), PAIRS)
def test_text_compiles(op, dtype, tmp_path):
    start = PAIRS.index((op, dtype))
    for masked, layout in VARIANTS[start % 6 :: 6]:
        for launch in next(plans(op, dtype, layout, masked)).launches:
            source = tmp_path / f"{launch.name}.metal"
            source.write_text(launch.metal_source())
            command = [*COMMAND, source, "-o", source.with_suffix(".air")]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
