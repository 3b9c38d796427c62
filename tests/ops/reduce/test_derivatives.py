"""The derivatives of the reductions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data
from tests.backends import enable_x64, run_jitted
from tests.reference import assert_close

inf, nan = np.inf, np.nan
T, F = True, False


def gradient(op):
    def function(x, **options):
        # The value is returned too, or XLA would drop a kernel that the gradient does not need.
        return jax.value_and_grad(lambda x: jax.tree.leaves(getattr(jmo, op)(x, **options))[0])(x)

    return function


@pytest.mark.parametrize(
    "op, x, options, expected",
    [
        ("max", [1, 3, 3], {}, [0, 0.5, 0.5]),
        ("max", [-inf, -inf, -inf], {}, [1 / 3] * 3),
        ("max", [0.0, -0.0, -1], {}, [0.5, 0.5, 0]),
        ("max", [1, nan, 3], {}, [nan] * 3),
        ("max", [3, 3, 1], dict(initial=3.0), [0.25, 0.25, 0]),
        ("min", [1, nan, 2], dict(initial=9.0, where=np.array([F, F, T])), [0, 0, 1]),
        ("min", [1, 2, 3], dict(initial=9.0, where=np.array([F, F, F])), [0, 0, 0]),
        ("min_with_index", [2, 1, 1], {}, [0, 0.5, 0.5]),
        ("prod", [2, 0, 3], {}, [0, 6, 0]),
        ("prod", [0, 0, 3], {}, [0, 0, 0]),
        ("std", [2, 2, 2], {}, [nan] * 3),
        ("var", [1, nan, 3], dict(where=np.array([T, F, T])), [-1, 0, 1]),
        ("var", [2e38, 2e38, 2e38], {}, [0, 0, 0]),
        ("mean", [1, nan, 3], dict(where=np.array([T, F, T])), [0.5, 0, 0.5]),
        ("logsumexp", [1e8, 1e8, -inf], {}, [0.5, 0.5, 0]),
        ("logsumexp", [-inf, -inf, -inf], {}, [nan] * 3),
        ("logsumexp", [1, nan, inf], dict(where=np.array([T, F, F])), [1, 0, 0]),
        ("logsumexp", [1, nan, inf], dict(where=np.array([F, F, F])), [0, 0, 0]),
    ],
)
def test_special_gradients(backend, op, x, options, expected):
    assert_close(backend.run(gradient(op), np.float32(x), **options)[1], np.float64(expected))


def test_the_tangent_of_an_empty_line_is_that_of_its_initial_value():
    x = np.zeros((2, 0), np.float32)
    _, actual = jax.jvp(lambda x, first: jmo.max(x, 1, initial=first), (x, 3.0), (x, 1.0))
    np.testing.assert_array_equal(actual, [1, 1])


@pytest.mark.parametrize("op", ["max", "mean", "logsumexp"])
def test_shares_of_many_f16_do_not_vanish(backend, op):
    x = np.zeros(70_000, np.float16)
    assert_close(backend.run(gradient(op), x)[1], np.full(x.shape, 1 / x.size))


@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "mean", "var", "std", "logsumexp"])
def test_two_orders_in_both_modes(backend, op):
    x, where = data.values((2, 3, 4)) / 3, data.mask((2, 1, 4))
    options = dict(axis=(0, 2), where=where, **(dict(initial=0.1) if op in ("max", "min") else {}))

    def derivatives(function, x, **extra):
        def loss(x):
            return jnp.sin(function(x, **options, **extra)).sum()

        return (
            jax.grad(loss)(x),
            jax.jacfwd(loss)(x),
            jax.hessian(loss)(x),
            jax.jacrev(jax.grad(loss))(x),
        )

    actual = backend.run(lambda x, **extra: derivatives(getattr(jmo, op), x, **extra), x)
    with enable_x64(True):
        theirs = jax.nn.logsumexp if op == "logsumexp" else getattr(jnp, op)
        expected = run_jitted(lambda x: derivatives(theirs, x), x.astype(np.float64))
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-5)


def test_rare_arguments_are_differentiable(backend):
    x, b = data.values(8), abs(data.values(8, seed=2))

    def derivatives(module, nn, x, b, **extra):
        def loss(x, b):
            weighted = nn.logsumexp(x, b=b, **extra)
            return (
                weighted + module.var(x, mean=b[0], **extra) + module.sum(x, initial=b[1], **extra)
            )

        return jax.grad(loss, (0, 1))(x, b)

    actual = backend.run(lambda x, b, **extra: derivatives(jmo, jmo, x, b, **extra), x, b)
    np.testing.assert_allclose(
        actual, run_jitted(lambda *xs: derivatives(jnp, jax.nn, *xs), x, b), rtol=1e-4
    )


@pytest.mark.parametrize(
    "a, b, of_a, of_b",
    [
        ([0, np.log(3)], [2, 0], [1, 0], [0.5, 1.5]),
        ([0, -np.inf], [2, 0], [1, 0], [0.5, 0]),
        # In these rows the zero weight has no finite gradient, which must not spoil the others.
        ([0, 200], [2, 0], [1, 0], [0.5, 0]),
        ([0, np.inf], [2, 0], [1, 0], [0.5, 0]),
        ([0, np.nan], [2, 0], [1, 0], [0.5, 0]),
    ],
)
def test_logsumexp_with_a_weight_of_zero(a, b, of_a, of_b):
    function = jax.jit(jax.value_and_grad(lambda a, b: jmo.logsumexp(a, b=b), (0, 1)))
    value, gradients = function(np.float32(a), np.float32(b))
    np.testing.assert_allclose(np.hstack([value, *gradients]), [np.log(2), *of_a, *of_b], 1e-6)


@pytest.mark.parametrize("dtype, hidden, weight", [("float16", 15, 1), ("float32", 75, 1e-7)])
def test_a_masked_weight_has_no_gradient_however_large_its_term(dtype, hidden, weight):
    a, mask = np.array([0, 0, hidden], dtype), np.array([1, 1, 0], dtype)
    gradient = jax.jit(jax.grad(lambda w: jmo.logsumexp(a, b=w * mask)))(np.full(3, weight, dtype))
    np.testing.assert_allclose(gradient, mask * 0.5 / weight, 1e-6)


def test_indices_and_booleans_have_no_gradient(backend):
    def function(x, **extra):
        return jax.grad(lambda x: x[jmo.argmax(x, **extra)] * jmo.any(x, **extra))(x)

    np.testing.assert_array_equal(backend.run(function, np.float32([1, 5, 2])), [0, 1, 0])


def test_sum_and_mean_transpose():
    x = np.zeros((2, 4), np.float32)
    [actual] = jax.linear_transpose(lambda x: jmo.sum(x, 1) + jmo.mean(x, 1), x)(np.float32([4, 8]))
    np.testing.assert_array_equal(actual, [[5] * 4, [10] * 4])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_a_sum_of_integers_transposes(dtype, wrap):
    x, where = np.zeros((2, 2), dtype), np.array([True, False])
    function = wrap(lambda x: jmo.sum(x, 1, where=where) + jmo.mean(x, 1, dtype) + jmo.sum(x))
    [actual] = jax.linear_transpose(function, x)(np.array([4, 8], dtype))
    assert (actual.dtype, actual.tolist()) == (dtype, [[18, 14], [24, 16]])


@pytest.mark.parametrize("where", [None, np.array([T, T, F, T])])
def test_a_common_offset_in_the_tangent_does_not_move_the_variance(backend, where):
    x, tangent = np.float32([0.125, 0.75, 0.3, 1.3]), np.float32([1, 2, 5, 3])

    def slope(x, tangent, **options):
        return jax.jvp(lambda x: jmo.var(x, where=where, **options), (x,), (tangent,))

    live = slice(None) if where is None else where
    expected = 2 * np.cov(x[live], tangent[live], bias=True)[0, 1]
    assert_close(backend.run(slope, x, tangent + 1e5)[1], expected)
