"""A formula traces its inner functions and rules again, and must still mean what JAX does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_metal_ops._src.formulas import Formula, Type, is_linear, traced
from tests.formulas.calls import CALLS, with_backward, with_tangent

SCALAR = Type((), np.dtype(np.float32))


def through_formula(function):
    def call(*xs):
        formula, captured = Formula.of(lambda *xs: [function(*xs)], [SCALAR] * len(xs))
        return formula(*map(jnp.float32, xs), *captured)[0]

    return call


@jax.custom_vjp
def _with_ints(n, x):
    return n + 1, x * n


_with_ints.defvjp(lambda n, x: ((n + 1, 2 * x * n), n), lambda n, g: (None, 3 * g[1] * n))


@jax.custom_jvp
def _mantissa(x):
    return x / 4, jnp.int32(2)


_mantissa.defjvp(lambda xs, dots: (_mantissa(*xs), (dots[0], np.zeros((), jax.dtypes.float0))))
_sparing = jax.custom_jvp(lambda x, w: x * w)
_sparing.defjvp(
    lambda xs, dots: (_sparing(*xs), sum(dot for dot in dots if isinstance(dot, jax.Array))),
    symbolic_zeros=True,
)
FUNCTIONS = CALLS | {
    "ints, and a forward rule that differs": lambda x, w: jnp.multiply(*_with_ints(3, x * w)),
    "a result that is an int": lambda x, w: jnp.multiply(*_mantissa(x * w)),
    "symbolic zeros": lambda x, w: _sparing(x, 2.0) * w,
    "a reversed scan": lambda x, w: lax.scan(
        lambda c, y: (c * w + y, c), x, jnp.arange(3.0), reverse=True
    )[1][0],
    "under vmap": lambda x, w: sum(
        jax.vmap(call, (0, None))(x * jnp.float32([-1, 0.1, 9]), w).sum() for call in CALLS.values()
    ),
    "by platform": lambda x, w: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin) * w,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_two_derivatives(name):
    def derivatives(function):
        gradient = jax.grad(lambda x, w: function(x, w) ** 2, (0, 1))
        return jax.jit(lambda *xs: (function(*xs), gradient(*xs), jax.jacrev(gradient)(*xs)))

    actual, expected = (
        jax.tree.leaves(derivatives(f)(0.7, 1.3))
        for f in (through_formula(FUNCTIONS[name]), FUNCTIONS[name])
    )
    np.testing.assert_allclose(actual, expected, 1e-5)


@pytest.mark.parametrize("with_rule", [with_backward, with_tangent])
def test_a_tracer_that_only_a_rule_uses_becomes_an_input(with_rule):
    def gradient(w):
        formula, captured = traced(lambda x: [with_rule(lambda g, _: g * w)(x)], [SCALAR])
        assert len(captured) == 1
        return jax.grad(lambda x: formula(x, 2 * captured[0])[0])(1.0)

    assert jax.jit(gradient)(3.0) == 6


def test_a_rule_that_refuses_to_run_matters_only_to_a_derivative():
    def refuse(*_):
        raise NotImplementedError("no derivative")

    function = through_formula(with_tangent(refuse))
    assert function(2.0) == 2
    with pytest.raises(NotImplementedError, match="no derivative"):
        jax.grad(function)(2.0)


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda g, x: g * jnp.cos(x) - g / x, True),
        (lambda g, x: jnp.where(x > 0, g, 0), True),
        (lambda g, x: lax.cond(x > 0, lambda: -g, lambda: jnp.float32(0)), True),
        (lambda g, x: jnp.zeros_like(g), True),
        (lambda g, x: jnp.clip(g, -1, 1), False),
        (lambda g, x: jnp.where(g > 0, g, 0), False),
        (lambda g, x: lax.cond(x > 0, lambda: g, lambda: x), False),
        (lambda g, x: g + x, False),
        (lambda g, x: g * g, False),
        (lambda g, x: x / g, False),
        (lambda g, x: x, False),
        (lambda g, x: g.astype(np.int32).astype(np.float32), False),
    ],
)
def test_linearity(function, expected):
    formula, _ = Formula.of(lambda *xs: [function(*xs)], [SCALAR] * 2)
    assert is_linear(formula, 0) == expected
