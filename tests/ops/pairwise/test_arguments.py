"""The pairwise array as an object, its errors, and formulas that no kernel takes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_metal_ops as jmo
from jax_metal_ops._src.ops.pairwise import blocks
from tests.backends import CPU, XLA, reloaded
from tests.ops.pairwise.harness import (
    assert_near,
    closeness,
    in_f64,
    lattice,
    points,
    square,
    squares,
    stored,
)
from tests.ops.pairwise.test_derivatives import arguments, both
from tests.ops.pairwise.test_values import assert_four_ops, four_ops

pytestmark = pytest.mark.usefixtures("on_the_cpu")

X, Y = points(9, 12)


def pairs_of(f=square, x=X, y=Y, **options):
    return jmo.pairwise(f, x, y, **options)


def test_its_attributes():
    pairs = pairs_of(jnp.subtract)
    assert (pairs.shape, pairs.ndim, pairs.dtype, pairs.T.shape) == (
        (9, 12, 3),
        3,
        np.float32,
        (12, 9, 3),
    )
    assert repr(pairs) == "PairwiseArray(float32[9, 12, 3])"
    np.testing.assert_array_equal(pairs.T.to_array(), X - Y[:, None], strict=True)


def test_it_passes_through_jit_and_scan():
    def scaled(width):
        return pairs_of(lambda a, b: jax.nn.relu(square(a, b) - width))

    def step(pairs, width):
        return scaled(width), jmo.sum(pairs)

    last, sums = lax.scan(step, jax.jit(scaled)(np.float32(0)), np.float32([1, 2]))
    expected = [np.maximum(squares(X, Y) - width, 0).sum() for width in range(3)]
    assert_near([*sums, jax.jit(jmo.sum)(last)], expected)


def test_new_values_compile_nothing_and_are_never_stale(caplog):
    captured = {}

    def f(a, b):
        return jax.nn.softplus(square(a, b) / captured["width"])

    for width in 1, 2, 3:
        captured["width"] = jnp.float32(width)
        with jax.log_compiles(width > 1):
            total = jmo.logsumexp(pairs_of(f), 1)
        assert_near(total, np.log((1 + np.exp(squares(X, Y) / width)).sum(1)))
    assert "Compiling" not in caplog.text


def test_a_reductions_implementation_overrides_the_arrays():
    with XLA.expecting_kernels():
        jmo.sum(pairs_of(implementation="cpu"), 1, implementation="xla").block_until_ready()
    with CPU.expecting_kernels():
        (jmo.softmax(pairs_of(implementation="xla"), implementation="cpu") @ Y).block_until_ready()


def many(count):
    return jax.ShapeDtypeStruct((count,), np.float32)


def too_long(a, b):
    for _ in range(1500):
        a = jnp.sin(a * b)
    return a


def stacked(x):
    return jmo.sum(jax.vmap(lambda x: pairs_of(x=x))(x[None]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: pairs_of(x=(X, Y)), ValueError, r"leading axes of x disagree.*9, 3.*12, 3"),
        (lambda: pairs_of(y=1.0), ValueError, "y must hold arrays with a leading axis"),
        (lambda: pairs_of(x={}), ValueError, "x must hold arrays"),
        (lambda: pairs_of(x="text"), TypeError, "pairwise's x requires"),
        (lambda: pairs_of(X), TypeError, "f must be a function"),
        (lambda: pairs_of(lambda a, b: (a, b)), TypeError, "one scalar or array; got tuple"),
        (lambda: pairs_of(lambda a, b: jnp.zeros(2000)), ValueError, r"\(2000,\) is too large"),
        (lambda: pairs_of(lambda a, b: jax.debug.print("") or a), TypeError, "side effects"),
        (lambda: pairs_of(implementation="gpu"), ValueError, "unknown implementation"),
        (
            lambda: jax.eval_shape(partial(pairs_of, jnp.add), many(2**31), many(2)),
            ValueError,
            "the limit is 2",
        ),
        (
            lambda: jax.eval_shape(lambda x: pairs_of(jnp.add, x, x).to_array(), many(2**30)),
            ValueError,
            "too large",
        ),
        (
            lambda: jax.eval_shape(lambda x: jmo.argmax(pairs_of(jnp.add, x, x)), many(2**20)),
            ValueError,
            "enable x64",
        ),
        (lambda: jmo.var(pairs_of()), TypeError, "var cannot take a pairwise array"),
        (lambda: jmo.cross_entropy(pairs_of(), 0), TypeError, "cannot take a pairwise array"),
        (lambda: pairs_of(x=pairs_of()), TypeError, "cannot take a pairwise array"),
        (lambda: pairs_of() @ pairs_of().T, TypeError, "cannot take a pairwise array"),
        (lambda: np.asarray(pairs_of()), TypeError, "to_array"),
        (lambda: jnp.asarray(pairs_of()), TypeError, "to_array|PairwiseArray"),
        (lambda: jnp.sum(pairs_of()), TypeError, "PairwiseArray"),
        (lambda: bool(pairs_of()), TypeError, "no truth value"),
        (lambda: pairs_of() @ X, ValueError, r"got shapes \(9, 12\) and \(9, 3\)"),
        (lambda: jmo.sum(pairs_of(jnp.add), 2), ValueError, "must include axis 0 or 1"),
        (lambda: jmo.sum(pairs_of(), 2), ValueError, "out of bounds"),
        (lambda: jmo.sum(pairs_of(), where=np.ones(9, bool)), ValueError, "must broadcast"),
        (lambda: jmo.max(pairs_of(), where=np.ones(12, bool)), ValueError, "specify 'initial'"),
        (lambda: jmo.argmin(pairs_of(y=Y[:0]), 1), ValueError, "empty sequence"),
        (lambda: jmo.top_k(pairs_of(), 13), ValueError, "no larger than size"),
        (lambda: stacked(X), ValueError, "has been stacked or split"),
        (
            lambda: jmo.sum(pairs_of(too_long), implementation="cpu"),
            ValueError,
            "more than 4096 steps",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def median_gap(a, b):
    return -jnp.sort(abs(a - b))[1]


def test_explain_names_the_operation_that_no_kernel_has():
    def nearest(x, y, **options):
        return jmo.sum(pairs_of(median_gap, x, y, **options), 1)

    explanation = jmo.explain(nearest, X, Y)
    assert explanation.implementation == "xla"
    assert "no kernel for the operation sort" in str(explanation)
    with pytest.raises(ValueError, match="no kernel for the operation sort"):
        nearest(X, Y, implementation="cpu")
    assert_near(nearest(X, Y), -np.sort(abs(np.float64(X)[:, None] - Y))[..., 1].sum(1))


@pytest.mark.parametrize(
    "function, line",
    [
        (lambda p: jmo.argmin(p, 0), "argmin of float32[9, 12] along axis 0, at test_arguments.py"),
        (lambda p: p @ Y, "@ of float32[9, 12] along axis 1, at test_arguments.py"),
    ],
)
def test_explain_describes_the_call_that_the_user_made(kernels_by_default, function, line):
    explanation = jmo.explain(lambda x, y: function(pairs_of(square, x, y)), X, Y)
    assert explanation.implementation == "cpu" and explanation.strategy.startswith("pairwise")
    assert str(explanation).startswith(line)


def test_a_formula_with_no_kernel_needs_bounded_memory():
    def loss(x, y):
        return jmo.logsumexp(pairs_of(median_gap, x, y), 1).sum()

    cloud = jax.ShapeDtypeStruct((200_001, 3), np.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(cloud, cloud).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6


@pytest.fixture
def small_blocks(monkeypatch):
    """The blocks then have a few rows and up to 4 columns, and neither divides the grid."""
    monkeypatch.setattr(blocks, "_ELEMENTS_ON_CPU", 40)
    monkeypatch.setattr(blocks, "_LEAST_ROWS", 3)
    yield
    jax.clear_caches()


def test_blocks_that_do_not_divide_the_grid(small_blocks):
    x, y = lattice(13, 23)
    results = jax.jit(lambda x, y: four_ops(pairs_of(closeness, x, y, implementation="xla")))(x, y)
    assert_four_ops(results, -squares(x, y))
    ours, plain = both("softmax")
    arrays = jax.tree.map(lambda x: np.stack([x, 2 * x]), arguments(13, 23))
    gradient = jax.vmap(jax.grad(partial(ours, implementation="xla")))
    assert "while" in jax.jit(gradient).lower(arrays).as_text()
    assert_near(jax.jit(gradient)(arrays), in_f64(jax.vmap(jax.grad(plain)), arrays), 1e-4)


def test_many_features_go_to_a_matrix_product():
    x, y = points(300, 300, 512)

    def loss(pairwise, logsumexp, x, y):
        return logsumexp(pairwise(lambda a, b: a @ b / 16, x, y), 1).sum()

    gradient = jax.jit(jax.grad(partial(loss, jmo.pairwise, jmo.logsumexp), (0, 1)))
    assert gradient.lower(x, y).compile().memory_analysis().temp_size_in_bytes < 5e6
    expected = in_f64(jax.grad(partial(loss, stored, jax.nn.logsumexp), (0, 1)), x, y)
    assert_near(gradient(x, y), expected)


def test_complex_formulas_and_their_gradients():
    def loss(pairwise, x, y):
        return abs(pairwise(lambda a, b: jnp.exp(1j * (a @ b)), x, y) @ y[:, 0]).sum()

    expected = in_f64(jax.value_and_grad(partial(loss, stored), (0, 1)), X, Y)
    assert_near(jax.value_and_grad(partial(loss, jmo.pairwise), (0, 1))(X, Y), expected)


@pytest.mark.parametrize("implementation", [None, "cpu"])
@pytest.mark.parametrize("sizes", ["9, 12", "n, m"])
def test_export(implementation, sizes):
    def call(x, y, implementation):
        def loss(x):
            pairs = pairs_of(closeness, x, y, implementation=implementation)
            return jmo.logsumexp(pairs, 1).sum() + jmo.max(pairs, 0).sum()

        return jax.value_and_grad(loss)(x)

    types = [jax.ShapeDtypeStruct((n, 3), np.float32) for n in jax.export.symbolic_shape(sizes)]
    loaded = reloaded(call, *types, implementation=implementation)
    with (CPU if implementation else XLA).expecting_kernels():
        results = jax.block_until_ready(loaded(X, Y))
    assert_near(results, jax.tree.map(np.float64, call(X, Y, "xla")))
