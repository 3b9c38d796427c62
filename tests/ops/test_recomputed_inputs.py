"""Derivatives of an op whose input is computed by a neighbouring op.

XLA may compute such an input again wherever it is used, and round it differently each time. A
derivative that subtracts the row max of one copy from another copy can then be far off.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_metal_ops as jmo
from tests import calls, data, pairs
from tests.backends import XLA, enable_x64
from tests.reference import assert_close

pytestmark = pytest.mark.real_xla
# XLA compiles the same program around all the kernels that take arrays on the CPU.
on_each_compiler = pytest.mark.backends(where=lambda each: each == XLA or not each.is_secondary)

SHAPE = (4, 4)
LABELS = np.int32([0, 3, 1, 1])
WHERE = np.array([True, True, False, True])


def with_reference(name, module, **options):
    return tuple(functools.partial(getattr(m, name), axis=-1, **options) for m in (jmo, module))


# Each entry has our function, and the reference in ordinary JAX.
OPS = {
    "logsumexp": with_reference("logsumexp", jax.nn),
    "masked logsumexp": with_reference("logsumexp", jax.nn, where=WHERE),
    "weighted logsumexp": with_reference("logsumexp", jax.nn, b=np.float32([1, 2, 3, 4])),
    "softmax": with_reference("softmax", jax.nn),
    "log_softmax": with_reference("log_softmax", jax.nn),
    "max": with_reference("max", jnp),
    "min": with_reference("min", jnp, where=WHERE, initial=np.inf),
    "std": with_reference("std", jnp),
    "cross_entropy": (
        functools.partial(jmo.cross_entropy, labels=LABELS),
        functools.partial(pairs.cross_entropy, labels=LABELS),
    ),
    "smoothed columns": (
        functools.partial(jmo.cross_entropy, labels=LABELS, axis=0, label_smoothing=0.25),
        lambda x: pairs.cross_entropy(x.T, LABELS, 0.25),
    ),
}
# Each producer of an input is affine, and comes with its slope.
PRODUCERS = {
    "product": (lambda x: x * 3, 3),
    "sum": (lambda x: x + 77, 1),
    "both": (lambda x: x * 1.375 - 77, 1.375),
}


def direction(like):
    return (jnp.arange(like.size) % 3 * 0.5 - 0.25).reshape(like.shape).astype(like.dtype)


def vjp(f):
    def pulled(x):
        y, pull_back = jax.vjp(f, x)
        return pull_back(direction(y))[0]

    return pulled


def scanned(f):
    return lambda x: jax.lax.map(f, jnp.stack([x, x]))[1]


DERIVATIVES = {"vjp": vjp, "jvp": lambda f: lambda x: jax.jvp(f, (x,), (direction(x),))[1]}
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x]))[1],
    "scan": scanned,
}


def stacked(names, f):
    return functools.reduce(lambda f, name: (DERIVATIVES | WRAPPERS)[name](f), names, f)


STACKS = st.tuples(
    st.lists(st.sampled_from(sorted(DERIVATIVES)), min_size=1, max_size=2),
    st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2),
).flatmap(lambda parts: st.permutations(parts[0] + parts[1]))
# Entries tie or lie far apart, so one rounding more or less hardly moves the right answer.
PATTERN = np.array([[1, 0, -1, 0.5], [-1, -1, -1, -2], [1, 1, 0.5, 1], [-1, -0.5, -2, -0.5]])


def check_stack(backend, op, stack, producer, dtype, exponent):
    (ours, theirs), (produce, slope) = OPS[op], PRODUCERS[producer]
    size = min(10**exponent, float(jnp.finfo(dtype).max) / 16)
    x = (PATTERN * size).astype(jnp.dtype(dtype))
    stored = np.float64(jax.jit(produce)(x))

    def function(x, **options):
        """A derivative that is zero needs no kernel, so this gives the value too."""
        return [stacked(names, lambda x: ours(produce(x), **options))(x) for names in ([], stack)]

    _, actual = backend.run(function, x)
    with enable_x64(True):
        at = np.float64(x)
        expected = np.asarray(
            calls.jit(stacked(stack, lambda x: theirs(stored + slope * (x - at))))(at)
        )
    # Terms of about this size may cancel.
    scale = slope ** sum(name in DERIVATIVES for name in stack)
    tolerance = scale * max(4 * float(jnp.finfo(dtype).eps), 1e-2 * (dtype == "float32"))
    np.testing.assert_allclose(np.float64(actual), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "stack, dtype, exponent",
    [
        (["vjp"], "bfloat16", 5),
        (["vjp", "jvp"], "bfloat16", 9),
        (["scan", "vjp", "jvp"], "float32", 11.3),
    ],
    ids=str,
)
@on_each_compiler
def test_derivatives_of_a_product(backend, op, stack, dtype, exponent):
    check_stack(backend, op, stack, "product", dtype, exponent)


@settings(max_examples=12)
@given(
    op=st.sampled_from(sorted(OPS)),
    stack=STACKS,
    producer=st.sampled_from(sorted(PRODUCERS)),
    dtype=st.sampled_from(data.FLOATS),
    exponent=st.floats(3.5, 14),
)
@on_each_compiler
def test_any_stack_of_transformations(backend, op, stack, producer, dtype, exponent):
    check_stack(backend, op, stack, producer, dtype, exponent)


@pytest.mark.parametrize("row, expected", [([1e5, 1], [3, 0]), ([-1e9, -1e9], [1.5, 1.5])])
def test_the_gradient_of_logsumexp(backend, row, expected):
    def gradient(x, **options):
        return jax.grad(lambda x: jmo.logsumexp(x * 3, **options))(x)

    assert backend.run(gradient, np.array(row, jnp.bfloat16)).tolist() == expected


def test_the_loss_of_a_padded_row(backend):
    def derivatives(x, **options):
        def loss(x):
            return jmo.cross_entropy(x * 3, 0, **options)

        return jax.jvp(loss, (x,), (jnp.array([1, 0], x.dtype),))[1], jax.hessian(loss)(x)

    slope, hessian = backend.run(derivatives, np.full(2, -1e9, jnp.bfloat16))
    assert (slope, hessian.tolist()) == (-1.5, [[2.25, -2.25], [-2.25, 2.25]])


@pytest.mark.parametrize("make", data.UNROUNDED)
@pytest.mark.parametrize("op", ["logsumexp", "std", "max"])
def test_a_gradient_is_that_of_the_stored_values(backend, op, make):
    """These values lie so close together that their last rounding changes the gradient."""
    source, compute = data.UNROUNDED[make]

    def gradient(source, **options):
        return jax.grad(lambda x: getattr(jmo, op)(x, -1, **options).sum())(compute(source))

    x = np.float64(jax.jit(compute)(source))
    row_max = x.max(-1, keepdims=True)
    weights = np.exp(x - row_max) if op == "logsumexp" else x == row_max
    expected = weights / weights.sum(-1, keepdims=True)
    if op == "std":
        expected = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) / x.shape[-1]
    assert_close(backend.run(gradient, source), expected, scale=0.05)
