"""Tests how the whole path from Python to the emulator handles memory and threads."""

import concurrent.futures

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests.gpu.metal import client, mock

pytestmark = pytest.mark.usefixtures("metal_mock")


def logits(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_softmax(x, axis=-1):
    actual = jmo.softmax(x, axis, implementation="metal")
    np.testing.assert_allclose(actual, jax.nn.softmax(x, axis), rtol=1e-5)


# Each shape ends partway through a tile. Together they reach every barrier and use a workspace.
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 7), 1), ((3, 1001), 1), ((1, 20_001), 1), ((301, 12), 0)]
)
def test_softmax(shape, axis):
    assert_softmax(logits(*shape), axis)


@pytest.mark.parametrize("fail_no_copy", [False, True], ids=["shared", "copied"])
def test_every_operand_and_result_arrives(fail_no_copy):
    x = logits(5, 300)
    mask = x < 1
    with mock.settings(fail_no_copy=fail_no_copy):
        y = jmo.softmax(x, where=mask, scale=0.5, is_causal=True, implementation="metal")
        value, index = jax.block_until_ready(jmo.max_with_index(x, 1, implementation="metal"))
        y.block_until_ready()
    expected = jmo.softmax(x, where=mask, scale=0.5, is_causal=True, implementation="xla")
    np.testing.assert_allclose(y, expected, rtol=1e-5)
    np.testing.assert_array_equal((value, index), (x.max(1), x.argmax(1)))


def test_an_input_and_an_output_share_a_page():
    # XLA packs a program's temporaries into one block, so the inputs and outputs here are adjacent.
    def chain(softmax, x):
        return softmax(softmax(softmax(2 * x))) + 1

    x = logits(2, 8)
    actual = jax.jit(lambda x: chain(lambda y: jmo.softmax(y, implementation="metal"), x))(x)
    np.testing.assert_allclose(actual, chain(jax.nn.softmax, x), rtol=1e-5)


def test_an_array_that_fits_max_buffer_length_only_unrounded_is_copied():
    x = logits(4, 1000)
    with mock.settings(max_buffer_length=x.nbytes):
        assert x.nbytes % client.PAGE
        assert_softmax(x)


def test_repeated_calls_hold_no_more_objects():
    x = logits(3, 7)
    assert_softmax(x)
    before = mock.live_objects()
    for _ in range(20):
        assert_softmax(x)
        native.metal_device_name()
    assert mock.live_objects() == before


@pytest.mark.parametrize("shape", [(3, 7), (1, 20_001)], ids=["no workspace", "a workspace"])
def test_a_repeated_call_allocates_nothing(shape):
    x = jax.numpy.asarray(logits(*shape))
    assert_softmax(x)
    with mock.settings(fail_allocation=1):
        assert_softmax(x)


def test_calls_at_once_do_not_share_a_workspace():
    inputs = [logits(1, 20_001) + np.arange(20_001) % (i + 1) for i in range(4)]
    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(assert_softmax, (x.astype(np.float32) for x in inputs * 2)))


def test_many_threads_at_once_compile_a_kernel_once():
    inputs = [logits(rows, 666) for rows in range(3, 15)]
    before = native.counts().get("metal/compile", 0)
    with concurrent.futures.ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(assert_softmax, inputs * 3))
    assert native.counts()["metal/compile"] - before <= 1


def test_a_compile_that_failed_in_passing_is_tried_again():
    x = np.arange(77, dtype=np.int16)
    with mock.settings(fail_library=1), pytest.raises(RuntimeError, match="injected compiler"):
        jmo.min(x, implementation="metal").block_until_ready()
    assert jmo.min(x, implementation="metal") == 0


def test_an_array_passed_twice_is_not_aliased():
    x = np.arange(40) % 3 == 0
    assert jax.jit(lambda x: jmo.sum(x, where=x, implementation="metal"))(x) == 14
