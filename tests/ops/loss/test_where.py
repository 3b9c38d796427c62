"""cross_entropy's `where` argument, which has the same meaning as optax's."""

from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import jax_metal_ops as jmo
from jax_metal_ops._src.cases import oracles
from tests import data
from tests.backends import enable_x64, on_primary_backends, run_jitted
from tests.ops.loss.test_cross_entropy import labels_for, loss_and_gradient
from tests.reference import assert_close


@pytest.mark.parametrize("dtype, smoothing", [("float32", 0.0), ("bfloat16", 0.2)])
def test_it_is_the_loss_of_the_classes_that_are_left(backend, dtype, smoothing):
    x, live = data.values((5, 301), dtype), np.arange(301) % 3 == 0
    x[:, 1], labels = np.nan, labels_for(5, 100)
    loss, gradient = backend.run(
        loss_and_gradient, x, 3 * labels, where=live[None], label_smoothing=smoothing
    )
    expected = oracles.cross_entropy(x[:, live], labels, label_smoothing=smoothing)
    assert_close(loss, expected[0], scale=0.1)
    assert_close(gradient[:, live], expected[1], scale=0.02)
    assert not gradient[:, ~live].any()


def test_a_row_that_is_left_out_may_hold_anything(backend):
    x, labels = np.float32([[np.nan, 1], [0, 0], [np.inf, 0]]), np.int32([0, 1, 99])
    for where in (np.array([False, True, False]), np.array([[0, 0], [1, 1], [0, 0]], bool)):
        loss, gradient = backend.run(loss_and_gradient, x, labels, where=where)
        assert_close(loss, [0, np.log(2), 0])
        assert_close(gradient, [[0, 0], [0.5, -0.5], [0, 0]])


def test_a_row_that_is_left_out_has_no_second_derivative():
    slopes = jax.grad(lambda x: jmo.cross_entropy(x, 0, where=np.array([False, True])).sum())
    x = np.float32([[np.nan, 0], [0, 0]])
    assert_close(jax.jvp(slopes, [x], [np.eye(2, dtype="f4")])[1], [[0, 0], [-0.25, 0.25]])


@pytest.mark.parametrize(
    "axis, shape",
    [(-1, (3, 4, 5)), (-1, (3, 4)), (1, (1, 4, 5)), ((2, 0), (3, 4, 5)), (0, (4, 5))],
    ids=str,
)
@on_primary_backends
def test_it_is_optaxs_even_at_a_masked_label(backend, axis, shape):
    if len(shape) < 3 and optax.__version__ == "0.2.5":
        pytest.skip("this optax does not yet take a mask of whole rows")
    x, where = data.values((3, 4, 5)), np.random.default_rng(0).random(shape) < 0.7
    labels = labels_for(np.delete(x.shape, axis), 3)

    def both(loss, x, **options):
        values, pull_back = jax.vjp(lambda x: loss(x, labels, axis, where, **options), x)
        return values, *pull_back(values)

    ours = backend.run(partial(both, jmo.cross_entropy), x)
    theirs = run_jitted(partial(both, optax.softmax_cross_entropy_with_integer_labels), x)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, np.nan_to_num(expected), scale=4)


def test_derivatives_of_any_order(on_the_cpu):
    where = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]], bool)

    def loss(x, smoothing):
        options = dict(where=where, label_smoothing=smoothing, implementation="cpu")
        return jmo.cross_entropy(x, np.int32([0, 3, 1]), **options)

    with enable_x64():
        check_grads(jax.jit(loss), (data.values((3, 4), "float64"), np.float64(0.3)), order=2)


@pytest.mark.parametrize(
    "where, cause",
    [
        (np.ones((2, 3)), "where must be None or a boolean array"),
        (np.ones(3, bool), "where of shape .* suits neither"),
        (np.ones((4, 2, 3), bool), "where of shape .* suits neither"),
    ],
)
def test_bad_masks(where, cause):
    with pytest.raises(ValueError, match=cause):
        jmo.cross_entropy(np.zeros((2, 3)), 0, where=where)
