"""Whatever goes wrong in Metal, a call ends in the right answer or a clear error."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu.metal import paths

pytestmark = pytest.mark.usefixtures("metal_mock")

WARNING = "jax_metal_ops: warning"


def python(*arguments, **settings):
    environment = os.environ | {"JAX_METAL_OPS_METAL_MIN_BYTES": "0", "JAX_PLATFORMS": "cpu"}
    environment |= settings
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=paths.ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    return process


def probe(settings):
    process = python("-m", "tests.gpu.metal.fault_probe", json.dumps(settings))
    return json.loads(process.stdout), process.stderr


@pytest.mark.parametrize(
    "settings", [{"default_device": 0}, {"macos_version": 14}, {"max_threads": 96}], ids=str
)
def test_metal_copes(settings):
    report, stderr = probe(settings)
    assert report == {
        "listed": True,
        "named": "metal",
        "automatic": ["metal", "metal"],
        "afterwards": "metal",
        "violations": [],
    }
    assert WARNING not in stderr


@pytest.mark.parametrize(
    ("static_bytes", "settings"),
    [(20_000, {}), (0, {"MTL_SHADER_VALIDATION": "1"})],
    ids=["static memory", "validation"],
)
def test_a_plan_fits_the_threadgroup_memory_that_is_left(static_bytes, settings):
    script = f"""
import numpy as np, jax_metal_ops as jmo
from tests.gpu.metal import mock
key, x = np.uint32([1, 2]), np.random.default_rng(0).normal(size=(2, 9000)).astype("f4")
with mock.settings(static_threadgroup_bytes={static_bytes}):
    for name in ("metal", "cpu"):
        print(jmo.sample(key, x, top_k=500, top_p=0.7, implementation=name))
"""
    on_metal, on_the_cpu = python("-c", script, **settings).stdout.splitlines()
    assert on_metal == on_the_cpu


# A kernel that has failed to compile three times is given up. After any other fault Metal is tried.
FAULTS = [
    ({"default_device": 0, "listed_device": 0}, "no Metal device", "absent"),
    ({"fail_queue": 1}, "command queue", "absent"),
    ({"fail_library": 1}, "injected compiler failure", "lasting"),
    ({"fail_pipeline": 1}, "injected pipeline failure", "lasting"),
    ({"simd_width": 64}, "SIMD groups of 32", "lasting"),
    ({"max_threads": 16}, "even 32 threads", "lasting"),
    ({"max_buffer_length": 16384}, "maxBufferLength", "passing"),
    ({"fail_allocation": 1}, "could not allocate", "passing"),
    ({"fail_command_buffer": 1}, "command buffer", "passing"),
    ({"fail_execution": 1}, "injected GPU failure", "passing"),
]


@pytest.mark.parametrize(("settings", "reason", "kind"), FAULTS, ids=[f[1] for f in FAULTS])
def test_named_metal_raises_and_the_default_falls_back(settings, reason, kind):
    report, stderr = probe(settings)
    assert reason in report["named"]
    assert report["listed"] == (kind != "absent")
    assert report["automatic"] == ["cpu", "cpu"]
    assert stderr.count(WARNING) == 1 and reason in stderr
    assert reason in report["afterwards"] if kind == "lasting" else report["afterwards"] == "metal"
    assert report["violations"] == []


def test_the_default_skips_metal_for_calls_that_keep_failing():
    script = """
import jax_metal_ops as jmo
from tests.gpu.metal import mock
from tests.gpu.metal.fault_probe import X, outcome, softmax

def smaller(implementation):
    jmo.softmax(X[:1], implementation=implementation).block_until_ready()

def other_op(implementation):
    jmo.log_softmax(X, implementation=implementation).block_until_ready()

def calls(count, **settings):
    with mock.settings(**settings):
        return [outcome(softmax, None) for _ in range(count)]

def calls_until_metal():
    return next(count for count in range(100) if calls(1) == ["metal"])

for failing_calls in (2, 3, 3 + 16 + 1, 3):
    assert set(calls(failing_calls, fail_execution=1)) == {"cpu"}
    others = [outcome(softmax, "metal"), outcome(smaller, None), outcome(other_op, None)]
    assert others == 3 * ["metal"], others
    with mock.settings(fail_execution=1):
        assert "injected" in outcome(softmax, "metal")
    print(calls_until_metal())
"""
    # A fourth failure doubles the calls that are skipped, and a success forgets them all.
    assert python("-c", script).stdout.split() == ["0", "16", "32", "16"]


def test_the_fallback_does_not_hide_the_emulators_findings():
    report, _ = probe({"fuel": 10})
    assert all("does not end" in outcome for outcome in report["automatic"])


def test_a_forked_child_is_told_that_metal_is_gone():
    script = """
import os, _jax_metal_ops as native
native.metal_device_name()
if os.fork():
    os.wait()
else:
    native.metal_device_name()
"""
    assert "after fork()" in python("-c", script).stderr
