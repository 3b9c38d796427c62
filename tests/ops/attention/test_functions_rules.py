"""Score functions that have their own rules of differentiation. Plain JAX is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_metal_ops as jmo
from jax_metal_ops._src.cases.attention.variants import in_plain_jax
from tests.calls import jit
from tests.formulas.calls import with_backward, with_tangent
from tests.ops.attention.everything import assert_near
from tests.ops.attention.test_functions_in_jax import OURS, assert_as_plain, operands

pytestmark = pytest.mark.usefixtures("on_the_cpu", "exact_products")


@jax.custom_jvp
def _rounded(x):
    return jnp.round(x)


_rounded.defjvp(lambda primals, tangents: (_rounded(*primals), *tangents))


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize(
    "rule", [with_backward(lambda g, _: g / 2), _rounded, jax.nn.relu], ids=["vjp", "jvp", "relu"]
)
def test_a_functions_own_rule_of_differentiation_holds(implementation, rule):
    def total(function, q, w):
        return jnp.sin(
            function(q, q, q, score_mod=lambda s, b, h, i, j: rule(s) * (1 + rule(w[h])))
        ).sum()

    q, w = operands()[0]["q"], jnp.float32([0, 1.2, -2, 0.3])
    ours = functools.partial(OURS, implementation=implementation)
    actual, expected = (
        jit(jax.grad(functools.partial(total, f), (0, 1)))(q, w) for f in (ours, in_plain_jax)
    )
    assert_near(actual, expected, 1e-4)


def _gradient_with(function, rule, q):
    return jax.grad(lambda q: jnp.sin(function(q, q, q, score_mod=lambda s, *_: rule(s))).sum())(q)


@pytest.mark.usefixtures("kernels_by_default")
def test_a_rule_that_clips_the_cotangent_sees_the_real_one():
    q, clip = operands()[0]["q"], with_backward(lambda g, _: jnp.clip(g, -0.1, 0.1))
    ours = functools.partial(_gradient_with, jmo.dot_product_attention, clip)
    assert_near(jit(ours)(q), _gradient_with(in_plain_jax, clip, q), 1e-4)
    assert "not be linear in its cotangent" in str(jmo.explain(ours, q))


@pytest.mark.parametrize("with_rule", [with_backward, with_tangent])
def test_a_rule_may_close_over_a_tracer(with_rule):
    def gradient(function, q, w):
        return _gradient_with(function, with_rule(lambda g, _: g * w), q)

    assert_as_plain(gradient, operands()[0]["q"], np.float32(3))
