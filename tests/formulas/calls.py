"""Functions of a number and a weight, each made with a primitive that holds other functions."""

import jax
import jax.numpy as jnp
from jax import lax


def with_backward(backward):
    """The identity, whose cotangent passes through this function."""
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (backward(g, x),))
    return f


def with_tangent(tangent):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda xs, dots: (f(*xs), tangent(*dots, *xs)))
    return f


def _halvings(x):
    """A loop of unknown length has no gradient, so it only counts."""
    start = lax.stop_gradient(abs(x))
    return lax.while_loop(lambda c: c[0] > 0.3, lambda c: (c[0] / 2, c[1] + 1), (start, 0 * start))[
        1
    ]


_HALVED = with_backward(lambda g, x: g / 2)
CALLS = {
    "custom_jvp": lambda x, w: jax.nn.relu(x) + jax.nn.log_sigmoid(x * w) + jax.nn.softplus(w),
    "custom_vjp": lambda x, w: _HALVED(x * w) + _HALVED(w),
    "cond": lambda x, w: lax.cond(x > 0, lambda: x * w, lambda: x - 2),
    "scan": lambda x, w: jnp.polyval(jnp.stack([w / 9, w, 1.0]), x),
    "while": lambda x, w: x * w * _halvings(x + w),
}
