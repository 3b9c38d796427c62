"""Choosing between Metal and the CPU kernels: the sizes, their setting, and measuring them."""

import os
import subprocess
import sys

import pytest

from jax_metal_ops._src.core.cases import Case
from jax_metal_ops._src.ops.reduce.accumulations import SUM
from jax_metal_ops._src.tools.bench import clocks, crossover, report
from jax_metal_ops._src.tools.bench.rows import Row
from tests.gpu.metal import paths

pytestmark = pytest.mark.usefixtures("metal_double")

# Prints what ran a softmax and then a sum, each of 4096 bytes.
PROBE = """
import _jax_metal_ops as native, jax_metal_ops as jmo, numpy as np
from jax_metal_ops._src.tools.check import launches_since
for op in jmo.softmax, jmo.sum:
    before = native.counts()
    op(np.ones(1024, np.float32)).block_until_ready()
    print(*launches_since(before))
"""


def probe(setting):
    environment = os.environ | {"JAX_METAL_OPS_METAL_MIN_BYTES": setting, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PROBE]
    return subprocess.run(command, cwd=paths.ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ["cpu", "cpu"]),
        ("4096", ["metal", "metal"]),
        ("4097,sum=4096", ["cpu", "metal"]),
        (
            crossover.setting({"softmax": 1, "sum": crossover.NEVER}).split("=", 1)[1],
            ["metal", "cpu"],
        ),
    ],
)
def test_the_setting_decides(setting, expected):
    assert probe(setting).stdout.split() == expected


@pytest.mark.parametrize("setting", ["8MB", "cosine=1", "sum=-1"])
def test_a_bad_setting_is_named(setting):
    assert (
        f"METAL_MIN_BYTES takes a number of bytes, or op=bytes, not '{setting}'"
        in probe(setting).stderr
    )


def test_bench_times_metal_against_the_cpu():
    bandwidth = {"copy": 1e9, "read": 1e9}
    row = report._timed(
        Row(SUM.benchmarks[0], Case("float32", (2, 64), -1)),
        clocks.on_host,
        report._peers("cpu"),
        bandwidth,
    )
    assert {"metal", "cpu", "jax"} <= row["speedup"].keys()

    found = crossover.measure(print, {"sum"}, [4096])
    results = dict(
        machine={}, platform="cpu", bandwidth=bandwidth, rows=[row], crossover_bytes=found
    )
    assert "export JAX_METAL_OPS_METAL_MIN_BYTES=sum=" in report._table(results)
