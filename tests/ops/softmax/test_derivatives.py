"""The derivatives of softmax and log_softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from tests import data, reference
from tests.backends import enable_x64, run_jitted
from tests.reference import assert_close
from tests.strategies import every_layout

# Each kernel for a derivative, with the function and the mode of differentiation that reach it.
MAPS = {
    "softmax_tangent": (jmo.softmax, "reverse"),
    "log_softmax_jvp": (jmo.log_softmax, "forward"),
    "log_softmax_vjp": (jmo.log_softmax, "reverse"),
}


def check_map(backend, op, x, g, strategy=None, **options):
    function, mode = MAPS[op]

    def apply(x, g, **options):
        f = functools.partial(function, **options)
        if mode == "forward":
            return jax.jvp(f, (x,), (g,))
        y, pull_back = jax.vjp(f, x)
        return y, pull_back(g)[0]

    y, actual = backend.run(apply, x, g, strategy=strategy, **options)
    assert actual.dtype == x.dtype
    at = y if op == "softmax_tangent" else x
    assert_close(actual, reference.softmax_tangent(op, at, g, **options), scale=10)


@every_layout
@pytest.mark.parametrize("op", MAPS)
@pytest.mark.parametrize("dtype", data.FLOATS)
def test_every_strategy(backend, layout, op, dtype):
    x, g = (data.values(layout.shape, dtype, seed) for seed in (0, 2))
    where = data.mask(layout.shape)
    x[~where] = g[~where] = np.nan
    options = dict(axis=layout.axes, where=where, scale=np.float32(-0.7))
    check_map(backend, op, x, g, layout.strategy, **options)


@pytest.mark.parametrize("op", MAPS)
def test_causal_ignores_the_masked_half(backend, op):
    x, g = (data.values((2, 70, 70), seed=seed) for seed in (0, 2))
    x[:, ~np.tri(70, dtype=bool)] = g[:, ~np.tri(70, dtype=bool)] = np.inf
    check_map(backend, op, x, g, is_causal=True)


def test_the_backward_pass_is_a_kernel(on_the_cpu):
    def loss(x):
        return (jmo.softmax(x, scale=0.5, is_causal=True, implementation="cpu") ** 2).sum()

    text = jax.jit(jax.grad(loss)).lower(data.values((8, 8))).as_text()
    assert text.count("custom_call @jax_metal_ops_softmax_tangent") == 1


def test_special_rows(backend):
    x = np.float32([[0, -np.inf, 1], [-np.inf] * 3, [1, np.nan, 2], [1, 2, 3]])
    where = np.array([[1, 1, 1], [1, 1, 1], [1, 0, 1], [0, 0, 0]], bool)

    def gradient(x, **options):
        return jax.grad(lambda x: jmo.softmax(x, **options)[:, 0].sum())(x)

    p = 1 / (1 + np.e) * np.e / (1 + np.e)
    expected = [[p, 0, -p], [np.nan] * 3, [p, 0, -p], [0, 0, 0]]
    assert_close(backend.run(gradient, x, where=where), np.array(expected))


@pytest.mark.slow_if_emulated
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_higher_orders_in_both_modes(backend, name):
    x, weights, where = data.values((3, 4)) / 3, data.values((3, 4), seed=2), data.mask((3, 4))
    causal = where & np.tri(3, 4, dtype=bool)

    def ours(x, scale):
        options = dict(scale=scale, is_causal=True, implementation=backend.name)
        return getattr(jmo, name)(x, where=where, **options)

    def theirs(x, scale):
        return getattr(jax.nn, name)(x * scale, where=causal)

    def derivatives(function, arguments):
        def loss(arguments):
            return (jnp.where(causal, function(*arguments), 0) ** 2 * weights).sum()

        second = [
            jax.jacfwd(jax.jacrev(loss)),
            jax.jacrev(jax.jacrev(loss)),
            jax.jacrev(jax.jacfwd(loss)),
        ]
        third = jax.grad(lambda a: jax.grad(lambda b: jax.grad(loss)(b)[1])(a)[0][1, 0])
        return [f(arguments) for f in (jax.grad(loss), *second, third)]

    with backend.expecting_kernels():
        actual = run_jitted(lambda x: derivatives(ours, x), (x, -0.8))
    with enable_x64(True):
        expected = run_jitted(lambda x: derivatives(theirs, x), (x.astype(np.float64), -0.8))
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradient_of_the_scale_far_from_zero_and_past_masked_values(backend, dtype):
    x = np.array([100, 101, -np.inf, np.nan]).astype(jnp.dtype(dtype))

    def gradient(x, **options):
        return jax.grad(lambda s: jmo.softmax(x, scale=s, **options)[1].astype("float32"))(0.5)

    p = 1 / (1 + np.exp(-0.5))
    actual = backend.run(gradient, x, where=np.array([1, 1, 1, 0], bool))
    np.testing.assert_allclose(actual, p * (1 - p), rtol=1e-3)


@pytest.mark.parametrize("scale", [0.7, -0.7])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_the_tangent_in_the_scale_loses_no_digits_far_from_zero(backend, name, scale):
    x = data.values((3, 300)) + np.float32(1e6)
    x[:, 0] = -1e9 * scale  # This entry is far from the rest, and has no weight.

    def slopes(x, **options):
        return jax.jacfwd(lambda s: getattr(jmo, name)(x, scale=s, **options))(scale)

    p, near = reference.softmax(x, scale=np.float32(scale)), np.float64(x) - 1e6
    expected = near - (p * near).sum(-1, keepdims=True)
    assert_close(backend.run(slopes, x), expected * p if name == "softmax" else expected, scale=3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_cross_entropy_gradient_in_half_precision_is_rounded_once(backend, dtype):
    x = (data.values(50_257) / 6).astype(jnp.dtype(dtype))

    def gradient(x, **options):
        return jax.grad(lambda x: -1024 * jmo.log_softmax(x, **options)[0].astype("float32"))(x)

    assert_close(backend.run(gradient, x), 1024 * (reference.softmax(x) - (np.arange(x.size) == 0)))


@pytest.mark.parametrize("op", ["log_softmax_jvp", "log_softmax_vjp"])
@pytest.mark.parametrize("length", [5, 300, 9000])
@pytest.mark.real_xla
def test_special_logits(backend, op, length):
    x, where = (lines[::2] for lines in data.special_lines(length))
    check_map(backend, op, x, data.values(x.shape, seed=2), where=where)
