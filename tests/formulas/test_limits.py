"""What a named kernel says about a formula that it cannot take."""

import _jax_metal_ops as native
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_metal_ops as jmo
from tests.backends import CPU, on_kernels

STEPS, FEATURES = native.max_formula_steps, native.max_formula_fields
RESULTS = native.max_formula_results


def total(f):
    return lambda x, y, implementation: jmo.sum(
        jmo.pairwise(f, x, y), 1, implementation=implementation
    )


def squared_distance(a, b):
    return jnp.sum((a - b) ** 2)


def many_sines(a, b):
    return lax.fori_loop(0, 200, lambda _, x: jnp.sin(x), a * b).sum()


@pytest.mark.parametrize(
    ("f", "features", "cause"),
    [
        (squared_distance, FEATURES + 1, f"more than {FEATURES} features"),
        (squared_distance, 100_000, f"more than {STEPS} steps"),
        (many_sines, 30, f"more than {STEPS} steps"),
        (lambda a, b: (jnp.outer(a, b) @ jnp.outer(b, a)).sum(), 64, f"more than {STEPS} steps"),
        (lambda a, b: jnp.outer(a, b), 17, f"more than {RESULTS} results"),
        (lambda a, b: lax.fori_loop(0, 10**6, lambda _, x: -x, a @ b), 2, "loop of 1000000 turns"),
        (lambda a, b: lax.while_loop(lambda x: x < 9, jnp.exp, a @ b), 2, "operation while"),
        (lambda a, b: lax.lgamma(a @ b), 2, "operation lgamma"),
        (lambda a, b: jnp.sort(a * b)[0], 3, "operation sort"),
        (lambda a, b: (a @ b).view(np.int32) >> 3, 2, "operation bitcast_convert_type"),
        (lambda a, b: abs(lax.complex(a[0], b[0])), 2, "complex64"),
    ],
)
def test_a_named_kernel_names_the_cause(f, features, cause):
    x = jax.ShapeDtypeStruct((2, features), np.float32)
    with CPU.selected(), pytest.raises(ValueError, match=cause):
        jax.jit(lambda x, y: total(f)(x, y, "cpu")).lower(x, x)


@on_kernels
@pytest.mark.slow_if_emulated
def test_the_most_features_and_results(backend):
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 3, FEATURES)).astype(np.float32)
    got = backend.run(total(lambda a, b: (a - b)[:RESULTS] * squared_distance(a, b)), x, y)
    apart = x[:, None] - y
    np.testing.assert_array_equal(got, (apart * (apart**2).sum(2, keepdims=True)).sum(1))


@on_kernels
def test_any_code_may_take_one_point_alone(backend):
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 3, 5)).astype(np.float32)
    got = backend.run(total(lambda a, b: jnp.sort(a) @ jnp.sort(b)), x, y)
    np.testing.assert_array_equal(got, (np.sort(x) @ np.sort(y).T).sum(1))
