"""Tests the runtime's care of attention: the probe of matrices, the watchdog and memory limits."""

import _jax_metal_ops as native
import jax.numpy as jnp
import pytest

import jax_metal_ops as jmo
from tests.backends import Backend
from tests.gpu.metal import mock
from tests.gpu.metal.fault_probe import attention, probe
from tests.gpu.metal.test_faults import WARNING, in_fresh_process
from tests.ops.attention import harness
from tests.ops.attention.strategies import DECODING, SPLIT, TILED, WHOLE, Layout, Sizes

pytestmark = pytest.mark.usefixtures("metal_mock")

METAL = Backend("metal")
WIDE_HEADS = Layout("wide", Sizes(1, 3, 20, 1, 1, 256), {}, dtype="bfloat16")


def check(layout):
    harness.check(METAL, layout.on(METAL), **harness.vectors(layout))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"row_major_matrices": 1}, "lays them out"), ({"matrices": 0}, "simdgroup_float8x8")],
    ids=["another layout", "no matrices"],
)
def test_a_failed_probe_takes_only_attention_from_metal(settings, reason):
    report, stderr = in_fresh_process(probe, settings, attention)
    assert "Metal has no attention" in report["named"] and reason in report["named"]
    assert report["automatic"] == ["cpu", "cpu"]
    assert stderr.count(WARNING) == 1 and reason in stderr
    assert report["softmax"] == "metal"
    assert report["violations"] == []


def test_a_probe_that_could_not_run_is_tried_again():
    report, _ = in_fresh_process(probe, {"fail_execution": 1}, attention)
    assert "injected GPU failure" in report["named"]
    assert report["afterwards"] == "metal"


def test_the_kernels_rely_on_the_layout_which_is_probed_once():
    check(DECODING)
    with mock.settings(row_major_matrices=1), pytest.raises(AssertionError, match="are wrong"):
        check(DECODING)


def test_only_a_long_plan_takes_a_command_buffer_for_each_launch():
    arguments = harness.vectors(TILED.on(METAL))
    with mock.settings(watchdog=1):
        with pytest.raises(RuntimeError, match=r"the watchdog.*AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1"):
            harness.run(METAL, TILED, **arguments)
        native.override_tuning(TILED.tuning | dict(launch_products=100_000))
        harness.check(METAL, TILED, **arguments)


def test_idle_workspaces_take_at_most_64_mib():
    def buffers_kept_after(mebibytes):
        """A split into 4096 parts takes 160 KiB for each query. The injected failure saves running
        it, since the workspace is allocated first."""
        query, key = jnp.ones((1, 6 * mebibytes, 1, 8)), jnp.ones((1, 2**17, 1, 8))
        with mock.settings(fail_execution=1), pytest.raises(RuntimeError, match="injected"):
            jmo.dot_product_attention(query, key, key, implementation="metal").block_until_ready()
        return mock.live_objects()["private MTLBuffer"]

    check(DECODING)  # This runs the probe, which the injected failure would stop.
    native.override_tuning(SPLIT)
    assert buffers_kept_after(64) == 1
    assert buffers_kept_after(70) == 1


def test_tiles_fit_beside_a_pipelines_own_memory():
    with mock.settings(static_threadgroup_bytes=24_000):
        check(TILED)


def test_tiles_fit_under_shader_validation():
    """Sixteen of these keys and values take more than half of the threadgroup memory."""
    in_fresh_process(check, WIDE_HEADS, MTL_SHADER_VALIDATION="1")


def test_a_window_far_past_the_keys_overflows_nothing():
    """The range of queries is empty and ends near -2^21, and each query has 2^11 rows. The product
    of the two would overflow 32 bits."""
    query, key = jnp.ones((1, 1, 2**11, 1), "bfloat16"), jnp.ones((1, 2**21, 1, 1), "bfloat16")
    native.override_tuning(WHOLE)
    output = jmo.dot_product_attention(
        query,
        key,
        key,
        key_value_seq_lengths=jnp.array([1]),
        local_window_size=(0, 0),
        query_offset=jnp.array([2**21]),
        implementation="metal",
    )
    assert not output.any()
