"""Checks that whatever goes wrong in Metal, a call ends in the right answer or a clear error."""

import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import fresh_process
from tests.commands import python
from tests.gpu.metal import mock
from tests.gpu.metal.fault_probe import X, outcome, probe, softmax

pytestmark = pytest.mark.usefixtures("metal_mock")

WARNING = "jax_metal_ops: warning"


def in_fresh_process(function, *arguments, **settings):
    settings = {"JAX_METAL_OPS_METAL_MIN_BYTES": "0", "JAX_PLATFORMS": "cpu"} | settings
    return fresh_process.call(function, *arguments, **settings)


@pytest.mark.parametrize(
    "settings", [{"default_device": 0}, {"macos_version": 14}, {"max_threads": 96}], ids=str
)
def test_metal_copes(settings):
    report, stderr = in_fresh_process(probe, settings)
    assert report == {
        "listed": True,
        "named": "metal",
        "automatic": ["metal", "metal"],
        "afterwards": "metal",
        "violations": [],
    }
    assert WARNING not in stderr


def sample_on_both(static_bytes):
    key, x = np.uint32([1, 2]), np.random.default_rng(0).normal(size=(2, 9000)).astype("f4")
    with mock.settings(static_threadgroup_bytes=static_bytes):
        return [
            jmo.sample(key, x, top_k=500, top_p=0.7, implementation=name).tolist()
            for name in ("metal", "cpu")
        ]


@pytest.mark.parametrize(
    ("static_bytes", "settings"),
    [(20_000, {}), (0, {"MTL_SHADER_VALIDATION": "1"})],
    ids=["static memory", "validation"],
)
def test_a_plan_fits_the_threadgroup_memory_that_is_left(static_bytes, settings):
    (on_metal, on_the_cpu), _ = in_fresh_process(sample_on_both, static_bytes, **settings)
    assert on_metal == on_the_cpu


# Each entry has the mock's settings, part of the error, and how long the fault lasts. The runtime
# gives up on a kernel that fails to compile three times, so those faults outlast the settings.
# After any other fault, the runtime tries Metal again.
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
    report, stderr = in_fresh_process(probe, settings)
    assert reason in report["named"]
    assert report["listed"] == (kind != "absent")
    assert report["automatic"] == ["cpu", "cpu"]
    assert stderr.count(WARNING) == 1 and reason in stderr
    assert reason in report["afterwards"] if kind == "lasting" else report["afterwards"] == "metal"
    assert report["violations"] == []


def calls_skipped_after(failure_counts):
    """After each number of calls under a fault, counts the calls that pass before Metal runs."""

    def smaller(implementation):
        jmo.softmax(X[:1], implementation=implementation).block_until_ready()

    def other_op(implementation):
        jmo.log_softmax(X, implementation=implementation).block_until_ready()

    skipped = []
    for failures in failure_counts:
        with mock.settings(fail_execution=1):
            assert {outcome(softmax, None) for _ in range(failures)} == {"cpu"}
        others = [outcome(softmax, "metal"), outcome(smaller, None), outcome(other_op, None)]
        assert others == 3 * ["metal"], others
        with mock.settings(fail_execution=1):
            assert "injected" in outcome(softmax, "metal")
        skipped.append(next(n for n in range(100) if outcome(softmax, None) == "metal"))
    return skipped


def test_the_default_skips_metal_for_calls_that_keep_failing():
    """A fourth failure doubles the number of calls that are skipped, and a success resets it."""
    skipped, _ = in_fresh_process(calls_skipped_after, [2, 3, 3 + 16 + 1, 3])
    assert skipped == [0, 16, 32, 16]


def test_the_fallback_does_not_hide_the_emulators_findings():
    report, _ = in_fresh_process(probe, {"fuel": 10})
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
