"""Tests reductions down columns when rows are unaligned. A GPU then bundles several rows as one."""

import _jax_metal_ops as native
import jax
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data, reference
from tests.reference import assert_close
from tests.strategies import SPLIT

# The rows of the first shape fill the last bundle, and those of the second leave it short.
SHAPES = [((512, 37), "bfloat16"), ((531, 5), "float32")]


@pytest.fixture
def run(backend):
    if not backend.is_gpu:
        pytest.skip("only GPUs bundle rows")
    native.override_tuning(SPLIT | dict(bundle_from=0))

    def run(function, *arrays):
        told = jmo.explain(function, *arrays, axis=0, implementation=backend.name)
        assert "_x" in told.launches[0].kernel
        return backend.run(function, *arrays, axis=0)

    return run


@pytest.mark.parametrize("shape, dtype", SHAPES)
@pytest.mark.parametrize("op", ["mean", "var", "softmax"])
def test_floats(run, op, shape, dtype):
    x = data.values(shape, dtype)
    x[-1, -1], x[-1, 0] = 20, np.nan
    expected = reference.softmax(x, 0) if op == "softmax" else reference.reduce(op, x, 0)
    assert_close(run(getattr(jmo, op), x), expected, scale=0.1 * (op == "mean"))


@pytest.mark.parametrize("shape, dtype", [*SHAPES, ((1027, 3), "int8")])
def test_positions_count_true_rows(run, shape, dtype):
    x = np.round(data.values(shape)).astype(dtype)
    x[-1, -1], x[:, 0] = 100, -7
    np.testing.assert_array_equal(run(jmo.argmax, x), np.float32(x).argmax(0))


def test_gradient(run):
    def pull_back(x, g, **options):
        return jax.vjp(lambda x: jmo.log_softmax(x, **options), x)[1](g)[0]

    x, g = data.values((2, 531, 5))
    expected = reference.softmax_tangent("log_softmax_vjp", x, g, 0)
    assert_close(run(pull_back, x, g), expected, scale=10)
