"""JAX's caches compare formulas. Equal ones share a program, so they must mean the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_metal_ops._src.formulas import Formula, Type


def traced(f, dtype=np.float32):
    return Formula.of(lambda x: [f(x)], [Type((3,), np.dtype(dtype))])[0]


def with_slope(slope):
    f = jax.custom_jvp(lambda x: x * x)
    f.defjvp(lambda xs, ts: (f(*xs), slope * ts[0]))
    return f


def with_gradient(slope):
    f = jax.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (slope * g,))
    return f


# Each makes a function from a number.
MAKERS = {
    "constant": lambda n: lambda x: jnp.exp(x) * n,
    "sign of zero": lambda n: lambda x: jnp.maximum(x, 0.0 if n == 1 else -0.0),
    "beside NaN": lambda n: lambda x: jnp.where(x > n, x, np.nan),
    "parameter": lambda n: lambda x: x[n],
    "indices": lambda n: lambda x: x[np.array([0, n])],
    "order of operands": lambda n: lambda x: jnp.subtract(*(x, jnp.sin(x))[:: 3 - 2 * n]),
    "relu": lambda n: lambda x: jax.nn.relu(x - n) + jax.nn.softplus(x),
    "branch": lambda n: lambda x: lax.cond(x[0] > 0, lambda: x * n, lambda: x),
    "loop": lambda n: lambda x: lax.fori_loop(0, 3, lambda _, y: y + n, x),
    "scatter": lambda n: lambda x: x.at[n].add(1),
    "custom_jvp": with_slope,
    "custom_vjp": with_gradient,
}


@pytest.mark.parametrize("name", MAKERS)
def test_formulas_are_equal_only_if_their_code_is(name):
    first, again, other = (traced(MAKERS[name](n)) for n in (1, 1, 2))
    assert first == again
    assert (hash(first), first.digest()) == (hash(again), again.digest())
    assert first != other
    assert first.digest() != other.digest()


def test_comparing_formulas_traces_nothing():
    """An old JAX compares keys while it holds a lock, so tracing then would never end."""
    calls = []
    f = jax.custom_jvp(lambda x: x * x)
    f.defjvp(lambda xs, ts: calls.append(None) or (f(*xs), ts[0]))
    first, again = (traced(lambda x: lax.cond(x[0] > 0, lambda: f(f(x)), lambda: x)) for _ in "12")
    calls.clear()
    assert first.giving(first.outputs) == again
    assert not calls


def test_different_dtypes_are_unequal():
    assert traced(jnp.abs) != traced(jnp.abs, np.int32)


def test_captured_arrays_are_not_part_of_a_formula():
    first, second = jnp.ones(3), jnp.zeros(3)
    assert traced(lambda x: x * first) == traced(lambda x: x * second)
