"""Runs the Metal runtime against the mock on arm64, which is Apple's architecture."""

import subprocess

import ml_dtypes
import numpy as np
import pytest

from tests import plans
from tests.arm64.build import CORE_LIBRARY, QEMU, STRIPPED, TARGET
from tests.gpu.metal import build, paths
from tests.gpu.metal.msl import compiler

pytestmark = pytest.mark.target(name="arm64")


def test_the_mock_and_the_emulator_run_on_arm64(tmp_path):
    shape = (3, 3001)
    (launch,) = plans.plan("metal", "softmax", "bfloat16", shape, (1,)).launches
    compiler.compile_object(launch.metal_source(), tmp_path / "kernel.o", "aarch64")

    files = paths.sources(
        "csrc/gpu/metal/*.cc",
        *(f"tests/gpu/metal/{part}/*.{e}" for part in ("mock", "emulator") for e in ("cc", "S")),
        "tests/arm64/metal_driver.cc",
        but=["unavailable.cc", "compile.cc", "watch.cc"],
    )
    flags = ["-target", TARGET, "-std=c++17", "-O1", "-g0", "-fno-omit-frame-pointer"]
    flags += ["-fblocks", "-DMETALCPP_SYMBOL_VISIBILITY_HIDDEN", "-I", paths.ROOT]
    flags += ["-ffunction-sections", "-fdata-sections"]  # The mock's CMakeLists.txt explains these.
    for headers in (build.metal_cpp(), paths.SDK / "frameworks", paths.SDK / "system"):
        flags += ["-isystem", headers]
    objects = [tmp_path / f"{number}.o" for number in range(len(files))]
    for file, output in zip(files, objects, strict=True):
        subprocess.run([paths.zig(), "c++", *flags, "-c", file, "-o", output], check=True)
    driver = tmp_path / "driver"
    link = [paths.zig(), "c++", "-target", TARGET, "-O1", STRIPPED, "-o", driver]
    subprocess.run([*link, *objects, tmp_path / "kernel.o", CORE_LIBRARY], check=True)

    x = np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16)
    command = [*QEMU, driver, *map(str, shape)]
    process = subprocess.run(command, input=x.tobytes(), capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    actual = np.frombuffer(process.stdout, x.dtype).reshape(shape).astype(np.float64)
    weights = np.exp(x.astype(np.float64))
    np.testing.assert_allclose(actual, weights / weights.sum(1, keepdims=True), rtol=2**-8)
